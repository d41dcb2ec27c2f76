"""The commands that change a model: `learn`, `rename` and `undo`."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from din_cocoa import background_classes, prototypes
from din_cocoa.cache import Cache
from din_cocoa.classifier import evaluation, inference, labels, model_file
from din_cocoa.classifier.inference import CacheLocation, open_cache
from din_cocoa.classifier.model_file import Model, Photo
from din_cocoa.encoders.feature_extraction import FeatureExtractor, ImageDigests
from din_cocoa.inputs import class_names, detections
from din_cocoa.inputs.records import Record
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

BACKBONE = "ViT-B/32+dinov2-small"  # for a new model
MAX_NAMES_SHOWN = 8


def format_names(names: Iterable[str]) -> str:
    names = list(names)
    remainder = f" and {len(names) - MAX_NAMES_SHOWN} more" if len(names) > MAX_NAMES_SHOWN else ""
    return ", ".join(names[:MAX_NAMES_SHOWN]) + remainder


class LearnSummary(NamedTuple):
    new_images: int
    learned_classes: list[str]  # of the given images
    classes: list[str]  # of the model
    moved: dict[tuple[str, str], int]  # photo counts, by old and new class
    conflicts: list[str]  # photos that also have another class
    without_box: int
    skipped: dict[Path, str]  # files that were left out, with the reason
    validation: evaluation.CrossValidation

    def __str__(self) -> str:
        classes = f"{len(self.learned_classes)} classes: {format_names(self.learned_classes)}"
        lines = [f"learned {self.new_images} new images of {classes}"]
        if count := sum(self.moved.values()):
            moves = format_names(f"{n} from {old} to {new}" for (old, new), n in self.moved.items())
            lines.append(f"moved {count} photos that had been learned as another class: {moves}")
        if self.conflicts:
            conflicts = (
                f"{len(self.conflicts)} images have a copy in another class, and count in both"
            )
            lines.append(f"{conflicts}: {format_names(self.conflicts)}")
        if self.without_box:
            lines.append(f"{self.without_box} frames have no animal box, and are not learned")
        if self.skipped:
            lines.append(f"{len(self.skipped)} files were left out")
        lines.append(f"the model now knows {len(self.classes)} classes")
        return "\n".join([*lines, str(self.validation)])


@contextmanager
def lock_model(model: str | Path, must_exist: bool = True) -> Iterator[Path]:
    """Yield the model's path. Without the lock, one of two concurrent updates would be lost."""
    path = serialization.expand_path(model).resolve()
    if path.is_dir():
        raise InputError(f"{path} is a directory, and a model is one file")
    if must_exist and not path.exists():
        raise InputError(f"no model at {path}")
    with serialization.lock_for_update(path):
        yield path


def commit_model(model: Model, previous_counts: dict[str, int], path: Path) -> prototypes.Folds:
    """Drop the classes that have lost all their photos, refit, and save."""
    counts = model.count_photos()
    model.keep_classes({name for name in counts if counts[name] or previous_counts.get(name) == 0})
    model.keep_photos(range(len(model.photos)))
    folds = model.fit()
    model.save(path, keep_previous=True)
    return folds


def locate_photo(photo: Photo, model_path: Path) -> Path:
    return Path(os.path.normpath(model_path.parent / photo.path))


