"""The description of a data set, and what the readers of its list files share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split, select_classes
from din_cocoa.utils import downloads
from din_cocoa.utils.downloads import Download
from din_cocoa.utils.errors import InputError

GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Home:
    """The location of a data set's files. `folder` may be the user's read-only copy."""

    folder: Path
    cache: Path
    mirror: str | None

    def fetch_file(self, download: Download) -> Path:
        """The path of a small file, which is downloaded into `cache` if `folder` lacks it."""
        if (self.folder / download.name).exists():
            return self.folder / download.name
        downloads.fetch_missing([download], self.cache, self.mirror)
        return self.cache / download.name


@dataclass(frozen=True)
class Dataset:
    read: Callable[[Run, Home], Split]
    targets: tuple[str, ...]  # what `all` expands to
    other_targets: tuple[str, ...] = ()
    continual_targets: tuple[str, ...] = ()  # what `all` expands to in that setting, if fewer
    folder: str = ""  # in the cache; data sets with the same images share one
    archives: Callable[[Run], list[Download]] = lambda run: []
    images: int = 0  # approximate count in a run, for the disk estimate
    tasks: int = 5
    setting: str = "zsldg"  # for methods that are not continual
    prefers_setting: bool = False  # also for methods that support both
    is_published: bool = True  # selects the paper recipe on a GPU
    has_images: bool = True
    is_skewed: bool = False  # tables add per-class accuracy and macro-F1
    vectors: str = "clip"  # this and the next two apply outside the continual setting
    paper_vectors: str | None = None
    paper_backbone: str = "resnet50"
    changes: Callable[[Run], dict[str, Any]] = field(default=lambda run: {})  # to methods' settings
    hint: str = ""  # appended to the message about absent files

    def get_home(self, runtime_config: RuntimeConfig) -> Home:
        cache = runtime_config.cache / "data" / self.folder
        return Home(runtime_config.data or cache, cache, runtime_config.mirror)


def read_image_list(
    download: Download, domain: str, home: Home, first_label: int = 0, whole: bool = False
) -> list[Record]:
    """Read rows of a path and a label."""
    file = home.fetch_file(download)
    try:
        lines = file.read_text("utf-8-sig").splitlines()
        rows = [line.strip().rsplit(None, 1) for line in lines if line.strip()]
        return [
            Record(home.folder / path, int(label) - first_label, domain, whole=whole)
            for path, label in rows
        ]
    except ValueError as error:
        raise InputError(f"{file} is not a list of paths and labels ({error})") from error


def create_split(
    train: list[Record], test: list[Record], validation: list[Record] | None = None
) -> Split:
    """Name each class after its images' directory. Label order is not alphabetical."""
    paths = {record.label: record.path for record in train + test}
    labels = range(max(paths, default=0) + 1)
    names = [paths[label].parent.name if label in paths else "" for label in labels]
    return select_classes(Split(names, train, test, validation=validation or []), sorted(paths))
