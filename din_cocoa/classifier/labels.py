"""Read labelled images, from a directory or a table, for `learn` and `evaluate`."""

import os
from pathlib import Path
from typing import NamedTuple

from din_cocoa import class_level
from din_cocoa.classifier import events
from din_cocoa.classifier.model_file import Model, Photo
from din_cocoa.encoders.feature_extraction import FeatureExtractor, ImageDigests
from din_cocoa.inputs import class_names, image_directory, label_table
from din_cocoa.utils.errors import InputError

SPLIT_NAMES = {"train", "val", "test"}


class Label(NamedTuple):
    class_name: str  # as the model spells it
    site: str
    directory: str


def check_source(source: Path, layout: str | int | None) -> None:
    if not source.exists():
        raise InputError(f"no such directory or table: {source}")
    if layout is not None and not source.is_dir():
        raise InputError(f"--layout {layout} applies to a directory, and {source} is a table")


def read_labels(
    source: Path, layout: str | int | None, model: Model, extractor: FeatureExtractor
) -> dict[Path, Label]:
    """Each image's label. New classes are not added to `model`, but numbered spellings are."""
    labels = {}
    if source.is_dir():
        known = [*model.classes, *model.renames]
        names, records = class_level.read_labelled_directory(source, layout, known, extractor)
        root_name = Path(os.path.abspath(source)).name
        for record in records:
            directory = "/".join(
                [root_name, *image_directory.get_parent_names(record.path, source)]
            )
            labels[record.path] = Label(names[record.label], record.domain, directory)
    else:
        for row in label_table.read_label_table(source):
            parent = Path(os.path.relpath(row.path.parent, source.parent))
            ignored = {"..", *SPLIT_NAMES, class_names.normalize_name(row.class_name)}
            parts = [
                part for part in parent.parts if class_names.normalize_name(part) not in ignored
            ]
            labels[row.path] = Label(
                row.class_name, row.domain or "/".join(parts), parent.as_posix()
            )

    names = list(dict.fromkeys(label.class_name for label in labels.values()))
    resolved = dict(zip(names, model.resolve_names(names, source.is_dir()), strict=True))
    for name, class_name in resolved.items():  # once 01_cent has matched cent, 02_cent must not
        if class_names.split_class_number(name)[0] != class_names.split_class_number(class_name)[0]:
            model.renames.setdefault(name, class_name)
    return {path: x._replace(class_name=resolved[x.class_name]) for path, x in labels.items()}


def create_photo(
    path: Path, label: Label, digests: ImageDigests | None, model_directory: Path
) -> Photo:
    file_digest, pixel_digest = (digest.hex() for digest in digests or (b"", b""))
    time = events.read_capture_time(path)
    return Photo(
        *(label.class_name, label.site, path.name, pixel_digest, file_digest, label.directory),
        path=Path(os.path.relpath(path, model_directory)).as_posix(),
        capture_time=time.isoformat() if time else "",
    )
