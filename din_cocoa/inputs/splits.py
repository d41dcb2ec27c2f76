"""Divide a data set's images for a run."""

import logging
import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from din_cocoa import clip_model
from din_cocoa.config import ZERO_SHOT_SETTINGS, Run
from din_cocoa.inputs.label_table import LabelRow
from din_cocoa.inputs.records import Record
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
MAX_ABSENT_FRACTION = 0.1  # of a list; DomainBed's deduplication removes up to 0.05
PART_NAMES = ("train", "validation", "test", "seen_test")


@dataclass(frozen=True)
class Split:
    classes: list[str]
    train: list[Record]
    test: list[Record]
    unseen: list[int] | None = None  # labels, if they are published or listed by the user
    attributes: Tensor | None = None  # [C, A]
    features: Tensor | None = None  # for data with no images: a record's file name is its row
    validation: list[Record] = field(default_factory=list)  # source images, to select an epoch
    seen_test: list[Record] = field(default_factory=list)  # zero-shot: test images of seen classes
    tasks: list[list[int]] | None = None  # continual: each task's labels, if the user lists them
    templates: tuple[str, ...] = clip_model.TEMPLATES
    absent: list[Path] = field(default_factory=list)
    source_rows: list[LabelRow] = field(default_factory=list)  # all of a user's data, any target

    def list_records(self) -> list[Record]:
        return [record for name in PART_NAMES for record in getattr(self, name)]

    def map_parts(self, transform: Callable[[list[Record]], list[Record]]) -> "Split":
        parts: dict = {name: transform(getattr(self, name)) for name in PART_NAMES}
        return replace(self, **parts)


def is_source(domain: str, run: Run) -> bool:
    """In standard zero-shot learning there is one domain: the one named as the target."""
    return domain == run.target if run.setting == "zsl" else domain != run.target


def select_classes(split: Split, labels: Sequence[int]) -> Split:
    """Keep these classes, renumbered in this order."""
    new_labels = {label: index for index, label in enumerate(labels)}

    def relabel_records(records: list[Record]) -> list[Record]:
        return [r._replace(label=new_labels[r.label]) for r in records if r.label in new_labels]

    return replace(
        split.map_parts(relabel_records),
        classes=[split.classes[label] for label in labels],
        unseen=split.unseen
        and [new_labels[label] for label in split.unseen if label in new_labels],
        attributes=None if split.attributes is None else split.attributes[list(labels)],
    )


def drop_absent_files(split: Split, hint: str) -> Split:
    paths = {record.path for record in split.list_records()}
    if split.features is not None or not (absent := {p for p in paths if not os.path.lexists(p)}):
        return split
    present = split.map_parts(lambda records: [r for r in records if r.path not in absent])
    message = f"{len(absent)} of the {len(paths)} listed files are absent, such as {min(absent)}."
    for name in PART_NAMES:
        if len(getattr(present, name)) < (1 - MAX_ABSENT_FRACTION) * len(getattr(split, name)):
            raise InputError(f"{message} {hint}")
    logger.warning("%s They are skipped. %s", message, hint)
    return replace(present, absent=sorted(absent))


def get_sampling_key(record: Record) -> int:
    """A pseudorandom key that depends on the image's content hash, or else on its name alone."""
    name = f"{record.path.parent.name}/{record.path.name}"
    return record.content_hash or zlib.crc32(name.encode(errors="replace"))


def sample_indices(
    records: Sequence[Record], limit: int, per_domain: bool = True, seed: int | None = None
) -> list[int]:
    """The indices of at most `limit` records of each class, or of each class and domain."""
    keys: list = [get_sampling_key(record) for record in records]
    if seed is not None:
        keys = [serialization.compute_digest(seed, key) for key in keys]
    counts = Counter[tuple[int, str]]()
    indices = []
    for index in sorted(range(len(records)), key=keys.__getitem__):
        group = (records[index].label, records[index].domain if per_domain else "")
        counts[group] += 1
        if counts[group] <= limit:
            indices.append(index)
    return sorted(indices)


