"""The DIN+ read-out in use: combined with DIN's logits, with `--adapt`, and task after task."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from din_cocoa import prototypes
from din_cocoa.algorithms import adaptation
from din_cocoa.encoders.feature_extraction import ImageDigests
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.inputs.records import Record
from din_cocoa.interface import Setup
from din_cocoa.prototypes import FittedReadout, ScoreComponents

MAX_IMAGES_PER_CLASS = 256  # in an experiment; more would hardly move a prototype
MAX_RESERVED_IMAGES = 2**17
BLOCK_SIZE = 1024  # images scored at once


def blend_din_logits(components: ScoreComponents, din_logits: Tensor) -> ScoreComponents:
    """DIN and CLIP rank the seen classes together. Their maximum stays CLIP's, for the gate."""
    text_logits, seen = components.text_logits, components.seen
    blended = prototypes.align_max_logits((text_logits + din_logits) / 2, text_logits, seen)
    return components._replace(text_logits=torch.where(seen, blended, text_logits))


def compute_logit_blocks(
    fitted: FittedReadout,
    views: Sequence[Tensor],
    text: Tensor,
    din_logits: Tensor | None = None,  # [N, C]
    candidates: Tensor | slice = slice(None),  # labels
    adapt: bool = False,
) -> Iterator[tuple[Tensor, ScoreComponents, Tensor]]:
    """Image indices, their scores for all classes, and their logits for the candidates."""

    def compute_logits(components: ScoreComponents, din_block: Tensor | None) -> Tensor:
        if din_block is not None:
            components = blend_din_logits(components, din_block)
        return components.compute_logits(fitted.log_weights, fitted.gate)

    count = len(views[0])
    blocks = adaptation.split_blocks(count, len(text)) if adapt else None
    for indices in blocks or torch.arange(count).split(BLOCK_SIZE):
        block_views = [view[indices] for view in views]
        components = fitted.compute_components(block_views, text)
        selected = components.select_classes(candidates)
        din_block = None if din_logits is None else din_logits[indices].to(text)[:, candidates]
        if adapt:
            logits = adaptation.adapt_logits(compute_logits, selected, din_block, block_views)
        else:
            logits = compute_logits(selected, din_block)
        yield indices, components, logits


class Readout:
    """The read-out of an experiment's tasks so far. Domains are held out as sites."""

    def __init__(self, setup: Setup) -> None:
        assert setup.backbone is not None
        self.setup = setup
        self.backbone = setup.backbone
        self.text = setup.vectors.to(setup.device)
        self.images = prototypes.Prototypes(len(self.text), self.backbone.widths).to(setup.device)
        capacity = min(MAX_IMAGES_PER_CLASS * len(self.text), MAX_RESERVED_IMAGES)
        width = sum(self.backbone.widths)
        self.images.features.resize_(capacity, width).resize_(0, width)  # `add` need not copy
        self.records: list[Record] = []
        self.digests: list[ImageDigests] = []
        self.last_fit: tuple[prototypes.Folds, FittedReadout] | None = None

    def add_task(self, images: ImageSet) -> None:
        if images := images.sample_per_class(MAX_IMAGES_PER_CLASS, per_domain=False):
            self.last_fit = None
            sites = [self.setup.domains.index(record.domain) for record in images.records]
            self.images.add(images.views, images.labels, torch.tensor(sites))
            self.records += images.records
            self.digests += images.digests

    def fit(self) -> tuple[prototypes.Folds, FittedReadout]:
        """The result is reused until the next task is added."""
        if self.last_fit is None:
            folds = prototypes.Folds(self.images, self.text)
            self.last_fit = folds, prototypes.fit(folds)
        return self.last_fit

    def compute_logits(self, images: ImageSet, din_logits: Tensor | None, adapt: bool) -> Tensor:
        logits = torch.empty(len(images), len(self.text))
        _, fitted = self.fit()
        for indices, _, block in compute_logit_blocks(
            fitted, images.views, self.text, din_logits, adapt=adapt
        ):
            logits[indices] = block.cpu()
        return logits

    def compute_rows(
        self, name: str, images: ImageSet, din_logits: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The logits of each row of results that the read-out contributes."""
        rows = {name: self.compute_logits(images, din_logits, adapt=False)}
        if self.setup.adapt:
            rows[f"{name} adapted"] = self.compute_logits(images, din_logits, adapt=True)
        return rows
