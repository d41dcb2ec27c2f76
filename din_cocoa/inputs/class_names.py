"""Compare class names, and read lists of them as editors and spreadsheets save them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import ftfy

from din_cocoa import data
from din_cocoa.inputs import label_table
from din_cocoa.utils.errors import InputError

MAX_CLASSES = 20_000
SEPARATOR = re.compile(  # between words, unlike the signs of A- and -5
    r"_|(?<=[\w\u0300-\u036f.)])-+(?=\w)|(?<=[\s_])-+(?=[\s_])"
)
NAME_HEADING = re.compile(r"((common|english|class|species) ?)?names?|class(es)?|species|labels?")
OTHER_HEADING = re.compile(r"(\w+ )?(id|no\.?|number|index|code|count|notes?)|#|tax(on|a)|category")
TITLE = re.compile(r".*\b(list|survey|report|export(ed)?|(19|20)\d\d)\b.*|#\s.*|.*:")
NUMBER = re.compile(r"[\d.,%]*")
LIST_MARKER = re.compile(r"(?:(0|[1-9]\d*)[.:)]?|[-*\u2022])\s+(?=\S)")
Rows = list[list[str]]


def normalize_name(name: str) -> str:
    """Without case, typographic variants, or a choice of word separator."""
    plain = unicodedata.normalize("NFKD", ftfy.fixes.uncurl_quotes(name)).casefold()
    return " ".join(SEPARATOR.sub(" ", re.sub("[\u2010-\u2015\u2212]", "-", plain)).split())


def split_class_number(name: str) -> tuple[tuple[int, ...], str]:
    """The leading number of a name such as 001.Wren or 1.06-Paca, and the rest."""
    name = unicodedata.normalize("NFC", name).strip()
    end = match.end() if (match := data.CLASS_NUMBER.match(name)) else 0
    return tuple(map(int, re.findall(r"\d+", name[:end]))), name[end:]


def normalize_name_loosely(name: str) -> str:
    """Also without a leading number, accents or apostrophes."""
    return re.sub("(?<=[a-z])[\u0300-\u036f']+", "", normalize_name(split_class_number(name)[1]))


def find_ambiguous_keys(groups: Sequence[Sequence[str]]) -> set[str]:
    """The loose keys that have two spellings in one group, or two numbers in any groups."""
    numbered = {
        (normalize_name_loosely(name), number)
        for name in set().union(*groups)
        if (number := split_class_number(name)[0])
    }
    counters = [Counter(key for key, _ in numbered)]
    for group in groups:
        loose_keys = {normalize_name(name): normalize_name_loosely(name) for name in group}
        counters.append(Counter(loose_keys.values()))
    return {key for counter in counters for key, count in counter.items() if count > 1}


def match_names(groups: Sequence[Sequence[str]]) -> tuple[list[str], list[list[int]]]:
    """Merge lists of class names into one sorted list. Also returns each list's indices in it."""
    ambiguous = find_ambiguous_keys(groups)
    keys = {}
    names: dict[str, str] = {}
    for name in dict.fromkeys(name for group in groups for name in group):
        loose_key = normalize_name_loosely(name)
        keys[name] = normalize_name(name) if loose_key in ambiguous else loose_key
        names.setdefault(keys[name], unicodedata.normalize("NFC", name))
    indices = {key: index for index, key in enumerate(sorted(names))}
    return [names[key] for key in indices], [[indices[keys[n]] for n in group] for group in groups]


def resolve_names(names: Sequence[str], known: Mapping[str, str]) -> list[str]:
    """The class that each name refers to; `known` maps spellings to classes.

    An exact match wins, a loose one must be unique, and different numbers never match. A name
    without a match is a new class, which keeps its first spelling.
    """
    by_key = {normalize_name(spelling): name for spelling, name in known.items()}
    by_loose_key: dict[str, dict[str, str]] = {}
    for spelling, name in known.items():
        by_loose_key.setdefault(normalize_name_loosely(spelling), {})[spelling] = name
    ambiguous = find_ambiguous_keys([names])

    def resolve_name(name: str) -> str:
        key, loose_key = normalize_name(name), normalize_name_loosely(name)
        matches = by_loose_key.get(loose_key, {})
        numbers = {split_class_number(spelling)[0] for spelling in (name, *matches)} - {()}
        if len(set(matches.values())) == 1 and len(numbers) <= 1 and loose_key not in ambiguous:
            by_key.setdefault(key, next(iter(matches.values())))
        return known.get(name) or by_key.setdefault(key, unicodedata.normalize("NFC", name))

    return [resolve_name(name) for name in names]


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"{count} classes exceed the limit of {MAX_CLASSES}")