def encode_photos(
    model: Model,
    model_path: Path,
    targets: dict[Path, labels.Label],
    boxes: str | Path | None,
    extractor: FeatureExtractor,
) -> tuple[list[Photo], list[Tensor], int]:
    """The photos that can be learned, their vectors, and the number of frames with no animal."""
    records = [Record(path, whole=model.preprocessing != "center") for path in targets]
    photos, vectors, without_box = [], [], 0
    if boxes:
        classes = [*model.classes, *model.renames, *{x.class_name for x in targets.values()}]
        matched = detections.match_detections(serialization.expand_path(boxes), [*targets], classes)
        unmatched = [record.path for record in records if record.path not in matched]
        records = [x._replace(box=matched[x.path].box) for x in records if x.path in matched]
        records = [record for record in records if record.box]
        without_box = len(matched) - len(records)
        known = {x.file_digest: i for i, x in enumerate(model.photos) if x.pixel_digest}
        for path, digest in zip(
            unmatched, extractor.store.get_file_digests(unmatched), strict=True
        ):
            if (index := known.get(digest.hex())) is None:
                extractor.skip_file(path, f"{Path(boxes).name} has no result for it")
                continue
            # It was learned before it was moved, so its stored crop takes the new label.
            digests = ImageDigests(digest, bytes.fromhex(model.photos[index].pixel_digest))
            photos.append(labels.create_photo(path, targets[path], digests, model_path.parent))
            vectors.append(model.vectors[index : index + 1])
    for chunk in extractor.extract_in_chunks(records):
        vectors.append(prototypes.quantize_views(extractor.backbone.split_views(chunk.rows)))
        for (path, *_), digests in zip(chunk.records, chunk.digests, strict=True):
            photos.append(labels.create_photo(path, targets[path], digests, model_path.parent))
    return photos, vectors, without_box


def find_superseded(
    model: Model, model_path: Path, photos: list[Photo], source: Path, cache: Cache, force: bool
) -> tuple[set[int], dict[tuple[str, str], int]]:
    """The indices of the stored photos that `photos` replace, and the counts of those relabelled.

    A stored photo whose own file still exists elsewhere is a copy, and is kept, so that the order
    of learning does not matter. A table is a correction, and relabels copies too.
    """
    new_classes: dict[str, set[str]] = {}
    for photo in photos:
        for digest in (photo.pixel_digest, photo.file_digest):
            new_classes.setdefault(digest, set()).add(photo.class_name)
    claims = [
        new_classes.get(x.pixel_digest) or new_classes.get(x.file_digest) for x in model.photos
    ]
    pairs = list(zip(model.photos, claims, strict=True))
    remaining = {x.class_name for x in photos} | {x.class_name for x, names in pairs if not names}
    emptied = sorted({photo.class_name for photo in model.photos} - remaining)
    if emptied and not force:
        takers = {name for x, names in pairs if x.class_name in emptied for name in names or ()}
        raise InputError(
            f"{source} would relabel every photo of {format_names(emptied)} as "
            f"{format_names(sorted(takers))}, so nothing changed: if you meant that, add --force"
        )

    paths, names_at_sites = {photo.path for photo in photos}, {photo[:3] for photo in photos}
    root = Path(os.path.abspath(source))
    superseded, moved = set(), set()
    for index, (photo, names) in enumerate(pairs):
        if not names:
            continue
        location = locate_photo(photo, model_path)
        is_reread = photo.path in paths or photo.pixel_digest not in new_classes
        if photo.class_name in names:
            is_stale = photo[:3] in names_at_sites or location.is_relative_to(root)
            if is_reread or (is_stale and not os.path.exists(location)):
                superseded.add(index)
        elif (
            is_reread
            or force
            or not source.is_dir()
            or cache.get_file_digests([location])[0].hex() != photo.file_digest
        ):
            superseded.add(index)
            moved.add((photo.class_name, min(names), photo.pixel_digest or photo.file_digest))
    return superseded, dict(Counter((old, new) for old, new, _ in sorted(moved)))


