"""The continual baselines that train what DIN's global net trains, against fixed class vectors."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from din_cocoa import cocoa, din
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.interface import Examples
from din_cocoa.learners import Learner

MAPPING_LR = 1e-3  # for a new layer into the space of class vectors other than CLIP's
IMPORTANCE_IMAGES = 64
IMPORTANCE_BATCH = 8
CURRICULUM_EPOCHS = 6  # a shorter run still covers all of CuMix's curriculum


@dataclass(frozen=True)
class Settings:
    whole_nets: Annotated[bool, "train the whole image tower, not its last projection"] = False
    optimizer: Annotated[Literal["adamw", "sgd"], "of the fine-tuning methods"] = "adamw"
    epochs: Annotated[int, "passes over each task's images"] = 1
    min_steps: Annotated[int, "the minimum number of steps per task"] = 60
    batch_size: Annotated[int, "images per step", 1] = 64
    micro_batch: Annotated[int, "images in memory at once", 1] = field(default=64, compare=False)
    lr: Annotated[float, "the learning rate"] = 1e-6
    softening: Annotated[float, "multiplies the temperature in training", 1e-3] = 3.0
    seed: int = 0


@dataclass(frozen=True)
class PenaltySettings(Settings):
    pull: Annotated[float, "the penalty's weight, at a mean importance of 1"] = 100.0


@dataclass(frozen=True)
class MixupSettings(Settings):
    mixup: Annotated[bool, "both of CuMix's mixup losses"] = True


PAPER = Settings(
    whole_nets=True, epochs=25, min_steps=0, batch_size=256, micro_batch=32, lr=5e-7, softening=1.0
)


class Finetune(Learner):
    fast = Settings()
    paper = PAPER
    accepts_any_vectors = True
    first_encoder_only = True

    def prepare(self) -> None:
        visual = self.backbone.clip.model.visual
        self.network = deepcopy(visual if self.settings.whole_nets else visual.projection)
        self.network.requires_grad_()
        self.mapping: nn.Module = nn.Identity()
        if not self.setup.are_text:
            self.mapping = nn.Linear(self.backbone.widths[0], self.vectors.shape[1])

    def score(self, features: Tensor) -> Tensor:
        return super().score(self.mapping(features))

    def compute_class_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """`targets` [B, C] are soft labels over all classes."""
        logits = self.score(features) / self.settings.softening
        return F.cross_entropy(logits.where(self.seen, torch.finfo(logits.dtype).min), targets)

    def compute_losses(
        self, x: Tensor, targets: Tensor, domains: Tensor, epoch: float
    ) -> din.Losses:
        return {"class": self.compute_class_loss(self.runtime.encode(self.network, x), targets)}

    def create_optimizer(self) -> torch.optim.Optimizer:
        groups: list[dict] = [
            {"params": list(self.mapping.parameters()), "lr": MAPPING_LR},
            {"params": list(self.network.parameters())},
        ]
        lr = self.settings.lr
        if self.settings.optimizer == "adamw":
            return torch.optim.AdamW(groups, lr, weight_decay=din.WEIGHT_DECAY, fused=True)
        return din.create_sgd(groups, lr, cocoa.PAPER.encoder_decay, nesterov=True)

    def learn(self, task: Examples) -> None:
        batches = self.shuffle_batches(len(task.labels))
        optimizer = self.create_optimizer()
        scheduler = din.create_scheduler(optimizer, len(batches))
        epochs = max(CURRICULUM_EPOCHS, sum(map(len, batches)) / len(task.labels))
        targets = F.one_hot(task.labels, len(self.vectors)).float()
        loaded = self.runtime.load(task.images.get_inputs(self.settings.whole_nets), batches, True)
        for step, (indices, x) in zip(
            self.runtime.track("networks", len(batches)), loaded, strict=True
        ):
            indices = indices.to(x.device, non_blocking=True)
            epoch = epochs * step / len(batches)
            losses = self.compute_losses(x, targets[indices], task.domains[indices], epoch)
            self.runtime.step(losses, len(x), optimizer)
            scheduler.step()

    @torch.no_grad()
    def logits(self, images: ImageSet) -> dict[str, Tensor]:
        batches = torch.arange(len(images)).split(self.settings.micro_batch)
        loaded = self.runtime.load(images.get_inputs(self.settings.whole_nets), batches, False)
        features = torch.cat([self.runtime.forward(self.network, x) for _, x in loaded])
        return {self.setup.name: self.score(features)}


class EWC(Finetune):
    """Kirkpatrick et al., 2017: a quadratic penalty, weighted by the squared gradient."""

    fast = PenaltySettings()
    paper = PenaltySettings(**asdict(PAPER))

    def prepare(self) -> None:
        super().prepare()
        self.anchor = nn.Buffer(parameters_to_vector(self.parameters()).detach())
        self.importance = nn.Buffer(torch.zeros_like(self.anchor))

    def compute_gradient(self, loss: Tensor) -> Tensor:
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(self.parameters()))])

    def compute_importance(self, x: Tensor, targets: Tensor) -> Tensor:
        return self.compute_gradient(self.compute_class_loss(self.network(x), targets)).square()

    def compute_losses(
        self, x: Tensor, targets: Tensor, domains: Tensor, epoch: float
    ) -> din.Losses:
        distances = (parameters_to_vector(self.parameters()) - self.anchor).square()
        penalty = self.settings.pull * (self.importance @ distances) / 2
        return super().compute_losses(x, targets, domains, epoch) | {"penalty": penalty}

    def learn(self, task: Examples) -> None:
        super().learn(task)
        batches = torch.randperm(len(task.labels))[:IMPORTANCE_IMAGES].split(IMPORTANCE_BATCH)
        inputs = task.images.get_inputs(self.settings.whole_nets)
        total = torch.zeros_like(self.importance)
        for indices, x in self.runtime.load(inputs, batches, False):
            total += self.compute_importance(
                x, F.one_hot(task.labels[indices], len(self.vectors)).float()
            )
        self.importance.add_(total / total.mean().clamp(min=1e-30))
        self.anchor[:] = parameters_to_vector(self.parameters()).detach()


class MAS(EWC):
    """Aljundi et al., 2018: weighted by the absolute gradient of the squared output norm."""

    def compute_importance(self, x: Tensor, targets: Tensor) -> Tensor:
        return self.compute_gradient(self.mapping(self.network(x)).square().sum(1).mean()).abs()


class CuMix(Finetune):
    """Mancini et al., 2020: mixup of inputs and of features, increasingly across domains."""

    fast = MixupSettings()
    paper = replace(MixupSettings(**asdict(PAPER)), optimizer="sgd", lr=1e-4, batch_size=360)

    def compute_losses(
        self, x: Tensor, targets: Tensor, domains: Tensor, epoch: float
    ) -> din.Losses:
        features = self.runtime.encode(self.network, x)
        losses = {"class": self.compute_class_loss(features, targets)}
        if self.settings.mixup:
            published = cocoa.PAPER  # it has the weights and schedule of DIN's Appendix A
            schedule = cocoa.compute_curriculum(epoch, published.mix_epochs, published.mix_beta)
            mixed, mixed_targets = cocoa.mix_examples(x, targets, domains, *schedule)
            loss = self.compute_class_loss(self.runtime.encode(self.network, mixed), mixed_targets)
            losses["image_mix"] = published.image_mix * loss
            loss = self.compute_class_loss(
                *cocoa.mix_examples(features, targets, domains, *schedule)
            )
            losses["feature_mix"] = published.feature_mix * loss
        return losses
