"""`forget`: find the classes and photos that a user names, and remove them from a model."""

import os
from collections.abc import Iterable
from pathlib import Path

from din_cocoa.cache import Cache
from din_cocoa.classifier import model_file
from din_cocoa.classifier.inference import CacheLocation, open_cache
from din_cocoa.classifier.model_file import Model
from din_cocoa.classifier.training import commit_model, format_names, locate_photo, lock_model
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.inputs import class_names, image_directory
from din_cocoa.inputs.records import Record
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

CLASS_PREFIX = "class:"


def find_photos_by_name(model: Model, name: str) -> set[int]:
    """The photo whose name ends in `name`, or the photos of the directory, as `learn` prints it."""
    suffix = f"/{Path(name).as_posix()}"
    names = [f"/{photo.directory}/{photo.name}" for photo in model.photos]
    indices = {index for index, name in enumerate(names) if name.endswith(suffix)}
    pictures = {model.photos[index].pixel_digest for index in indices}
    if len(pictures) > 1:
        raise InputError(f"{name} could be {format_names(names[i][1:] for i in sorted(indices))}")
    copies = {index for index, photo in enumerate(model.photos) if photo.pixel_digest in pictures}
    return copies or {index for index, name in enumerate(names) if name.startswith(f"{suffix}/")}


def find_photos(
    model: Model, path: Path, locations: list[Path], name: str, backbone: str | None, cache: Cache
) -> set[int]:
    """The photos that were learned from the file or directory `name`, or have its contents."""
    target = Path(os.path.abspath(serialization.expand_path(name)))

    def find_below(directory: Path) -> set[int]:
        depth = len(directory.parts)
        return {i for i, x in enumerate(locations) if x.parts[:depth] == directory.parts}

    if not target.exists():
        return find_below(target) or find_photos_by_name(model, name)
    indices = find_below(target) if target.is_dir() else set()
    files = image_directory.find_images([target])
    by_digest = {
        d.hex(): file for d, file in zip(cache.get_file_digests(files), files, strict=True) if d
    }
    known = {photo.file_digest for photo in model.photos}
    if unknown := [Record(file) for digest, file in by_digest.items() if digest not in known]:
        network = model_file.open_backbone(model, path, backbone, "cpu", "fp32")
        decoded = FeatureExtractor(network, cache).extract(unknown, encode=False)
        pairs = zip(decoded.records, decoded.digests, strict=True)
        by_digest |= {pixels.hex(): record.path for record, (_, pixels) in pairs}
    for index in indices:  # a copy that was also learned from another directory stays
        for digest in model.photos[index].digests:
            by_digest.pop(digest, None)

    original_directories = set()  # of `target`, if it or the model has moved
    for index, (photo, location) in enumerate(zip(model.photos, locations, strict=True)):
        if file := by_digest.get(photo.file_digest) or by_digest.get(photo.pixel_digest):
            indices.add(index)
            parts = file.relative_to(target).parts
            if parts and location.parts[-len(parts) :] == parts and not location.exists():
                original_directories.add(Path(*location.parts[: -len(parts)]))
    renamed = (directory for directory in original_directories if directory.name == target.name)
    return indices.union(*map(find_below, renamed))


def forget(
    model: str | Path,
    what: str | Path | Iterable[str | Path],
    backbone: str | None = None,
    cache: CacheLocation = None,
) -> int:
    """Remove classes, photos or directories, as if never learned. Returns the number of photos."""
    with lock_model(model) as path:
        state = model_file.load_model(path)
        counts = state.count_photos()
        photo_count = sum(counts.values())
        locations, store = [locate_photo(photo, path) for photo in state.photos], open_cache(cache)
        indices: set[int] = set()
        for item in [what] if isinstance(what, str | Path) else what:
            text = str(item).removeprefix(CLASS_PREFIX)
            if not text.strip():
                raise InputError("the name of what to forget is empty, so nothing changed")
            (name,) = class_names.resolve_names([text], {name: name for name in state.classes})
            if name in state.classes and isinstance(item, str):
                if text == item and os.path.lexists(item):
                    choices = f"{CLASS_PREFIX}{item} or {os.curdir}{os.sep}{item}"
                    raise InputError(f"is {item} the class or the path? Write {choices}")
                indices |= {i for i, photo in enumerate(state.photos) if photo.class_name == name}
                counts.pop(name, None)
            elif matches := find_photos(state, path, locations, str(item), backbone, store):
                if not all(state.photos[index].pixel_digest for index in matches):
                    fix = "learn all of its class's photos again, or forget the class"
                    raise InputError(f"{item} is known only by its class's statistics: {fix}")
                indices |= matches
            else:
                raise InputError(
                    f"{model} has no class or photo {item}, so nothing changed. "
                    f"Its classes are {format_names(state.classes)}"
                )
        state.keep_photos(index for index in range(len(state.photos)) if index not in indices)
        commit_model(state, counts, path)
    return photo_count - len(state.get_distinct_indices())
