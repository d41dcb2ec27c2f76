"""Decoded and corrupted images, in memory-mapped files that epochs and runs share."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from din_cocoa.encoders.backbones import Encoder
from din_cocoa.encoders.decoding_workers import DecodedImage, DecodingPool, decode_record
from din_cocoa.encoders.feature_extraction import (
    FEATURE_VERSION,
    ImageDigests,
    count_workers,
    should_fork_workers,
)
from din_cocoa.inputs.records import Record
from din_cocoa.utils import serialization


def decode_images(records: Sequence[Record], encoder: Encoder) -> Iterator[np.ndarray]:
    """uint8 squares [H, W, 3]. Each is valid only until the next is requested."""
    encoder = copy(encoder)
    encoder.stride = None  # wide frames are squeezed too, so that batches have one shape
    with ExitStack() as stack:
        images: Iterator[DecodedImage] = (decode_record(record, [encoder]) for record in records)
        if should_fork_workers(encoder.device, len(records)):
            pool = stack.enter_context(DecodingPool([encoder], count_workers(encoder.device)))
            images = pool.decode_records(records, [encoder])
        for image in tqdm(images, "decoding", len(records), leave=False, disable=None, delay=1):
            if image.error:
                raise OSError(f"{image.record.path} changed during the run: {image.error}")
            yield image.arrays[0]


class PixelCache:
    """One file per domain of an image set. Past `gigabytes`, the oldest files are deleted."""

    def __init__(self, directory: Path, gigabytes: float) -> None:
        self.directory = directory
        self.byte_limit = gigabytes * 1e9

    def load(
        self, records: Sequence[Record], digests: Sequence[ImageDigests], encoder: Encoder
    ) -> list[Tensor]:
        """A uint8 image [H, W, 3] for each record."""
        groups: dict[str, list[int]] = {}
        for index, record in enumerate(records):
            groups.setdefault(record.domain, []).append(index)
        files = {}
        for indices in groups.values():
            keys = [(digests[i], strip_location(records[i])) for i in indices]
            name = serialization.compute_digest(FEATURE_VERSION, encoder.size, keys)
            files[self.directory / f"{name}.rgb"] = indices

        shape = (encoder.size, encoder.size, 3)
        image_bytes = 3 * encoder.size**2
        pixels: dict[int, Tensor] = {}
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".lock"):
            sizes = {file: file.stat().st_size for file in self.directory.glob("*.rgb")}
            missing = [file for file in files if sizes.get(file) != image_bytes * len(files[file])]
            missing_records = [records[index] for file in missing for index in files[file]]
            self.check_free_space(image_bytes * len(missing_records))
            decoded = decode_images(missing_records, encoder)
            for file in missing:
                with serialization.write_atomically(file) as path, path.open("wb") as stream:
                    stream.writelines(x.tobytes() for x in islice(decoded, len(files[file])))
            for file, indices in files.items():
                file.touch()
                mapped = torch.from_file(str(file), True, file.stat().st_size, dtype=torch.uint8)
                pixels.update(zip(indices, mapped.view(-1, *shape), strict=True))
            self.evict_files()  # a mapped file stays readable
        return [pixels[index] for index in range(len(records))]

    def check_free_space(self, byte_count: int) -> None:
        if byte_count > (free := shutil.disk_usage(self.directory).free):
            raise OSError(
                f"decoded images need {byte_count / 1e9:.1f} GB in {self.directory}, which has "
                f"{free / 1e9:.1f} GB free: make room, or move --cache"
            )

    def evict_files(self) -> None:
        total = 0
        for file in sorted(self.directory.glob("*.rgb"), key=os.path.getmtime, reverse=True):
            total += file.stat().st_size
            if total > self.byte_limit:
                file.unlink()


def strip_location(record: Record) -> Record:
    """A corruption's seed depends only on the last two parts of the path."""
    return record._replace(path=Path(*record.path.parts[-2:]), label=0)
