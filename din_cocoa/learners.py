"""The base class of the continual baselines."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from din_cocoa import din, prototypes
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.interface import Examples, Method, Setup

CHUNK_SIZE = 4096  # images processed at once


class Learner(Method):
    """All state that outlives a task must be a parameter or a buffer, so that runs resume."""

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__(setup, settings)
        assert setup.backbone is not None
        self.backbone = setup.backbone
        widths = self.backbone.widths
        self.width = sum(widths) if len(self.backbone.encoders) > 1 else widths[0]  # of features
        self.vectors = nn.Buffer(setup.vectors.clone())
        self.seen = nn.Buffer(torch.zeros(len(setup.vectors), dtype=torch.bool))
        self.prepare()

    def prepare(self) -> None:
        """Create the method's modules."""

    def learn(self, task: Examples) -> None:
        """Train on one task. `seen` already includes its classes."""

    def score(self, features: Tensor) -> Tensor:
        """Logits for all classes. By default, frozen CLIP's."""
        first_view = features[:, : self.vectors.shape[1]]
        return prototypes.compute_zero_shot_logits(first_view, self.vectors, self.backbone.scale)

    def train_task(self, task: Examples) -> None:
        self.seen[task.labels] = True
        if len(task.labels):
            device = self.vectors.device
            self.train()
            self.learn(
                replace(task, labels=task.labels.to(device), domains=task.domains.to(device))
            )

    @torch.no_grad()
    def logits(self, images: ImageSet) -> dict[str, Tensor]:
        self.eval()
        chunks = F.normalize(images.features.to(self.vectors), dim=1).split(CHUNK_SIZE)
        return {self.setup.name: torch.cat([self.score(features) for features in chunks])}

    def shuffle_batches(self, count: int) -> list[Tensor]:
        settings = self.settings
        return din.shuffle_batches(count, settings.batch_size, settings.epochs, settings.min_steps)

    def encode_labels(self, labels: Tensor) -> Tensor:
        """One-hot rows over the seen classes."""
        return (labels[:, None] == self.seen.nonzero()[:, 0]).float()
