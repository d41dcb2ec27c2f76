"""COCOA and the baselines that are built on its stages, as methods of an experiment."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from din_cocoa import cocoa
from din_cocoa.algorithms import fclswgan
from din_cocoa.encoders.image_set import FeatureSet, ImageSet
from din_cocoa.interface import Examples, Method, Sample, Setup, Stage

SAMPLE_CLASSES = 5  # for Figure C, and the generated features of each
SAMPLE_FEATURES = 60
ANCHOR_SHRINKAGE = 3.0  # of the covariance, in mean eigenvalues
ANCHOR_PENALTY = 0.2  # of the kernel regression


def get_encoder_settings(settings: cocoa.EncoderSettings) -> cocoa.EncoderSettings:
    names = [field.name for field in fields(cocoa.EncoderSettings)]
    return cocoa.EncoderSettings(**{name: getattr(settings, name) for name in names})


class COCOA(Method):
    fast: ClassVar[Any] = cocoa.Settings()
    paper: ClassVar[Any] = cocoa.PAPER
    accepts_any_vectors = True
    model_class = cocoa.COCOA

    def __init__(self, setup: Setup, settings: cocoa.EncoderSettings) -> None:
        super().__init__(setup, settings)
        self.loaded_state: dict[str, Tensor] = {}  # the model is created once there is data

    def get_inputs(self, images: Any) -> cocoa.Inputs:
        return images.pixels if self.settings.whole_nets else images.features

    def convert_task(self, task: Examples) -> cocoa.Source:
        return cocoa.Source(self.get_inputs(task.images), task.labels, task.domains)

    def create_model(self, source: cocoa.Source) -> cocoa.COCOA:
        setup, settings = self.setup, self.settings
        if not isinstance(settings, cocoa.Settings):  # the method has no GAN
            settings = cocoa.Settings(**asdict(get_encoder_settings(settings)), variant="s1")
        if setup.backbone and settings.whole_nets:
            network = setup.backbone.first.create_trainable_network()
            width = setup.backbone.widths[0]
        else:
            network = cocoa.Head(source.inputs)
            width = source.inputs.shape[1]
        seen = source.labels.unique().tolist()
        model = self.model_class(
            network,
            width,
            setup.vectors,
            seen,
            seen if setup.setting == "dg" else setup.candidates,
            len(setup.domains),
            setup.setting,
            settings,
            cast(cocoa.Runtime, setup.runtime),
        )
        if setup.backbone and setup.are_text and isinstance(network, cocoa.Head):
            first_view = setup.backbone.scale * torch.eye(setup.vectors.shape[1], width)
            model.encoder.projector.weight.data = first_view * network.std  # p starts as CLIP
            model.encoder.projector.bias.data = first_view @ network.mean
        return model.to(setup.device)

    def iterate_stages(self, tasks: Iterable[Examples]) -> Iterator[Stage]:
        (task,) = tasks
        if not len(task.labels):
            return
        self.source = self.convert_task(task)
        torch.manual_seed(self.settings.seed)
        self.model = self.create_model(self.source)
        if self.loaded_state:
            self.get_checkpointed_module().load_state_dict(self.loaded_state)
        elif self.settings.encoder == "rot" and not self.settings.whole_nets:
            self.model.rotations = task.images.extract_rotations()
        validation = self.convert_task(self.setup.validation) if self.setup.validation else None
        for name, train_stage in self.model.list_stages(self.source, validation):
            is_gan = name == "generator"
            yield name, self.runtime.round_matmuls()(train_stage) if is_gan else train_stage

    def get_checkpointed_module(self) -> nn.Module:
        """After the first stage, only the encoder: runs that differ in the rest share it."""
        return self.model.encoder if self.finished == 1 else self.model

    def get_state(self) -> dict[str, Tensor]:
        return self.get_checkpointed_module().state_dict() | {"finished": self.finished}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.loaded_state = dict(state)
        self.finished.copy_(self.loaded_state.pop("finished"))

    def get_first_stage_settings(self) -> cocoa.EncoderSettings:
        return get_encoder_settings(self.settings)

    @cached_property
    def generalized_classifier(self) -> nn.Linear:
        """Stage 3, on all classes."""
        torch.manual_seed(self.settings.seed)
        classes = torch.arange(len(self.setup.classes), device=self.setup.device)
        classifier = self.model.create_classifier(len(classes)).to(classes.device)
        self.runtime.stage = "generalized classifier"
        self.model.train_classifier(
            classifier, self.model.synthesize(classes, self.settings.synthetic)
        )
        return classifier

    def classify(self, features: Tensor, classes: Tensor) -> Tensor:
        """`classes` are the model's candidates, or all classes."""
        if len(classes) == len(self.model.candidates):
            return self.model.compute_logits(features)
        if self.model.settings.variant == "s1":
            return self.model.project(features, classes)
        return self.generalized_classifier(self.model.transform(features))

    def compute_rows(self, images: ImageSet | FeatureSet, classes: Tensor) -> dict[str, Tensor]:
        features = self.model.extract_features(self.get_inputs(images))
        rows = {self.setup.name: self.classify(features, classes)}
        if type(self.settings) is not cocoa.EncoderSettings:
            rows["projector"] = self.model.project(features, classes)
        return {name: logits.detach().cpu() for name, logits in rows.items()}

    def logits(self, images: ImageSet | FeatureSet) -> dict[str, Tensor]:
        """In `dg`, a class without training images gets a logit of minus infinity."""
        rows = self.compute_rows(images, self.model.candidates)
        is_trained = torch.isin(torch.tensor(self.setup.candidates), self.model.candidates.cpu())
        padding = torch.full((len(images.records), len(is_trained)), -torch.inf)
        return {name: padding.masked_scatter(is_trained, logits) for name, logits in rows.items()}

    def compute_generalized_logits(self, images: ImageSet | FeatureSet) -> dict[str, Tensor]:
        return self.compute_rows(
            images, torch.arange(len(self.setup.classes), device=self.setup.device)
        )

    def sample_features(self, images: ImageSet | FeatureSet) -> Sample | None:
        if self.model.settings.variant == "s1":
            return None
        torch.manual_seed(self.settings.seed)
        classes = self.model.candidates[:SAMPLE_CLASSES]
        features, indices, weights = self.model.synthesize(classes, SAMPLE_FEATURES)
        names = self.setup.domains if self.model.sizes.domains > 1 else ["any"]
        nearest_domains = [names[index] for index in weights.argmax(1).tolist()]
        return Sample(features, classes[indices].tolist(), nearest_domains)


