"""A user's own data set: a directory or a table of images with classes, domains and splits."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from din_cocoa.config import Run
from din_cocoa.inputs import directory_layout, image_directory, label_table
from din_cocoa.inputs.directory_layout import SPLIT_WORDS, Parents, get_split_kind
from din_cocoa.inputs.image_directory import Level
from din_cocoa.inputs.label_table import LabelRow
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
SINGLE_DOMAIN = "all"  # the domain of data that names none


def read_domains(root: Path) -> tuple[list[str], list[Record]]:
    """The class names and the images of a `domain/class/image` directory."""
    files = image_directory.find_labelled_images(root)
    classes, records = image_directory.label_files(root, files, [1] * len(files))
    records = [record._replace(domain=record.domain.split("/")[0]) for record in records]
    return classes, sorted(records, key=lambda record: (record.domain, record.label))


def find_class_levels(paths: Sequence[Parents], run: Run) -> list[Level]:
    """The levels that may hold the classes. Only one, where the names settle it."""
    if run.layout:
        return [[run.layout - 1] * len(paths)]
    known = re.findall(r"^\W*([\w.-]+)", run.class_names.text if run.class_names else "", re.M)
    wrapper_count = len(os.path.commonprefix(list(filter(None, paths))))  # they contain all images
    levels = directory_layout.find_candidate_levels(paths, known)
    levels = [lv for lv in levels if any((d or 0) >= wrapper_count for d in lv)] or levels[-1:]
    if len(levels) != 2:
        return levels

    # Classes recur across domains, and outnumber them.
    outer_names, inner_names = (directory_layout.get_level_names(lv, paths) for lv in levels)
    pairs = {pair for pair in zip(outer_names, inner_names, strict=True) if all(pair)}
    domain_counts = Counter(inner for _, inner in pairs)
    recurs = 2 * sum(count > 1 for count in domain_counts.values()) > len(domain_counts)
    outnumbers = len(domain_counts) >= len({outer for outer, _ in pairs})
    top_names = {path[wrapper_count] for path in paths if len(path) > wrapper_count}
    is_outermost = wrapper_count in levels[0] or directory_layout.are_split_names(top_names)
    return levels[1:] if recurs and outnumbers and is_outermost else levels


def read_directory_rows(root: Path, run: Run) -> list[LabelRow]:
    """A file's domain is its first directory that is not a class, a split or a wrapper."""
    files = image_directory.find_labelled_images(root)
    paths = [image_directory.get_parent_names(file, root) for file in files]
    levels = find_class_levels(paths, run)
    located = image_directory.locate_classes(root, files, levels[0]) if len(levels) == 1 else []
    if not located:
        raise directory_layout.create_layout_error(root, paths)

    subdirectories = directory_layout.group_subdirectories(parents for _, parents, _ in located)
    split_parents = {
        parent
        for parent, names in subdirectories.items()
        if directory_layout.are_split_names(names)
    }
    rows = []
    domain_paths = []
    for file, parents, class_depth in located:
        depths = [depth for depth in range(len(parents)) if depth != class_depth]
        splits = [parents[depth] for depth in depths if parents[:depth] in split_parents]
        above = [parents[d] for d in range(class_depth) if parents[:d] not in split_parents]
        domain_paths.append(tuple(above if above or splits else parents[class_depth + 1 :]))
        rows.append(LabelRow(file, parents[class_depth], split=splits[0] if splits else ""))
    wrapper_count = len(os.path.commonprefix(domain_paths))
    return [
        row._replace(domain=(path[wrapper_count:] or path or [""])[0])
        for row, path in zip(rows, domain_paths, strict=True)
    ]


