"""Load a run's data: apply the user's files to it, divide it, and compute its digests."""

import logging
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from din_cocoa import datasets
from din_cocoa.cache import Cache
from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.encoders import weights
from din_cocoa.inputs import class_names, experiment_files, splits
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split
from din_cocoa.utils.errors import InputError
from din_cocoa.utils.serialization import compute_digest

logger = logging.getLogger(__name__)


def has_id_names(run: Run, split: Split) -> bool:
    """Whether most classes are named by numbers or WordNet ids, which CLIP cannot read."""
    id_count = sum(map(experiment_files.is_class_id, split.classes))
    return not run.class_names and 2 * id_count >= len(split.classes)


def apply_task_classes(split: Split, tasks: list[list[int]], run: Run) -> Split:
    """Unlisted classes are dropped, unless the file lists only the unseen ones."""
    is_continual = run.setting == "continual"
    if is_continual and run.tasks not in (None, len(tasks)):
        raise InputError(f"--tasks is {run.tasks}, but --task-classes lists {len(tasks)} tasks")
    if not is_continual and len(tasks[-1]) < 2:
        raise InputError("--task-classes needs two or more unseen classes, all on its last line")
    labels = sorted(label for task in tasks for label in task)
    if not is_continual and len(tasks) == 1:
        labels = list(range(len(split.classes)))
    if dropped_count := len(split.classes) - len(labels):
        logger.warning("skipped %d classes that --task-classes does not list", dropped_count)
    new_labels = {label: index for index, label in enumerate(labels)}
    tasks = [sorted(new_labels[label] for label in task) for task in tasks]
    split = splits.select_classes(split, labels)
    return replace(split, tasks=tasks) if is_continual else replace(split, unseen=tasks[-1])


def apply_user_files(split: Split, run: Run) -> tuple[Split, dict[str, Any]]:
    """Apply --class-names, --task-classes and --templates. Also returns what they specified."""
    parsed: dict[str, Any] = dict.fromkeys(("class_names", "task_classes", "templates"))
    old_names = split.classes
    if run.class_names:
        parsed["class_names"] = experiment_files.parse_class_names(run.class_names, old_names)
        names = [parsed["class_names"].get(name, name) for name in old_names]
        split = replace(split, classes=names)
        if split.source_rows:  # the label order of directories that had these names
            keys = list(map(class_names.normalize_name_loosely, names))
            order = sorted(range(len(names)), key=keys.__getitem__)
            split = splits.select_classes(split, order)
            old_names = [old_names[label] for label in order]
    if run.task_classes:
        tasks = experiment_files.parse_task_classes(run.task_classes, old_names, split.classes)
        parsed["task_classes"] = [sorted(split.classes[label] for label in task) for task in tasks]
        split = apply_task_classes(split, tasks, run)
    if run.templates:
        parsed["templates"] = experiment_files.parse_templates(run.templates)
        split = replace(split, templates=parsed["templates"])
    return split, parsed


def sort_by_content(records: list[Record], digests: dict[Path, bytes]) -> list[Record]:
    """Make a result independent of file names and of the order of a table's rows."""
    keyed = [r._replace(content_hash=int.from_bytes(digests[r.path][:7])) for r in records]
    return sorted(keyed, key=lambda record: (record.domain, record.label, record.content_hash))


def compute_split_digest(split: Split, digests: dict[Path, bytes]) -> str:
    """It depends on the files' contents, and not on their location."""
    parts = [
        [(digests.get(r.path, r.path.name), r.label, r.domain, r.severity, r.whole) for r in part]
        for part in (getattr(split, name) for name in splits.PART_NAMES)
    ]
    tables = [table for table in (split.features, split.attributes) if table is not None]
    checksums = [zlib.crc32(table.contiguous().numpy().data) for table in tables]
    return compute_digest(split.classes, split.unseen, parts, checksums)


def digest_unpinned_weights(run: Run, cache: Cache) -> list[bytes]:
    first_encoder, _ = weights.split_backbone_name(run.backbone or "RN50")
    if first_encoder in weights.NAMES:
        return []
    file = weights.find_weights_file(first_encoder)
    return cache.get_file_digests([file, file.with_name("open_clip_config.json")])


def load_split(run: Run, runtime_config: RuntimeConfig) -> tuple[Split, dict[str, Any]]:
    """The run's split, and the entries of the result's `config` that describe its inputs."""
    split = datasets.load_dataset(run, runtime_config)
    split = splits.drop_absent_files(split, datasets.get_dataset(run.data).hint)
    split, inputs = apply_user_files(split, run)
    if has_id_names(run, split) and (run.vectors in ("clip", "word2vec") or run.method == "frozen"):
        raise InputError(
            f"{run.method} reads the class names as text, but those of {run.data} are ids such as "
            f"{split.classes[0]!r}: add --class-names FILE, with rows of an id and a name"
        )

    cache = Cache(runtime_config.cache, runtime_config.cache_gb)
    paths = list(dict.fromkeys(item.path for item in split.source_rows or split.list_records()))
    digests = (
        {}
        if split.features is not None
        else dict(zip(paths, cache.get_file_digests(paths), strict=True))
    )
    inputs["data_version"] = None
    if split.source_rows:
        split = split.map_parts(lambda records: sort_by_content(records, digests))
        rows = sorted((digests[row.path], *row[1:]) for row in split.source_rows)
        inputs["data_version"] = compute_digest(rows)  # the same for every target
    all_images = inputs["data_version"] or compute_split_digest(split, digests)
    inputs["images"] = compute_digest(all_images, digest_unpinned_weights(run, cache))
    split = splits.divide_split(split, run)
    return split, inputs | {"split": compute_split_digest(split, digests)}
