"""Parse the files of --class-names, --templates and --task-classes."""

import logging
import re
import unicodedata
from collections.abc import Sequence

from din_cocoa.config import TextFile
from din_cocoa.inputs.class_names import normalize_name, normalize_name_loosely
from din_cocoa.inputs.label_table import DELIMITERS, parse_rows
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
CLASS_ID = re.compile(r"([a-z]{0,2}|class|cls|label|category) ?[\d. ]+")  # as n01440764 or 07
NAME_HEADING = re.compile(r"((class|common|english) ?)?name")


def is_class_id(name: str) -> bool:
    return bool(CLASS_ID.fullmatch(normalize_name(name)))


def get_match_key(name: str) -> str:
    """Spreadsheets drop the leading zeros of numbers."""
    return re.sub(r"^0+(?=\d+$)", "", normalize_name(name))


def parse_class_names(file: TextFile, classes: Sequence[str]) -> dict[str, str]:
    """The new name of each class that has a row. The key column is the one that names most."""
    class_by_key = {get_match_key(name): name for name in classes}
    tables = [[row for _, row in parse_rows(file.text, mark, file.path)] for mark in DELIMITERS]
    tables.append([line.strip().split(None, 1) for line in file.text.split("\n") if line.strip()])

    def select_rows(table: list[list[str]], column: int) -> list[list[str]]:
        rows = (row for row in table if column < len(row) and sum(map(bool, row)) > 1)
        return [row for row in rows if get_match_key(row[column]) in class_by_key]

    table, key_column = max(
        ((table, column) for table in tables for column in range(3)),
        key=lambda candidate: len(select_rows(*candidate)),
    )
    if not (rows := select_rows(table, key_column)):
        raise InputError(
            f"--class-names {file.path} has no row for any class: "
            f"write rows such as '{classes[0]},its name'"
        )

    cells = [(column, cell) for row in rows for column, cell in enumerate(row) if cell]
    columns = {column for column, _ in cells} - {key_column}
    columns = columns & {column for column, cell in cells if not is_class_id(cell)} or columns
    headed_columns = {
        column
        for row in table[:5]
        for column, cell in enumerate(row)
        if NAME_HEADING.fullmatch(normalize_name(cell))
    }
    if len(columns) > 1 and len(columns := columns & headed_columns) != 1:
        raise InputError(
            f"--class-names {file.path} has several columns of names, as in {max(rows, key=len)}: "
            "head one of them 'name', and quote any name that contains the delimiter"
        )

    name_column = columns.pop()
    new_names: dict[str, str] = {}
    for row in (row for row in rows if any(row[name_column : name_column + 1])):
        old_name = class_by_key[get_match_key(row[key_column])]
        if "\n" in row[name_column]:
            raise InputError(
                f"--class-names {file.path} has an open quotation mark at {old_name!r}"
            )
        if new_names.setdefault(old_name, row[name_column]) != row[name_column]:
            raise InputError(f"--class-names {file.path} gives {old_name!r} two different names")
    if unnamed := [name for name in classes if name not in new_names]:
        message = f"--class-names {file.path} has no name for {len(unnamed)} of the classes"
        if ids := list(filter(is_class_id, unnamed)):
            raise InputError(f"{message}, such as {ids[0]!r}")
        logger.warning("%s, such as %r, which keep their own", message, unnamed[0])

    class_by_new_name: dict[str, str] = {}
    for name in classes:
        other = class_by_new_name.setdefault(normalize_name(new_names.get(name, name)), name)
        if other != name:
            raise InputError(f"--class-names {file.path} gives {other!r} and {name!r} one name")
    return {name: unicodedata.normalize("NFC", new_names[name]) for name in sorted(new_names)}


def parse_templates(file: TextFile) -> tuple[str, ...]:
    """One on each line, which may be quoted as in a spreadsheet or a Python list."""
    templates = []
    for line_number, line in enumerate(file.text.split("\n"), 1):
        template = re.sub(r"""^(["'])(.*)\1$""", r"\2", line.strip(" \t\xa0,;")).strip()
        if not template:
            continue
        if template.count("{}") != 1 or re.search("[{}]", template.replace("{}", "")):
            raise InputError(
                f"--templates {file.path}, line {line_number}: {template!r} needs one {{}} "
                "for the class name, and no other braces"
            )
        templates.append(" ".join(template.replace('""', '"').split()))
    if not templates:
        raise InputError(f"--templates {file.path} is empty")
    return tuple(templates)


def parse_task_classes(file: TextFile, *spellings: Sequence[str]) -> list[list[int]]:
    """The labels on each line. Each list of `spellings` names the classes in label order."""
    pairs = [(label, name) for names in spellings for label, name in enumerate(names)]
    exact_labels = {get_match_key(name): label for label, name in pairs}
    loose_labels: dict[str, set[int]] = {}
    for index, name in pairs:
        loose_labels.setdefault(normalize_name_loosely(name), set()).add(index)

    def find_label(name: str) -> int | None:
        labels = loose_labels.get(normalize_name_loosely(name), set())
        return exact_labels.get(get_match_key(name), min(labels) if len(labels) == 1 else None)

    def score_rows(rows: list[tuple[int, list[str]]]) -> tuple[int, int]:
        matches = [find_label(name) is not None for _, row in rows for name in row if name]
        return all(matches), sum(matches)

    rows = max(
        (parse_rows(file.text, mark, file.path) for mark in DELIMITERS + " "), key=score_rows
    )
    line_by_label: dict[int, int] = {}
    tasks: dict[int, list[int]] = {}
    for line_number, row in rows:
        for name in filter(None, row):
            location = f"--task-classes {file.path}, line {line_number}"
            if (label := find_label(name)) is None:
                examples = ", ".join(spellings[0][:3])
                raise InputError(f"{location}: {name!r} is not a class, as {examples} are")
            if label in line_by_label:
                raise InputError(f"{location}: {name!r} is also on line {line_by_label[label]}")
            line_by_label[label] = line_number
            tasks.setdefault(line_number, []).append(label)
    if not tasks:
        raise InputError(f"--task-classes {file.path} is empty")
    return list(tasks.values())
