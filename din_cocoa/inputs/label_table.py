"""Read a CSV table of image paths and classes, as programs and spreadsheets write it."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ftfy

from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
DELIMITERS = ",;\t|"
COLUMN_HEADINGS = {  # in order of preference, without case or separators
    "path": "path filepath imagepath relativepath file filename image".split(),
    "class": "class classname label category species".split(),
    "domain": ["domain"],
    "split": ["split"],
}
HEADER_SEARCH_LINES = 50
PATH_SAMPLE_SIZE = 200


class LabelRow(NamedTuple):
    path: Path
    class_name: str
    domain: str = ""
    split: str = ""


def read_text(path: Path) -> str:
    """Decode a user's text file, without its byte order mark or Excel's `sep=` line."""
    text, _ = ftfy.guess_bytes(path.read_bytes())
    if "\0" in text or text.startswith("{\\rtf"):
        raise InputError(f"{path} is not plain text: save it as CSV or text, in UTF-8")
    return re.sub(r"^\ufeff?(\"?sep=.\"?)?", "", re.sub(r"\r\n?", "\n", text))


def parse_rows(text: str, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    """The line number and the stripped cells of each non-empty row."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [unescape_cell(cell) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    return [(line_number, cells) for line_number, cells in rows if any(cells)]


def unescape_cell(cell: str) -> str:
    """Remove padding, and the apostrophe that stops a spreadsheet evaluating a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", cell.strip())


def normalize_spelling(value: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")


def find_columns(header: Sequence[str], path: Path) -> dict[str, int]:
    """The index of each column of COLUMN_HEADINGS that `header` has."""
    headings = [re.sub(r"[\W_]", "", cell).casefold() for cell in header]
    columns = {}
    for column, synonyms in COLUMN_HEADINGS.items():
        if heading := next((name for name in synonyms if name in headings), None):
            if headings.count(heading) > 1:
                raise InputError(f"{path} has more than one column named {heading!r}")
            columns[column] = headings.index(heading)
    return columns


def find_header(text: str, path: Path) -> tuple[int, str, list[str]]:
    """The line number, delimiter and cells of the first row with a path and a class heading."""
    for line_number, line in enumerate(text.split("\n")[:HEADER_SEARCH_LINES], 1):
        for delimiter in DELIMITERS:
            for _, cells in parse_rows(line, delimiter, path):
                if {"path", "class"} <= find_columns(cells, path).keys():
                    return line_number, delimiter, cells
    raise InputError(f"{path} needs a header row with the columns path and class")


def find_base_directory(table: Path, image_paths: Sequence[str], is_prediction: bool) -> Path:
    """The directory that relative paths start from: the table's, if the images are there.

    `predict` writes paths relative to its working directory, so that and the table's ancestors
    are tried too.
    """
    table_directory = Path(os.path.abspath(table)).parent
    sample = [name for name in image_paths if not os.path.isabs(name)]
    sample = sample[:: 1 + len(sample) // PATH_SAMPLE_SIZE]
    matches = {
        directory: [
            os.path.realpath(directory / n) for n in sample if os.path.isfile(directory / n)
        ]
        for directory in (table_directory, Path.cwd(), *table_directory.parents)
    }
    best = max(matches, key=lambda directory: len(matches[directory]))
    in_working_directory = matches[Path.cwd()]
    is_tie = len(in_working_directory) == len(matches[best])
    if is_prediction and is_tie and in_working_directory != matches[best]:
        raise InputError(
            f"the paths in {table} match different files under {best} and {Path.cwd()}: "
            "move the table to the directory where predict ran, and run this command there"
        )
    return best


def read_label_table(path: Path) -> list[LabelRow]:
    """The distinct rows that have a class. Other columns are ignored; files may be absent."""
    text = read_text(path)
    header_line, delimiter, header = find_header(text, path)
    columns = find_columns(header, path)
    body = "\n" * header_line + "".join(text.split("\n", header_line)[header_line:])

    entries: list[tuple[int, str, list[str]]] = []
    unlabelled_lines = []
    for line_number, cells in parse_rows(body, delimiter, path):
        values = [dict(enumerate(cells)).get(columns.get(name, -1), "") for name in COLUMN_HEADINGS]
        if any(cells[len(header) :]) or any("\n" in value for value in values):
            raise InputError(
                f"{path}, line {line_number}: the cells do not match the {len(header)} headings; "
                f"check the quotation marks, and quote any cell that contains {delimiter!r}"
            )
        if not values[0] or not values[1]:
            unlabelled_lines.append(line_number)
        elif cells != header:  # concatenated tables repeat it
            entries.append((line_number, values[0].replace("\\", "/"), values[1:]))
    if not entries:
        raise InputError(f"{path} has no row with both a path and a class")
    if unlabelled_lines:
        message = "%s: skipped %d rows without a path or a class, such as line %d"
        logger.warning(message, path, len(unlabelled_lines), unlabelled_lines[0])

    is_prediction = "confidence" in header
    base_directory = find_base_directory(path, [entry[1] for entry in entries], is_prediction)
    rows = []
    spellings: dict[tuple[int, str], str] = {}  # the first one of each value, in each column
    class_by_path: dict[Path, str] = {}
    for line_number, image_path, values in entries:
        class_name, domain, split = (
            spellings.setdefault((column, normalize_spelling(value)), value)
            for column, value in enumerate(values)
        )
        row = LabelRow(base_directory / image_path, class_name, domain, split)
        if class_by_path.setdefault(row.path, class_name) != class_name:
            raise InputError(
                f"{path}, line {line_number}: {image_path} has class {class_name!r} here "
                f"and {class_by_path[row.path]!r} in an earlier row"
            )
        rows.append(row)
    return list(dict.fromkeys(rows))
