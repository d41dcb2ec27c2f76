"""Write predictions and events to the terminal and to CSV files."""

import csv
import filecmp
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from din_cocoa.classifier.events import Event
from din_cocoa.classifier.inference import FrameResult
from din_cocoa.reporting import tables
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

EVENT_COLUMNS = ["site", "start", "end", "image_count", "class", "confidence"]
OWN_HEADER = re.compile(
    rb"(\xef\xbb\xbf)?(path|site,start,end,image_count),class,confidence(,\w+_\d+)*\r?\n"
)


def check_destination(file: Path) -> None:
    """Only a table that `predict` wrote may be replaced."""
    if file.is_file():
        with file.open("rb") as content:
            first_line = content.readline(1 << 20)
        if not first_line or OWN_HEADER.fullmatch(first_line):
            return
    if file.exists():
        raise InputError(f"{file} exists, and predict did not write it: name another file")


def check_destinations(*files: Path | None) -> None:
    paths = [file.resolve() for file in files if file]
    if len(set(paths)) < len(paths):
        raise InputError(f"--csv and --events both name {paths[0]}")
    for path in paths:
        check_destination(path)


def back_up_table(file: Path, replacement: Path) -> None:
    """Keep an earlier table, whose labels may have been corrected."""
    if file.exists() and file.stat().st_size and not filecmp.cmp(file, replacement, shallow=False):
        names = (file.with_name(f"{file.stem}.earlier{n}{file.suffix}") for n in count(1))
        backup = next(name for name in names if not name.exists())
        with serialization.write_atomically(backup, file) as temporary:
            shutil.copyfile(file, temporary)
        print(f"the earlier {file.name} is kept as {backup}")


def write_csv(file: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    """`header` is cut to the longest row. Only non-ASCII text gets Excel's byte order mark."""
    row_count, width, is_ascii = 0, 0, True
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="") as body:
        writer = csv.writer(body)
        for row in rows:
            cells = [tables.escape_csv_formula(str(cell)) for cell in row]
            writer.writerow(cells)
            row_count, width = row_count + 1, max(width, len(cells))
            is_ascii = is_ascii and all(map(str.isascii, cells))
        body.seek(0)
        padded = (row + [""] * (width - len(row)) for row in csv.reader(body))
        path = file.resolve()
        with serialization.lock_for_update(path), serialization.write_atomically(path) as temporary:
            check_destination(path)
            encoding = "ascii" if is_ascii else "utf-8-sig"
            with temporary.open("w", encoding=encoding, newline="") as output:
                csv.writer(output).writerows(chain([header[:width]], padded))
            back_up_table(path, temporary)
    print(f"wrote {row_count} rows to {file}")


def write_frames(frames: Iterator[FrameResult], file: Path | None, top: int) -> None:
    if (first := next(frames, None)) is None:
        raise InputError("found no image that can be read")
    rows = ((x.path, zip(x.classes, x.confidences, strict=True)) for x in chain([first], frames))
    if file:
        suffixes = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        header = ["path", *(name + end for end in suffixes for name in ("class", "confidence"))]
        cells = ([path, *chain(*((n, f"{c:.4f}") for n, c in pairs))] for path, pairs in rows)
        write_csv(file, header, cells)
        return
    for path, pairs in rows:
        line = f"{path}  {', '.join(f'{name} {confidence:.0%}' for name, confidence in pairs)}"
        print("".join(letter if letter.isprintable() else "?" for letter in line), flush=True)


def write_events(events: Iterable[Event], file: Path) -> None:
    rows = (
        [site, start or "", end or "", len(paths), name, f"{confidence:.4f}"]
        for site, start, end, paths, name, confidence in events
    )
    write_csv(file, EVENT_COLUMNS, rows)