def sample_unseen_labels(labels: Sequence[int], seed: int) -> list[int]:
    """A quarter of the labels, and at least two."""
    if len(labels) < 3:
        raise InputError(f"{len(labels)} classes are too few to hold some out as unseen")
    order = np.random.RandomState(seed).permutation(labels)
    return sorted(order[: max(2, len(labels) // 4)].tolist())


def hold_out_classes(split: Split, unseen: list[int]) -> Split:
    """Train on the other classes. Their test images are kept, unless they are also trained on."""
    unseen_labels = set(unseen)
    train = [record for record in split.train if record.label not in unseen_labels]
    seen_labels = {record.label for record in train}
    train_paths = {record.path for record in train}
    return replace(
        split,
        train=train,
        validation=[record for record in split.validation if record.label in seen_labels],
        test=[record for record in split.test if record.label in unseen_labels],
        seen_test=[r for r in split.test if r.label in seen_labels and r.path not in train_paths],
        unseen=unseen,
    )


def hold_out_source_data(split: Split, run: Run) -> Split:
    """For --validate: test on the validation images, or else on the domain after the target."""
    train, test = split.train, split.validation
    if not test:
        domains = sorted({record.domain for record in train})
        held_out = next((domain for domain in domains if domain > run.target), domains[0])
        test = [record for record in train if record.domain == held_out]
        train = [record for record in train if record.domain != held_out or len(domains) == 1]
    split = replace(split, train=train, test=test, validation=[], seen_test=[])
    if run.setting in ZERO_SHOT_SETTINGS:
        labels = sorted({record.label for record in test})
        return hold_out_classes(split, sample_unseen_labels(labels, run.class_seed))
    if {record.path for record in train}.isdisjoint(record.path for record in test):
        return split
    ordered = sorted(test, key=lambda record: (record.label, get_sampling_key(record)))
    test_paths = {record.path for record in ordered[::3]}  # no photo may be on both sides
    return replace(
        split,
        train=[record for record in train if record.path not in test_paths],
        test=[record for record in test if record.path in test_paths],
    )


def divide_split(split: Split, run: Run) -> Split:
    """Apply the run's setting, --validate and --limit."""
    if len(split.classes) < 2:
        names = "".join(split.classes)
        raise InputError(f"{run.data} has only one class, {names!r}: check its layout or --layout")
    train_labels = {record.label for record in split.train}
    test_labels = {record.label for record in split.test}
    are_disjoint = bool(train_labels and test_labels and train_labels.isdisjoint(test_labels))
    if run.setting in ZERO_SHOT_SETTINGS:
        unseen = split.unseen or (sorted(test_labels) if are_disjoint else None)
        unseen = unseen or sample_unseen_labels(range(len(split.classes)), run.class_seed)
        if len(unseen) < 2:
            raise InputError(f"{run.target} has only one unseen class, so every answer is right")
        split = hold_out_classes(split, unseen)
    elif are_disjoint:
        raise InputError(
            f"the classes of {run.target}, such as {split.classes[min(test_labels)]!r}, all differ "
            f"from those trained on, such as {split.classes[min(train_labels)]!r}: name them "
            "alike in every domain, or use --setting zsldg to score them as unseen"
        )
    if run.validate and split.train:
        split = hold_out_source_data(split, run)
    if not split.train or not split.test:
        part = f"to score in {run.target}" if split.train else f"to train on beside {run.target}"
        raise InputError(f"{run.data} has no images {part}: it needs two domains, or two splits")
    if run.limit:
        indices = sample_indices(split.train, run.limit, seed=run.seed)
        split = replace(split, train=[split.train[index] for index in indices])
    return split


def split_records_by_task(
    records: Sequence[Record], tasks: list[list[int]], uniform: bool, seed: int
) -> list[list[Record]]:
    """Each task's images. Unless `uniform`, each task omits one random source domain."""
    random = np.random.RandomState(seed)
    parts = []
    for labels in map(set, tasks):
        part = [record for record in records if record.label in labels]
        domains = sorted({record.domain for record in part})
        omitted = None if uniform or len(domains) < 2 else domains[random.randint(len(domains))]
        parts.append([record for record in part if record.domain != omitted])
    return parts
