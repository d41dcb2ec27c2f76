"""DIN and DIN+, as methods of an experiment."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from din_cocoa import data, din
from din_cocoa.algorithms.readout import Readout
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.encoders.image_loader import BatchLoader
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.interface import Examples, Method, Sample, Setup, Stage
from din_cocoa.runtime import Runtime

SAMPLE_CLASSES = 5  # for Figure 4: classes of the first task, their domains, and images of each
SAMPLE_DOMAINS = 5
SAMPLE_IMAGES = 10


class Prototypes(Method):
    """DIN+ without DIN. A resumed run rebuilds the read-out, which has no trained weights."""

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        self.readout = Readout(setup)

    def iterate_stages(self, tasks: Iterable[Examples]) -> Iterator[Stage]:
        return super().iterate_stages(map(self.add_to_readout, tasks))

    def add_to_readout(self, task: Examples) -> Examples:
        self.readout.add_task(task.images)
        return task

    def logits(self, images: ImageSet) -> dict[str, Tensor]:
        return self.readout.compute_rows(self.setup.name, images)

    def get_readout(self) -> Readout:
        return self.readout


class DIN(Prototypes):
    fast = din.Settings()
    paper = din.PAPER
    supports_data_parallel = True
    first_encoder_only = True

    def __init__(self, setup: Setup, settings: din.Settings) -> None:
        super().__init__(setup, settings)
        assert setup.backbone is not None
        encoder = setup.backbone.clip
        self.model = din.DIN(
            encoder.model if settings.whole_nets else encoder.optimized_text_model,
            [data.readable(name) for name in setup.classes],
            setup.tasks,
            len(setup.domains),
            settings,
            setup.vectors.to(setup.device),
            setup.runtime,
            setup.templates,
        )
        if settings.centred:  # the batch mean needs the whole batch in each process
            self.runtime.is_data_parallel = False
        self.replay: list[din.Task] = []
        self.target_features: din.FeatureCache = {}
        self.plotted_sources: ImageSet | None = None

    def get_inputs(self, images: ImageSet) -> din.Images:
        return images.get_inputs(self.settings.whole_nets)

    def convert_task(self, task: Examples) -> din.Task:
        return din.Task(self.get_inputs(task.images), task.labels, task.domains)

    def train_task(self, task: Examples) -> None:
        din.train_task(self.model, self.convert_task(task), self.replay)
        self.target_features.pop(self.model.global_net, None)  # finished local nets do not change

    def store_task(self, task: Examples) -> None:
        count, seed = self.settings.replay, self.settings.seed
        self.replay.append(din.sample_examples(self.convert_task(task), count, seed))
        if self.plotted_sources is None:
            self.plotted_sources = self.select_plotted_images(task.images)

    def logits(self, images: ImageSet) -> dict[str, Tensor]:
        name = self.setup.name
        logits = self.model.logits(self.get_inputs(images), self.target_features)
        return {name: logits} | self.readout.compute_rows(f"{name}+", images, logits)

    def compute_routed_logits(self, images: ImageSet, task_ids: Tensor) -> dict[str, Tensor]:
        inputs = self.get_inputs(images)
        logits = self.model.compute_routed_logits(inputs, task_ids, self.target_features)
        return {self.setup.name: logits}

    def get_state(self) -> dict[str, Tensor]:
        return self.model.get_learned_state()

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.model.load_learned_state(state)
        self.finished.copy_(self.model.finished)

    def select_plotted_images(self, images: ImageSet) -> ImageSet:
        labels = self.setup.tasks[0][:SAMPLE_CLASSES]
        domains = {i: r.domain for i, r in enumerate(images.records) if r.label in labels}
        plotted = list(dict.fromkeys(domains.values()))[:SAMPLE_DOMAINS]
        indices = [index for index, domain in domains.items() if domain in plotted]
        return images.select(indices).sample_per_class(SAMPLE_IMAGES)

    def sample_features(self, images: ImageSet) -> Sample | None:
        parts = [
            part for part in (self.plotted_sources, self.select_plotted_images(images)) if part
        ]
        if not parts:
            return None
        inputs = [x for part in parts for x in self.get_inputs(part)]
        (features,) = self.model.encode_images([self.model.global_net], inputs, {})
        records = [record for part in parts for record in part.records]
        return Sample(features, [r.label for r in records], [r.domain for r in records])


def load_trained_din(
    result: dict[str, Any], state: dict[str, Tensor], backbone: Backbone
) -> Callable[[ImageSet], Tensor]:
    """A finished run's logits without a task id. Inference needs no discriminators."""
    settings = din.Settings(**result["config"]["settings"])
    settings = replace(settings, domain_discriminator=False, task_discriminator=False)
    state = {name: state[name] for name in state if not name.startswith("discriminators.")}
    names = [data.readable(name) for name in result["classes"]]
    loader = BatchLoader(backbone.device, backbone.first if settings.whole_nets else None)
    runtime = Runtime(backbone.device, loader=loader)
    model = din.DIN(
        backbone.clip.model, names, result["tasks"], 1, settings, state["text"], runtime
    )
    model.load_learned_state(state)
    return lambda images: model.logits(images.get_inputs(settings.whole_nets))
