"""Lay out CUB's VGG features like xlsa17: python -m bench.prepare FEATURES SPLITS OUTPUT SEED

FEATURES has a .mat file per class, and SPLITS is CUB's att_splits.mat. SEED 0 gives the proposed
split of Xian et al., and any other a random one. All images of a seen class are trained on.
"""

import sys
from pathlib import Path

import numpy as np
import scipy


def main(features_directory: Path, splits_file: Path, output_directory: Path, seed: int) -> None:
    splits = scipy.io.loadmat(splits_file, squeeze_me=True)
    names = [str(name) for name in splits["allclasses_names"]]
    unseen = splits_file.with_name("testclasses.txt").read_text().split()
    if seed:
        unseen = np.random.RandomState(seed).permutation(names)[: len(unseen)].tolist()
    features = [scipy.io.loadmat(features_directory / f"{name}.mat")["fc7"] for name in names]
    labels = np.repeat(np.arange(len(names)), [len(rows) for rows in features])
    is_unseen = np.isin(names, unseen)[labels]
    rows = np.arange(len(labels)) + 1
    directory = output_directory / "xlsa17/data/CUB"
    directory.mkdir(parents=True, exist_ok=True)
    images = {"features": np.vstack(features).T, "labels": labels + 1}
    scipy.io.savemat(directory / "res101.mat", images)
    classes = {name: splits[name] for name in ("att", "allclasses_names")}
    parts = {"trainval_loc": rows[~is_unseen], "test_unseen_loc": rows[is_unseen]}
    scipy.io.savemat(directory / "att_splits.mat", classes | parts)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
