"""iWildCam (Beery et al.), in the version of WILDS."""

import csv
from collections import Counter
from pathlib import Path

from din_cocoa.config import Run
from din_cocoa.inputs import class_names
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split
from din_cocoa.sources.dataset import GITHUB, Dataset, Home
from din_cocoa.utils.downloads import Download
from din_cocoa.utils.errors import InputError

ARCHIVE = Download(
    "https://worksheets.codalab.org",
    "iwildcam_v2.0.tar.gz",
    11957420032,
    members=("train", "categories.csv", "metadata.csv"),
    url_path="rest/bundles/0x6313da2b204647e79a14b468131fcd64/contents/blob/",
)
WISE_FT_URL = f"{GITHUB}/mlfoundations/wise-ft/58b7a4b343b09dc06606aa929c2ef51accced8d1"
ENGLISH_NAMES = Download(
    f"{WISE_FT_URL}/src/datasets/iwildcam_metadata",
    "labels.csv",
    sha256="3aa81be6bfded6764247edd7f491b04a25b85c34321b748ff170809e6b97d3e1",
)
UNUSED_LABEL = "99999"


def read_columns(file: Path, *columns: str) -> list[list[str]]:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        table = csv.DictReader(lines)
        if not set(columns) <= set(table.fieldnames or ()):
            raise InputError(f"{file} does not have the columns {', '.join(columns)}")
        return [[row[column] for column in columns] for row in table]


def read_iwildcam(run: Run, home: Home) -> Split:
    """Species that share an English name also get their Latin one."""
    latin = dict(read_columns(home.folder / "categories.csv", "y", "name"))
    english = dict(read_columns(home.fetch_file(ENGLISH_NAMES), "y", "english"))
    names = {y: english.get(y) or latin[y] for y in sorted(latin, key=int) if y != UNUSED_LABEL}
    name_counts = Counter(map(class_names.normalize_name_loosely, names.values()))
    classes = [
        name
        if name_counts[class_names.normalize_name_loosely(name)] == 1
        else f"{name} ({latin[y]})"
        for y, name in names.items()
    ]
    parts: dict[str, list[Record]] = {"train": [], "test": []}
    rows = read_columns(home.folder / "metadata.csv", "split", "filename", "y", "location")
    for part, file, y, camera in rows:
        if part in parts:
            parts[part].append(Record(home.folder / "train" / file, int(y), camera))
    return Split(classes, parts["train"], parts["test"])


IWILDCAM = Dataset(
    read_iwildcam,
    targets=("test",),
    folder="iwildcam",
    archives=lambda run: [ARCHIVE],
    images=173_000,
    tasks=7,
    is_skewed=True,
)