def read_rows(run: Run) -> list[LabelRow]:
    """Every image of `run.data`. Each has a domain."""
    path = Path(run.data)
    rows = read_directory_rows(path, run) if path.is_dir() else label_table.read_label_table(path)
    without_domain = [row for row in rows if not row.domain]
    if 0 < len(without_domain) < len(rows):
        raise InputError(
            f"{len(without_domain)} of the {len(rows)} images in {path} have no domain, "
            f"such as {without_domain[0].path}"
        )
    has_splits = len({row.split for row in rows}) > 1
    return [
        row._replace(domain=row.domain or SINGLE_DOMAIN, split=row.split if has_splits else "")
        for row in rows
    ]


def select_split_rows(rows: Sequence[LabelRow], kind: str) -> list[LabelRow]:
    """The rows of one kind of split. An exact name, as `val`, excludes others, as `id_val`."""
    names = {name for name in {row.split for row in rows} if get_split_kind(name) == kind}
    exact_names = {name for name in names if re.fullmatch(SPLIT_WORDS[kind], name.casefold())}
    return [row for row in rows if row.split in (exact_names or names)]


def list_targets(rows: Sequence[LabelRow]) -> tuple[list[str], list[str]]:
    """The targets that `all` expands to, and every valid target: a domain or a held-out split."""
    domains = sorted({row.domain for row in rows})
    splits = sorted({row.split for row in rows} - {""})
    held_out = [name for name in splits if get_split_kind(name) != "train"]
    if len(domains) > 1 or not held_out:
        return domains, domains + held_out
    evaluation_rows = select_split_rows(rows, "test") or select_split_rows(rows, "val")
    defaults = sorted({row.split for row in evaluation_rows}) or held_out
    return defaults, held_out + [domain for domain in domains if domain != SINGLE_DOMAIN]


def partition_rows(rows: Sequence[LabelRow], run: Run) -> list[list[LabelRow]]:
    """The training, validation and test rows. A domain without splits is used whole."""
    rows_by_domain: dict[str, list[LabelRow]] = {}
    for row in rows:
        rows_by_domain.setdefault(row.domain, []).append(row)

    if (target_rows := rows_by_domain.get(run.target)) is None:  # the target names a split
        sources = list(rows_by_domain.values())
        test = [row for row in rows if row.split == run.target]
    else:
        others = [group for domain, group in rows_by_domain.items() if domain != run.target]
        sources = [target_rows] if run.setting == "zsl" else others
        test = select_split_rows(target_rows, "test") or select_split_rows(target_rows, "val")
        test = test or target_rows

    train = []
    for source in sources:
        train += select_split_rows(source, "train") if any(row.split for row in source) else source
    validation = select_split_rows([row for source in sources for row in source], "val")
    if not run.validate and not set(validation).isdisjoint(test):
        validation = []  # selecting an epoch on the test images would leak them
    if not train and any(row.split for row in rows) and sources:
        names = ", ".join(sorted({row.split for source in sources for row in source}))
        raise InputError(f"{run.data} has no split named train to train on; its splits: {names}")
    unknown_names = {name for name in {row.split for row in rows} if not get_split_kind(name)}
    used = {*train, *test}
    unused = (row for source in sources for row in source if row not in used)
    if unknown := [row for row in unused if row.split in unknown_names]:
        message = "skipped %d images whose split is not train, val or test, such as %s"
        logger.warning(message, len(unknown), unknown[0].path)
    return [train, validation, test]


def create_split(rows: list[LabelRow], run: Run) -> Split:
    parts = partition_rows(rows, run)
    used_rows = [row for part in parts for row in part]
    classes, labels = image_directory.assign_labels(
        [row.class_name for row in used_rows], [(row.domain, row.split) for row in used_rows]
    )
    label_by_row = dict(zip(used_rows, labels, strict=True))

    def create_record(row: LabelRow) -> Record:
        domain = row.split if row.domain == SINGLE_DOMAIN and row.split else row.domain
        return Record(row.path, label_by_row[row], domain)

    train, validation, test = (list(map(create_record, part)) for part in parts)
    return Split(classes, train, test, validation=validation, source_rows=rows)
