"""Time, memory and disk at real sizes: python -m bench.scale JOB [FRACTION]

The images have two pixels, and a stub maps them to features of the real width. All other code is
the product's.
"""

import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from din_cocoa.cli import main as cli
from din_cocoa.encoders.backbones import Encoder

EMBEDDINGS = torch.randn(2 * 4096, 5120, generator=torch.Generator().manual_seed(0)).half()
Step = tuple[str, list[object]]  # a description, and a command's arguments


def convert_to_array(encoder: Encoder, image: Image.Image, whole: bool) -> np.ndarray:
    return np.asarray(image)


def encode_stub(encoder: Encoder, pixels: Tensor) -> Tensor:
    """The sum of one embedding for the class and two for the image."""
    numbers = pixels.reshape(len(pixels), 3, 2).long() @ torch.tensor([256, 1])
    return EMBEDDINGS[numbers % len(EMBEDDINGS), : sum(encoder.widths)].sum(1)


def write_images(root: Path, count: int, class_count: int, first_index: int = 0) -> None:
    for index in range(first_index, first_index + count):
        numbers = (index % class_count, 5000 + index % 3001, 5000 + index % 2999)
        directory = root / f"animal {index % class_count}"
        directory.mkdir(parents=True, exist_ok=True)
        pixels = b"".join(number.to_bytes(2) for number in numbers)
        (directory / f"{index}.ppm").write_bytes(b"P6 2 1 255 " + pixels)


def list_domainnet_steps(work: Path, fraction: float) -> Iterator[Step]:
    source_count, class_count = round(68_300 * fraction), round(344 * fraction)
    for index, count in enumerate([source_count] * 3 + [round(21_000 * fraction)]):
        write_images(work / f"photos/site {index}", count, class_count, index * source_count)
    arguments = [work / "photos", "site 3", "--tasks", 8, "--out", work / "runs"]
    yield f"`fast` DIN on {3 * source_count:,} images and {class_count} classes", arguments
    yield "The same command again", arguments


def list_model_steps(work: Path, fraction: float) -> Iterator[Step]:
    count, model = round(50_000 * fraction), work / "model"
    for index in range(5):
        write_images(work / f"photos/site {index}", count // 5, 100, index * count // 5)
    write_images(work / "more", count // 5, 100, count)
    yield f"`learn` on {count:,} photos of 100 classes", ["learn", model, work / "photos"]
    yield f"`evaluate` on {count // 5:,} others", ["evaluate", model, work / "more"]
    yield "`learn` on those", ["learn", model, work / "more"]
    yield "`forget` a class", ["forget", model, "animal 7"]


def measure_step(description: str, arguments: list[object], work: Path) -> str:
    start_time = time.monotonic()
    with redirect_stdout(sys.stderr):
        if status := cli.main([*map(str, arguments), "--cache", str(work)]):
            sys.exit(status)
    seconds = time.monotonic() - start_time
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    cache_size = sum(file.stat().st_size for file in work.glob("*.sqlite"))
    return f"| {description} | {seconds:.0f} | {memory / 1e9:.1f} | {cache_size / 1e9:.1f} |"


def main(job: str, fraction: str = "1") -> None:
    list_steps = {"domainnet": list_domainnet_steps, "model": list_model_steps}[job]
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(Encoder, "encode_batch", encode_stub),
        patch.object(Encoder, "resize_to_array", convert_to_array),
    ):
        for step in list_steps(Path(scratch), float(fraction)):
            print(measure_step(*step, Path(scratch)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
