"""Find the level of a user's directory that holds the classes, with CLIP if it is ambiguous."""

from collections.abc import Sequence
from pathlib import Path

import torch

from din_cocoa.background_classes import BACKGROUND_CLASSES, score_against_background
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.inputs import directory_layout, image_directory
from din_cocoa.inputs.image_directory import Level
from din_cocoa.inputs.records import Record

SAMPLE_SIZE = 64  # images encoded for each level
MIN_MATCH_SCORE = 0.5  # of the chosen level
MAX_RUNNER_UP_RATIO = 0.5


def score_name_match(
    files: Sequence[Path], names: Sequence[str | None], extractor: FeatureExtractor
) -> float:
    """From 0 to 1: how well each name describes its own file."""
    name_by_file = {file: name for file, name in zip(files, names, strict=True) if name}
    sample = list(name_by_file)[:: 1 + len(name_by_file) // SAMPLE_SIZE]
    encoded = extractor.extract([Record(file) for file in sample])
    if not encoded.records:
        return 0
    text = extractor.encode_classes([name_by_file[record.path] for record in encoded.records])
    features = extractor.backbone.split_views(encoded.rows)[0]
    background = extractor.encode_classes(BACKGROUND_CLASSES)
    return float(score_against_background(features, text, background).diagonal().mean())


def select_level(
    root: Path, files: Sequence[Path], levels: Sequence[Level], extractor: FeatureExtractor
) -> Level | None:
    """The level whose names clearly describe the images best, if there is one."""
    if len(levels) < 2:
        return levels[0] if levels else None
    paths = [image_directory.get_parent_names(file, root) for file in files]
    name_lists = [directory_layout.get_level_names(level, paths) for level in levels]
    scores = torch.tensor([score_name_match(files, names, extractor) for names in name_lists])
    best, runner_up = scores.topk(2).values
    is_clear = best >= MIN_MATCH_SCORE and runner_up <= MAX_RUNNER_UP_RATIO * best
    return levels[int(scores.argmax())] if is_clear else None


def read_labelled_directory(
    root: Path, layout: str | int | None, classes: Sequence[str], extractor: FeatureExtractor
) -> tuple[list[str], list[Record]]:
    """The class names and images of a directory. `classes` are those that are already known."""
    level_number = directory_layout.parse_layout(layout)
    files = image_directory.find_labelled_images(root)
    paths = [image_directory.get_parent_names(file, root) for file in files]
    level: Level | None
    if level_number:
        level = [level_number - 1] * len(files)
    else:
        candidates = directory_layout.find_candidate_levels(paths, classes)
        level = select_level(root, files, candidates, extractor)
    names, records = image_directory.label_files(root, files, level or [None] * len(files))
    if not records:
        raise directory_layout.create_layout_error(root, paths)
    return names, records
