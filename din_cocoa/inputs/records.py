"""The description of one image."""

from pathlib import Path
from typing import NamedTuple

Box = tuple[float, float, float, float]  # left, top, width and height, as fractions of the frame


class Record(NamedTuple):
    path: Path
    label: int = 0
    domain: str = ""
    severity: int = 0  # if 1 to 5, `domain` names a corruption to apply
    turns: int = 0  # rotation, in quarter turns
    whole: bool = True  # whether the networks see the whole frame, or its central square
    box: Box | None = None  # the region to crop first
    content_hash: int = 0  # if set, it replaces the file's name as the key for sampling
