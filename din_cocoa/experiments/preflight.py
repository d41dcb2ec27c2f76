"""Checks that precede any download or training."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from din_cocoa import datasets
from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.encoders import weights
from din_cocoa.utils import devices, downloads
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
FEATURE_BYTES = 12_000  # of one image in the cache, with RN50
PIXEL_BYTES = 150_000  # of one decoded image, for whole networks
CHECKPOINT_BYTES = {"paper": 4e9, "fast": 0.5e9}  # the peak, while a checkpoint is being replaced


class DiskEstimate(NamedTuple):
    data_directory: Path
    download_bytes: int | None  # None if the publisher does not state a size
    required_bytes: list[tuple[Path, float]]  # empty if the data set is already unpacked


def check_gpu(runs: Sequence[Run], runtime_config: RuntimeConfig) -> None:
    """On the CPU, a published data set would get the other recipe, after hours of encoding."""
    if not runtime_config.device and (diagnosis := devices.diagnose_unusable_gpu()):
        if any(datasets.get_dataset(run.data).is_published for run in runs):
            raise InputError(diagnosis)
        logger.warning("note: %s", diagnosis)


def estimate_disk(
    runs: Sequence[Run], whole_network_runs: Sequence[Run], runtime_config: RuntimeConfig
) -> DiskEstimate:
    dataset = datasets.get_dataset(runs[0].data)
    directory = dataset.get_home(runtime_config).folder
    archives = {archive for run in runs for archive in dataset.archives(run)}
    if not (to_unpack := downloads.find_missing(archives, directory)):
        return DiskEstimate(directory, 0, [])
    to_download = [archive for archive in to_unpack if not (directory / archive.name).exists()]
    sizes = [archive.size or 0 for archive in to_download]
    partial_bytes = sum(downloads.get_file_size(directory / f"{a.name}.part") for a in to_download)
    unpacked_bytes = sum(archive.size or 0 for archive in to_unpack)

    cache_limit = runtime_config.cache_gb * 1e9
    pixel_bytes: float = dataset.images * PIXEL_BYTES if whole_network_runs else 0
    if all(run.setting == "continual" for run in whole_network_runs):  # else one run needs them all
        pixel_bytes = min(pixel_bytes, cache_limit / 2)
    required_bytes = [
        (directory, float(unpacked_bytes + max(sizes, default=0) - partial_bytes)),
        (runtime_config.cache, min(dataset.images * FEATURE_BYTES, cache_limit) + pixel_bytes),
        (runtime_config.out, CHECKPOINT_BYTES[runs[0].recipe or "fast"]),
    ]
    return DiskEstimate(
        directory, sum(sizes) - partial_bytes if all(sizes) else None, required_bytes
    )


def find_existing_ancestor(path: Path) -> Path:
    return next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())


def check_disk(estimate: DiskEstimate) -> None:
    totals: dict[int, float] = {}  # by device
    for path, size in estimate.required_bytes:
        disk = find_existing_ancestor(path).stat().st_dev
        totals[disk] = totals.get(disk, 0) + size
    for path, _ in estimate.required_bytes:
        required = totals[find_existing_ancestor(path).stat().st_dev]
        free = shutil.disk_usage(find_existing_ancestor(path)).free
        if required > free:
            raise OSError(
                f"this needs {required / 1e9:.1f} GB on the disk of {path}, which has "
                f"{free / 1e9:.1f} free: free some space, or change --data, --cache or --out"
            )


def fetch_backbones(runs: Sequence[Run]) -> None:
    names = [run.backbone for run in runs if run.backbone]
    for run in runs:
        first_encoder = run.backbone and weights.split_backbone_name(run.backbone)[0]
        if run.vectors == "clip" and first_encoder in (None, *weights.IMAGENET_MODELS):
            names.append("RN50")  # it encodes the class names for a backbone without a text tower
    for name in dict.fromkeys(names):
        weights.fetch_backbone_files(name)
