"""Infer from directory names alone which levels may be classes, and which are splits."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from din_cocoa.inputs.class_names import normalize_name, normalize_name_loosely
from din_cocoa.inputs.image_directory import Level
from din_cocoa.utils.errors import InputError

SITE_WORDS = (
    "station|site|stn|st|cam|camera|ct|trap|loc|location|plot|transect|deployment|domain|card"
)
GROUP_WORDS = (
    "seq|sequence|burst|event|session|visit|day|night|week|month|year|batch|run|fold|split|part"
)
GENERIC_WORDS = """
dcim images? imgs? photos? pictures? pics frames? crops? files data(sets?)? raw jpe?g png originals?
train(ing)? test(ing)? val(id(ation)?)? (un)?(label+ed|sorted) day night
"""
CONTAINER_NAME = re.compile(  # matches normalized names
    rf"({SITE_WORDS}|{GROUP_WORDS})( ?[a-z]?\d+[a-z]?| [a-z]| ?\d[\d .]*)"
    r"|(station|site|camera)[a-z]|\d{3}[a-z0-9 ]{2,5}|(19|20)\d\d([ .]?\d\d){0,2}|"
    + "|".join(GENERIC_WORDS.split())
)
DCF_DIRECTORY = re.compile(r"\d{3}[A-Z0-9_]{5}")  # as 100CANON, but not 001.Wren
SHORT_CODE = re.compile(r"[a-z]|[a-z]?\d+")
SPLIT_WORDS = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|crossval|dev",
    "test": "test|testing|eval|evaluation",
}
Parents = tuple[str, ...]  # the directory names between the root and a file


def get_split_kind(name: str) -> str | None:
    """One of SPLIT_WORDS for names such as Training, id_val or test2017."""
    for kind, words in SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({words})(set|data)?(?![a-z])", name.casefold()):
            return kind
    return None


def are_split_names(siblings: Collection[str]) -> bool:
    """`train` is a split beside `test`, and a class beside `bus` and `car`."""
    kinds = [get_split_kind(name) for name in siblings]
    has_pair = "train" in kinds and ("val" in kinds or "test" in kinds)
    is_uniform = len(kinds) > 1 and len(set(kinds)) == 1  # as freight_train and toy_train
    return (all(kinds) and not is_uniform) or (has_pair and 2 * kinds.count(None) <= len(kinds))


def is_container_name(name: str) -> bool:
    key = normalize_name(name)
    if key[:3].isdigit() and not re.fullmatch(r"(19|20)[\d .]+", key):
        return bool(DCF_DIRECTORY.fullmatch(name))
    return bool(CONTAINER_NAME.fullmatch(key))


def group_subdirectories(paths: Iterable[Parents]) -> dict[Parents, set[str]]:
    subdirectories: dict[Parents, set[str]] = {}
    for path in set(paths):
        for depth, name in enumerate(path):
            subdirectories.setdefault(path[:depth], set()).add(name)
    return subdirectories


def get_level_names(level: Level, paths: Sequence[Parents]) -> list[str | None]:
    pairs = zip(paths, level, strict=True)
    return [None if depth is None else path[depth] for path, depth in pairs]


def find_candidate_levels(paths: Sequence[Parents], known_classes: Iterable[str]) -> list[Level]:
    """The levels that are not containers; only those with a known class, if there are any."""
    known = set(map(normalize_name_loosely, known_classes))
    subdirectories = group_subdirectories(paths)
    grandparents = {parent[:-1] for parent in subdirectories if parent}

    def has_only_containers(parent: Parents) -> bool:
        """A name is classified together with its siblings."""
        siblings = subdirectories[parent]
        names = [name for name in siblings if normalize_name_loosely(name) not in known]
        allows_codes = parent in grandparents  # as for the domains a, b and c
        container_count = sum(
            is_container_name(name) or (allows_codes and bool(SHORT_CODE.fullmatch(name.lower())))
            for name in names
        )
        is_split_level = len(names) == len(siblings) > 1 and are_split_names(names)
        return is_split_level or 2 * container_count > len(siblings)

    def has_known_class(level: Level) -> bool:
        names = set(filter(None, get_level_names(level, paths)))
        return not known.isdisjoint(map(normalize_name_loosely, names))

    skipped = set(filter(has_only_containers, subdirectories))
    depths = {path: [d for d in range(len(path)) if path[:d] not in skipped] for path in set(paths)}
    named_count = sum(1 for path in paths if depths[path])
    levels: list[Level] = [
        [depths[path][rank] if rank < len(depths[path]) else None for path in paths]
        for rank in range(max(map(len, depths.values())))
    ]
    levels = [level for level in levels if 2 * (len(level) - level.count(None)) > named_count]
    return list(filter(has_known_class, levels)) or levels


def parse_layout(layout: str | int | None) -> int | None:
    """The value of --layout as a level, counted from 1."""
    text = {"class": "1", "domain": "2"}.get(str(layout), str(layout))
    if layout is not None and not (text.isdecimal() and int(text) > 0):
        raise InputError(
            f"invalid --layout {layout!r}: choose from class, domain, or a level from 1"
        )
    return None if layout is None else int(text)


def create_layout_error(root: Path, paths: Sequence[Parents]) -> InputError:
    choices = []
    for depth in range(max(map(len, paths))):
        names = sorted({path[depth] for path in paths if depth < len(path)})
        examples = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
        choices.append(f"--layout {depth + 1} for {examples}")
    return InputError(f"which directories of {root} are the classes? Add {'; or '.join(choices)}")
