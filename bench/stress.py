"""The gain of `--adapt` at even and skewed sites: python -m bench.stress BACKBONE DATA [FOLDER]

Each domain is the target in turn. Gains are in points over the same read-out without `--adapt`,
as the mean and then the worst case. At a skewed site, one class is 70% of the images.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from din_cocoa import prototypes
from din_cocoa.algorithms import readout
from din_cocoa.cache import Cache
from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.experiments import planning, run_data
from din_cocoa.utils import devices

SKEWED_SITE_COUNT = 20  # for each target
SOURCE_IMAGES_PER_CLASS = 16


def sample_sites(labels: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Image indices. At a skewed site, half of the classes are absent."""
    yield "Even site", torch.arange(len(labels))
    for _ in range(SKEWED_SITE_COUNT):
        classes = labels.unique()[torch.randperm(len(labels.unique()))]
        common = (labels == classes[0]).nonzero()[:, 0]
        others = torch.isin(labels, classes[1 : 1 + len(classes) // 2]).nonzero()[:, 0]
        others = others[torch.randperm(len(others))[: len(common) * 3 // 7]]
        yield "Skewed site", torch.cat([common, others])


def measure_gains(source: ImageSet, target: ImageSet, text: Tensor) -> Iterator[tuple[str, float]]:
    images = prototypes.Prototypes(len(text), [view.shape[1] for view in source.views])
    images.add(source.views, source.labels)
    fitted = prototypes.fit(prototypes.Folds(images, text))

    def compute_accuracy(indices: Tensor, adapt: bool) -> float:
        views, labels = [view[indices] for view in target.views], target.labels[indices]
        blocks = readout.compute_logit_blocks(fitted, views, text, adapt=adapt)
        correct = sum(int((logits.argmax(1) == labels[rows]).sum()) for rows, _, logits in blocks)
        return 100 * correct / len(indices)

    for name, indices in sample_sites(target.labels):
        yield name, compute_accuracy(indices, adapt=True) - compute_accuracy(indices, adapt=False)


if __name__ == "__main__":
    backbone, data, *folder = sys.argv[1:]
    torch.manual_seed(0)
    runtime_config = RuntimeConfig(data=Path(folder[0]) if folder else None)
    extractor = FeatureExtractor(Backbone(backbone, devices.select_device(None)), Cache())
    gains = defaultdict(list)
    for target_name in planning.choose_targets(Run(data, ""), "all"):
        split = run_data.load_split(Run(data, target_name), runtime_config)[0]
        source, target = (
            ImageSet(extractor.extract(x), extractor) for x in (split.train, split.test)
        )
        source = source.sample_per_class(SOURCE_IMAGES_PER_CLASS, per_domain=False)
        for name, gain in measure_gains(source, target, extractor.encode_classes(split.classes)):
            gains[name].append(gain)
    cells = [f"{mean(values):+.1f} ({min(values):+.1f})" for values in gains.values()]
    print(f"| {Path(data).name} | {backbone} | {' | '.join(cells)} |")
