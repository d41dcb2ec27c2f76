"""The ResNet-101 features and proposed splits of Xian et al."""

from functools import partial
from pathlib import Path

import scipy
import torch

from din_cocoa.config import Run
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split
from din_cocoa.sources.dataset import Dataset, Home
from din_cocoa.utils.downloads import Download
from din_cocoa.utils.errors import InputError

PUBLISHER_URL = "http://datasets.d2.mpi-inf.mpg.de/xian"


def read_xlsa(archive: Download, run: Run, home: Home) -> Split:
    """Labels and rows count from 1 in these files."""
    root = home.folder / archive.members[0] / "data" / run.data.upper()

    def read_records(part: str) -> list[Record]:
        rows = splits[part].astype(int) - 1
        return [Record(Path(str(row)), int(labels[row]), "photo") for row in rows]

    try:
        images = scipy.io.loadmat(str(root / "res101.mat"), squeeze_me=True)
        splits = scipy.io.loadmat(str(root / "att_splits.mat"), squeeze_me=True)
        labels = images["labels"].astype(int) - 1
        features = torch.tensor(images["features"].T).float()
        attributes = torch.tensor(splits["att"].T).float()
        train = read_records("trainval_loc")
        test = read_records("test_unseen_loc")
        seen_test = read_records("test_seen_loc") if "test_seen_loc" in splits else []
    except (KeyError, IndexError, ValueError, scipy.io.matlab.MatReadError) as error:
        raise InputError(
            f"{root} has no matching res101.mat and att_splits.mat ({error})"
        ) from error
    names = [str(name) for name in splits.get("allclasses_names", range(1, len(attributes) + 1))]
    unseen = sorted({record.label for record in test})
    return Split(names, train, test + seen_test, unseen, attributes, features)


def create_dataset(archive_name: str) -> Dataset:
    archive = Download(PUBLISHER_URL, f"{archive_name}.zip", members=(archive_name,))
    return Dataset(
        partial(read_xlsa, archive),
        targets=("unseen",),
        folder="xlsa",
        archives=lambda run: [archive],
        setting="zsl",
        prefers_setting=True,
        has_images=False,
        vectors="attributes",
        changes=lambda run: {"whole_nets": False, "encoder": "plain"},
    )