# Class lists


def count_known(cells: Sequence[str], known: set[str]) -> int:
    return sum(normalize_name_loosely(cell) in known for cell in cells if cell)


def drop_titles(rows: Rows, known: set[str]) -> tuple[list[str], Rows]:
    """The header, which may be empty, and the rows below it and below any titles."""

    def matches_pattern(cell: str, *patterns: re.Pattern) -> bool:
        is_match = any(pattern.fullmatch(normalize_name(cell)) for pattern in patterns)
        return is_match and not count_known([cell], known)

    for index, row in enumerate(rows[: label_table.HEADER_SEARCH_LINES]):
        if count_known(row, known):
            break
        heading_count = sum(matches_pattern(cell, NAME_HEADING, OTHER_HEADING) for cell in row)
        has_name_heading = any(matches_pattern(cell, NAME_HEADING) for cell in row)
        if heading_count >= 2 or (has_name_heading and index < len(rows) - 1):
            return row, rows[index + 1 :]
        if heading_count and index == 0 < len(rows) - 1:
            return row, rows[1:]
    is_title = [not any(row[1:]) and matches_pattern(row[0], TITLE) for row in rows]
    is_list_of_titles = 2 * sum(is_title) > len(rows)  # such as car models with their years
    return [], rows if is_list_of_titles else rows[is_title.index(False) :]


def select_name_column(header: list[str], rows: Rows, known: set[str]) -> list[str] | None:
    """The one column with the most known names, else a name heading, else any words."""
    width = max(map(len, [header, *rows]))
    padded = (row + [""] * (width - len(row)) for row in [header, *rows])
    headings, *body = padded
    columns = list(zip(*body, strict=True))
    for scores in (
        [count_known(column, known) for column in columns],
        [int(bool(NAME_HEADING.fullmatch(normalize_name(cell)))) for cell in headings],
        [int(not all(map(NUMBER.fullmatch, column))) for column in columns],
        [int(any(column)) for column in columns],
    ):
        if max(scores) and scores.count(max(scores)) == 1:
            return list(columns[scores.index(max(scores))])
    return None


def find_names(text: str, known: set[str], file: Path) -> list[str] | None:
    def split_rows(delimiter: str) -> Rows:
        return [cells for _, cells in label_table.parse_rows(text, delimiter, file)]

    def score_split(rows: Rows) -> tuple[int, int]:
        known_count = sum(count_known(row, known) for row in rows)
        return known_count, sum(len(row) > 1 for row in rows)

    lines = split_rows("\0")
    if count_known([line[0] for line in lines], known) == len(lines):
        return [line[0] for line in lines]
    delimiter = max("\t;|,", key=lambda delimiter: score_split(split_rows(delimiter)))
    header, rows = drop_titles(split_rows(delimiter), known)
    cells = [cell for row in rows for cell in row if cell]
    if not rows or not header and (len(rows) == 1 or count_known(cells, known) == len(cells)):
        return cells
    is_table = delimiter != "," or len(header) > 1 or len({len(row) for row in rows}) == 1
    column = select_name_column(header, rows, known) if is_table else None
    if column is None and delimiter == "," and not re.search(r",\S", text):  # as in "wolf, grey"
        return [line[0].rstrip(",") for line in drop_titles(lines, known)[1]]
    return column or select_name_column(header, rows, known)


def strip_list_markers(names: list[str], classes: Sequence[str]) -> list[str]:
    """Remove the bullets or indices of a list such as "0 camel", unless classes have them."""
    markers = [match for name in names if (match := LIST_MARKER.match(name))]
    stripped = [marker.string[marker.end() :] for marker in markers]
    known = set(map(normalize_name, classes))
    if len(set(stripped)) < len(set(names)) or known & set(map(normalize_name, names)):
        return names
    numbers = [int(marker[1]) for marker in markers if marker[1]]
    start = 0 if 0 in numbers else 1
    is_sequence = len(names) > 1 and sorted(numbers) == list(range(start, start + len(numbers)))
    return stripped if is_sequence or known & set(map(normalize_name, stripped)) else names


def read_class_list(file: Path, classes: Sequence[str]) -> list[str]:
    """The names in `file`. The model's `classes` help to find their column."""
    known = set(map(normalize_name_loosely, classes))
    names = find_names(label_table.read_text(file), known, file)
    if names is None:
        raise InputError(f"cannot tell which column of {file} has the classes: head it 'class'")
    if any("\n" in name for name in names):
        raise InputError(f"{file} has a name that spans lines: check its quotation marks")
    return strip_list_markers([name for name in names if name], classes)
