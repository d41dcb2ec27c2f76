"""CUB-Corruptions, generated from CUB-200-2011 (Wah et al.)."""

import numpy as np
import torch

from din_cocoa import data
from din_cocoa.config import ZERO_SHOT_SETTINGS, Run
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split, is_source, select_classes
from din_cocoa.sources.dataset import Dataset, Home
from din_cocoa.utils.downloads import Download
from din_cocoa.utils.errors import InputError

ARCHIVE = Download(
    "https://data.caltech.edu/records/65de6-vp158/files",
    "CUB_200_2011.tgz",
    1150585339,
    "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
    members=("CUB_200_2011",),
)
# The proposed split of Xian et al., by CUB's own class numbers
UNSEEN_CLASSES = """
004 012 023 026 028 031 033 043 045 049 052 055 070 072 077 084 087 091 094 097 098 103 104 111
113 119 123 124 127 130 132 136 138 139 143 148 156 157 161 163 164 165 168 169 173 180 188 190
191 200
""".split()


def read_cub_corruptions(run: Run, home: Home) -> Split:
    root = home.folder / "CUB_200_2011"

    def read_mapping(name: str) -> dict[str, str]:
        file = root / f"{name}.txt"
        rows = [line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
        if any(len(row) != 2 for row in rows):
            raise InputError(f"{file} is not a list of ids and values")
        return dict(rows)

    names = list(read_mapping("classes").values())
    paths = {photo: root / "images" / path for photo, path in read_mapping("images").items()}
    labels = {photo: int(label) - 1 for photo, label in read_mapping("image_class_labels").items()}
    is_train = {photo: flag == "1" for photo, flag in read_mapping("train_test_split").items()}

    def read_records(domain: str, training: bool) -> list[Record]:
        """The class split, or else the official one, keeps test photos out of training."""
        severity = 0 if domain == "real" else run.severity
        return [
            Record(path, labels[photo], domain, severity, whole=False)
            for photo, path in paths.items()
            if run.setting in ZERO_SHOT_SETTINGS or is_train[photo] == training
        ]

    sources = [domain for domain in ("real", *data.CORRUPTIONS) if is_source(domain, run)]
    train = [record for domain in sources for record in read_records(domain, training=True)]
    unseen = [i for i, name in enumerate(names) if name[:3] in UNSEEN_CLASSES]
    attributes = np.loadtxt(root / "attributes/class_attribute_labels_continuous.txt", np.float32)
    split = Split(
        names, train, read_records(run.target, training=False), unseen, torch.tensor(attributes)
    )
    return select_classes(split, sorted({labels[photo] for photo in paths}))


CUB_CORRUPTIONS = Dataset(
    read_cub_corruptions,
    targets=data.CORRUPTIONS,
    other_targets=("real",),
    folder="cub",
    archives=lambda run: [ARCHIVE],
    images=48_000,
    vectors="attributes",
)