def learn(
    model: str | Path,
    folder: str | Path,
    backbone: str | None = None,
    layout: str | int | None = None,
    boxes: str | Path | None = None,
    device: str | None = None,
    cache: CacheLocation = None,
    precision: str = "auto",
    force: bool = False,
) -> LearnSummary:
    """Create a model, or add to it, from a labelled directory or table."""
    source = serialization.expand_path(folder)
    labels.check_source(source, layout)
    with lock_model(model, must_exist=False) as path:
        stored = model_file.load_model(path) if path.exists() else None
        name = backbone if stored else backbone or BACKBONE
        network = model_file.open_backbone(stored, path, name, device, precision)
        state = stored or model_file.create_model(network)
        if not boxes:
            inference.check_preprocessing(state, None)
        extractor = FeatureExtractor(network, open_cache(cache))
        targets = labels.read_labels(source, layout, state, extractor)
        photos, vectors, without_box = encode_photos(state, path, targets, boxes, extractor)
        if not photos:
            cause = f"has an animal box in {boxes}" if boxes else "can be read"
            raise InputError(f"no image in {source} {cause}")
        superseded, moved = find_superseded(state, path, photos, source, extractor.store, force)

        previous_counts = state.count_photos()
        known = {digest for photo in state.photos for digest in photo.digests}
        new_images = {photo.pixel_digest for photo in photos if known.isdisjoint(photo.digests)}
        learned_classes = sorted({photo.class_name for photo in photos})
        new_classes = [name for name in learned_classes if name not in previous_counts]
        state.add_classes(new_classes, extractor.encode_classes(new_classes))
        if state.background_text is None:
            state.background_text = extractor.encode_classes(background_classes.BACKGROUND_CLASSES)
        if boxes or state.preprocessing == "unknown":
            state.preprocessing = "boxes" if boxes else "whole"
        state.photos += photos
        state.vectors = torch.cat([state.vectors, *vectors])
        state.keep_photos(index for index in range(len(state.photos)) if index not in superseded)
        folds = commit_model(state, previous_counts, path)

    distinct = [photo for photo in state.get_distinct_photos() if photo.pixel_digest]
    class_counts = Counter(photo.pixel_digest for photo in distinct)
    conflicts = [f"{x.directory}/{x.name}" for x in distinct if class_counts[x.pixel_digest] > 1]
    return LearnSummary(
        *(len(new_images), learned_classes, state.classes, moved, conflicts),
        *(without_box, extractor.skipped, evaluation.cross_validate(state, folds)),
    )


def undo(model: str | Path) -> None:
    """Exchange a model with its previous version, so that a second call redoes the change."""
    with lock_model(model, must_exist=False) as path:
        previous = model_file.get_previous_path(path)
        if not previous.exists():
            raise InputError(f"{model} has no change to undo: there is no {previous.name}")
        serialization.load_tensors(previous)  # a damaged version must not replace the model
        with serialization.write_atomically(path, previous) as restored:
            shutil.copyfile(previous, restored)
            undone = path.read_bytes() if path.exists() else restored.read_bytes()
        with serialization.write_atomically(previous) as temporary:
            temporary.write_bytes(undone)


def rename(
    model: str | Path,
    old: str,
    new: str,
    backbone: str | None = None,
    cache: CacheLocation = None,
) -> tuple[str, str, bool]:
    """Rename a class. Returns both names as the model spells them, and whether two merged."""
    if not new.strip():
        raise InputError("the new name is empty")
    with lock_model(model) as path:
        state = model_file.load_model(path)
        counts = state.count_photos()
        (old,) = class_names.resolve_names([old], {name: name for name in counts})
        if old not in counts:
            raise InputError(f"{model} has no class {old}: its classes are {format_names(counts)}")
        others = {name: name for name in counts if name != old}
        (new,) = class_names.resolve_names([new.strip()], others)
        if new not in counts:
            network = model_file.open_backbone(state, path, backbone, "cpu", "fp32")
            text = FeatureExtractor(network, open_cache(cache)).encode_classes([new])
            state.add_classes([new], text)
            counts[new] = counts[old]
        renames = {old: old} | state.renames
        state.renames = {key: new if name == old else name for key, name in renames.items()}
        state.photos = [
            x._replace(class_name=new) if x.class_name == old else x for x in state.photos
        ]
        state.keep_classes({*others, new})
        commit_model(state, counts, path)
    return old, new, new in others
