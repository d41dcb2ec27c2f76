"""List the images in users' directories, and label them by their directory names."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from din_cocoa.inputs import class_names
from din_cocoa.inputs.records import Record
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
UNLABELLED_DIRECTORY = re.compile(  # as FiftyOne, Roboflow and Timelapse create beside the classes
    r"un(label+ed|sorted|classified|categori[sz]ed)|no label|deleted( ?(files|images))?"
)
IMAGE_EXTENSIONS = set(
    "jpg jpeg jpe jfif mpo png webp bmp tif tiff gif avif heic heif hif ppm pgm jp2".split()
)
UNSUPPORTED_EXTENSIONS = set(  # video, camera raw and other image formats
    """3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts tlv webm wmv 3fr arw cr2 cr3 crw dng erf
    gpr iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f exr jxl psd svg
    """.split()
)
Level = list[int | None]  # for each file, the depth of its directory at one level, from 0


def get_extension(path: Path) -> str:
    return path.suffix[1:].lower()


def walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Image and video files at any depth, sorted by name. Links are followed unless they loop."""
    if not os.access(directory, os.R_OK | os.X_OK):
        yield directory  # decoding it reports the cause, as for any unreadable image
        return
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
        logger.warning("skipped %s: the link points to a directory that contains it", directory)
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in SYSTEM_NAMES:
            continue
        path = directory / entry.name
        extension = get_extension(path)
        if entry.is_symlink() and not os.path.exists(path):
            logger.warning("skipped %s: the link is broken, or it loops", path)
        elif entry.is_dir():
            yield from walk_directory(path, (*ancestors, real_path))
        elif extension in IMAGE_EXTENSIONS or extension in UNSUPPORTED_EXTENSIONS:
            if entry.is_file():
                yield path
            else:  # reading a FIFO would block
                logger.warning("skipped %s: it is not a regular file", path)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """These files, and the images in these directories. Unsupported formats are counted."""
    files: list[Path] = []
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"no such file or directory: {path}")
        files += walk_directory(path) if path.is_dir() else [path]
    counts = Counter(map(get_extension, files))
    if unsupported := sorted(UNSUPPORTED_EXTENSIONS & counts.keys()):
        summary = ", ".join(f"{counts[extension]} {extension.upper()}" for extension in unsupported)
        logger.warning("skipped video, raw and other unsupported files: %s", summary)
    return [file for file in files if get_extension(file) not in UNSUPPORTED_EXTENSIONS]


def get_parent_names(file: Path, root: Path) -> tuple[str, ...]:
    """The names of the directories between `root` and `file`."""
    return file.parts[len(root.parts) : -1]


def find_labelled_images(root: Path) -> list[Path]:
    """The images under `root`, except those in directories such as `_unlabeled`."""
    files = find_images([root])
    paths = [get_parent_names(file, root) for file in files]
    excluded = {
        name
        for name in set().union(*paths)
        if UNLABELLED_DIRECTORY.fullmatch(class_names.normalize_name(name))
    }
    labelled = [file for file, path in zip(files, paths, strict=True) if excluded.isdisjoint(path)]
    if excluded:
        count = len(files) - len(labelled)
        logger.warning("skipped %d images in %s: not a class", count, ", ".join(sorted(excluded)))
    if not any(get_parent_names(file, root) for file in labelled):
        raise InputError(f"{root} has no images laid out as class/image or domain/class/image")
    return labelled


def locate_classes(
    root: Path, files: Sequence[Path], level: Level
) -> list[tuple[Path, tuple[str, ...], int]]:
    """The path, parent names and class depth of each file that has a directory at `level`."""
    located = []
    unlabelled = []
    for file, depth in zip(files, level, strict=True):
        parents = get_parent_names(file, root)
        if depth is None or depth >= len(parents):
            unlabelled.append(file)
        else:
            located.append((file, parents, depth))
    if unlabelled and located:
        message = "skipped %d images that are in no class directory, such as %s"
        logger.warning(message, len(unlabelled), unlabelled[0])
    return located


def assign_labels(names: Sequence[str], groups: Sequence[object]) -> tuple[list[str], list[int]]:
    """The classes, and each name's label. Spellings are matched across groups, such as domains."""
    spellings: dict[object, set[str]] = {}
    for name, group in zip(names, groups, strict=True):
        spellings.setdefault(group, set()).add(name)
    name_lists = [sorted(group_names) for group_names in spellings.values()]
    classes, label_lists = class_names.match_names(name_lists)
    class_names.check_class_count(len(classes))
    labels = {
        group: dict(zip(name_list, label_list, strict=True))
        for group, name_list, label_list in zip(spellings, name_lists, label_lists, strict=True)
    }
    return classes, [labels[group][name] for name, group in zip(names, groups, strict=True)]


def label_files(root: Path, files: Sequence[Path], level: Level) -> tuple[list[str], list[Record]]:
    """Class names and records. A record's domain is the path of its other directories."""
    located = locate_classes(root, files, level)
    classes, labels = assign_labels(
        [parents[depth] for _, parents, depth in located],
        [parents[:depth] for _, parents, depth in located],
    )
    return classes, [
        Record(file, label, "/".join(parents[:depth] + parents[depth + 1 :]))
        for (file, parents, depth), label in zip(located, labels, strict=True)
    ]
