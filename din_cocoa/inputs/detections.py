"""Read MegaDetector's or SpeciesNet's JSON, and match its entries to image files."""

import filecmp
import json
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from din_cocoa.inputs import class_names
from din_cocoa.inputs.records import Box
from din_cocoa.utils.errors import InputError

THRESHOLD = 0.2  # typical of MegaDetector 5 and later
LEGACY_THRESHOLD = 0.8  # typical of MegaDetector 2 to 4
ANIMAL, EMPTY = "animal", "empty"
CATEGORY_KINDS = {  # any other category, such as a species, is an animal
    **dict.fromkeys(["person", "people", "human"], "person"),
    **dict.fromkeys(["vehicle", "car"], "vehicle"),
    **dict.fromkeys(["empty", "blank", "background", "nothing", "none"], EMPTY),
    **dict.fromkeys(["false detection", "false positive", "whole image classification"], EMPTY),
}
CAMERA_DIRECTORY = re.compile(r"DCIM|\d{3}[A-Z0-9_]{5}")  # the same on every card
Parts = tuple[str, ...]


class Detection(NamedTuple):
    kind: str  # animal, person, vehicle or empty
    confidence: float
    box: Box | None = None  # of an animal


def get_category_kind(name: str) -> str:
    return CATEGORY_KINDS.get(class_names.normalize_name(name), ANIMAL)


def split_path(path: str | Path) -> Parts:
    parts = PureWindowsPath(unicodedata.normalize("NFC", str(path))).parts  # either kind of slash
    return tuple(part.replace("\\", "/") for part in parts)


def get_threshold(info: dict[str, Any]) -> float:
    metadata = info.get("detector_metadata") or {}
    if metadata.get("typical_detection_threshold") is not None:
        return float(metadata["typical_detection_threshold"])
    if detector := metadata.get("megadetector_version") or info.get("detector"):
        is_legacy = bool(re.search(r"(^|md|megadetector)[_ -]?v?[234](?!\d)", detector.casefold()))
    else:  # by the format's specification, early files that name no detector are version 4's
        is_legacy = bool(info) and str(info.get("format_version", "1.0")) in ("1.0", "1.1")
    return LEGACY_THRESHOLD if is_legacy else THRESHOLD


def select_detection(entries: list[dict], kinds: dict[str, str], threshold: float) -> Detection:
    """The best animal at the threshold, else the best person or vehicle, else `empty`."""
    detections = []
    for entry in entries:
        category, confidence = str(entry["category"]), float(entry["conf"])
        kind = kinds.get(category, EMPTY)  # an unlisted category is no detection
        if "label" in entry or not category.isdecimal():
            kind = get_category_kind(entry.get("label", category))
        if kind != EMPTY and not confidence < 0:  # a negative one marks a repeat detection
            left, top, width, height = box = tuple(map(float, entry["bbox"]))
            if not confidence <= 1 or not all(-1 <= value <= 2 for value in box):
                raise ValueError(f"conf {confidence} and bbox {box} must be fractions of 1")
            detections.append(Detection(kind, confidence, (left, top, width, height)))
    if accepted := [detection for detection in detections if detection.confidence >= threshold]:
        best = max(accepted, key=lambda detection: (detection.kind == ANIMAL, detection.confidence))
        return best if best.kind == ANIMAL else best._replace(box=None)
    return Detection(EMPTY, 1 - max((detection.confidence for detection in detections), default=0))


def read_detections(file: Path) -> dict[Parts, Detection | None]:
    """Each frame's detection by its path, or None where the detector failed."""
    try:
        content = json.loads(file.read_bytes())
        is_speciesnet = "predictions" in content
        frames = content["predictions" if is_speciesnet else "images"]
        categories = content.get("detection_categories", {1: ANIMAL, 2: "person", 3: "vehicle"})
        categories = categories or {0: ANIMAL, 1: "person", 2: "vehicle"}  # PyTorch-Wildlife's
        kinds = {str(key): get_category_kind(name) for key, name in categories.items()}
        kinds.setdefault("0", EMPTY if content.get("detection_categories") else ANIMAL)
        threshold = get_threshold(content.get("info") or {})
        return {
            split_path(frame["filepath" if is_speciesnet else "file"]): None
            if frame.get("detections") is None or frame.get("failure")
            else select_detection(frame["detections"], kinds, threshold)
            for frame in frames
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is not MegaDetector's or SpeciesNet's JSON ({error!r})"
        ) from error