class AGG(COCOA):
    """Only the first stage."""

    fast = cocoa.EncoderSettings()
    paper = get_encoder_settings(cocoa.PAPER)
    encoder = "agg"

    @classmethod
    def get_defaults(cls, recipe: str | None, changes: dict[str, Any]) -> Any:
        return super().get_defaults(recipe, changes | {"encoder": cls.encoder})


class Mixup(AGG):
    encoder = "mixup"


class CuMix(AGG):
    encoder = "cumix"


class FCLSWGAN(COCOA):
    fast = fclswgan.FAST
    paper = fclswgan.PAPER
    model_class = fclswgan.FCLSWGAN

    @classmethod
    def get_defaults(cls, recipe: str | None, changes: dict[str, Any]) -> Any:
        names = changes.keys() - {"gan_width", "synthetic"}  # a data set's values are COCOA's
        return super().get_defaults(recipe, {name: changes[name] for name in names})


@dataclass(frozen=True)
class AnchorSettings(cocoa.EncoderSettings):
    anchor_ridge: Annotated[float, "the regression's weight in an anchor; the rest is p's"] = 0.5


class Anchors(COCOA):
    """Ours, without a GAN: the nearest class mean, with the means predicted in closed form."""

    fast = AnchorSettings()
    paper = replace(AnchorSettings(), **asdict(get_encoder_settings(cocoa.PAPER)))

    @torch.no_grad()
    def classify(self, features: Tensor, classes: Tensor) -> Tensor:
        model = self.model
        real = model.extract_features(self.source.inputs)
        indices = torch.searchsorted(model.seen, self.source.labels.to(real.device))
        means = cocoa.compute_class_means(real, indices)
        factor = cocoa.factorize_covariance(real, indices, ANCHOR_SHRINKAGE)

        def whiten(x: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(
                factor.T, x - means.mean(0), upper=True, left=False
            )

        distances = torch.cdist(model.context, model.context[model.seen]).square()
        kernel = (-distances / distances[model.seen].mean().clamp(min=1e-6)).exp()  # [C, seen]
        gram = kernel[model.seen]
        gram.diagonal().add_(ANCHOR_PENALTY)
        regressed = F.normalize(kernel @ torch.linalg.solve(gram, whiten(means)), dim=1)
        projected = model.vectors @ model.encoder.projector.weight @ factor  # p's directions
        projected = F.normalize(projected - projected[model.seen].mean(0), dim=1)
        anchors = F.normalize(projected.lerp(regressed, self.settings.anchor_ridge), dim=1)
        return whiten(features) @ anchors[classes].T