class EntryIndex:
    """Finds an image's entry, even if the image was moved after detection."""

    def __init__(self, entries: Collection[Parts], directory: Path, classes: Sequence[str]) -> None:
        self.directory = directory  # of the detector's file
        class_keys = set(map(class_names.normalize_name_loosely, classes))
        self.is_class = cache(lambda name: class_names.normalize_name_loosely(name) in class_keys)
        self.list_directories = cache(self.find_directories)
        self.by_path = {split_path(os.path.abspath(directory.joinpath(*e))): e for e in entries}
        self.by_suffix: dict[Parts, list[Parts]] = {}
        for entry in entries:
            for suffix in set().union(*self.list_suffixes(entry)):
                self.by_suffix.setdefault(suffix, []).append(entry)

    def list_suffixes(self, parts: Parts) -> list[list[Parts]]:
        """Longest first: of the path, and of it without class directories, which may change."""
        without_classes = (*(name for name in parts[:-1] if not self.is_class(name)), *parts[-1:])
        variants = dict.fromkeys([parts, without_classes])
        return [[variant[start:] for start in range(len(variant))] for variant in variants]

    def find_directories(self, entry_parent: Parts, parent: Path, matched_count: int) -> list[Path]:
        """Local directories that match `entry_parent` in more than `matched_count` components."""
        suffixes = [entry_parent[start:] for start in range(len(entry_parent) - matched_count)]
        directories = [base.joinpath(*suffix) for base in parent.parents for suffix in suffixes]
        if suffixes or not entry_parent:
            directories.append(self.directory.joinpath(*entry_parent))
        return [directory for directory in set(directories) if os.path.isdir(directory)]

    def describes_file(self, entry: Parts, path: Path, suffix: Parts) -> bool:
        directories = self.list_directories(entry[:-1], path.parent, len(suffix) - 1)
        if originals := [d / entry[-1] for d in directories if os.path.isfile(d / entry[-1])]:
            return any(filecmp.cmp(original, path, shallow=False) for original in originals)
        # Every camera writes the same file names, so a name alone is not enough.
        has_named_directory = not all(map(CAMERA_DIRECTORY.fullmatch, suffix[:-1]))
        return entry == suffix or has_named_directory or self.is_class(path.parent.name)

    def find_entry(self, path: Path) -> Parts | None:
        parts = split_path(path)
        if entry := self.by_path.get(parts) or self.by_path.get(split_path(os.path.realpath(path))):
            return entry
        for suffixes in self.list_suffixes(parts):
            suffix = next((suffix for suffix in suffixes if suffix in self.by_suffix), ())
            entries = self.by_suffix.get(suffix, [])
            entries = [suffix] if len(entries) > 1 and suffix in entries else entries
            if len(entries) == 1 and self.describes_file(entries[0], path, suffix):
                return entries[0]
        return None


def match_detections(
    file: Path, paths: Sequence[Path], classes: Sequence[str] = ()
) -> dict[Path, Detection]:
    """The detections of those `paths` that have a result in `file`."""
    detections = read_detections(file)
    index = EntryIndex(detections, Path(os.path.abspath(file)).parent, classes)
    owners: dict[Parts, Path] = {}
    matched = {}
    for path in filter(os.path.isfile, paths):
        if entry := index.find_entry(Path(os.path.abspath(path))):
            owner = owners.setdefault(entry, path)
            if owner != path and not filecmp.cmp(owner, path, shallow=False):
                raise InputError(f"{Path(*entry)} in {file} could be {owner} or {path}")
            if detection := detections[entry]:
                matched[path] = detection
    return matched
