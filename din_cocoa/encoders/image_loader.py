"""Batches on the device: prefetched, augmented and normalized.

torchvision's transforms draw one set of parameters per call, and so need a call per image. These
draw per image, and transform the batch at once.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from din_cocoa.encoders.backbones import Encoder
from din_cocoa.utils.errors import InputError

PREFETCH_BATCHES = 3
MIN_CROP_AREA = 0.8
MAX_ASPECT_RATIO = 4 / 3
JITTER = 0.4  # of brightness, contrast, saturation and hue, as is usual on PACS
GRAYSCALE_PROBABILITY = 0.1
LUMA = (0.299, 0.587, 0.114)


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def sample_crops(count: int) -> Tensor:
    """[B, 2, 3]: affine maps from output to input coordinates, half of them mirrored."""
    area = sample_uniform(MIN_CROP_AREA, 1, count)
    ratio = MAX_ASPECT_RATIO ** sample_uniform(-1, 1, count)
    sides = torch.stack([area * ratio, area / ratio], 1).sqrt().clamp(max=1)  # [B, 2]
    centres = (1 - sides) * sample_uniform(-1, 1, count, 2)
    sides[:, 0] *= torch.where(torch.rand(count) < 0.5, -1, 1)
    return torch.cat([sides.diag_embed(), centres[..., None]], 2)


def apply_crops(pixels: Tensor, crops: Tensor) -> Tensor:
    grid = F.affine_grid(crops.to(pixels.device, non_blocking=True), list(pixels.shape), False)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def sample_jitter(count: int) -> Tensor:
    """[B, 4]: factors of brightness, contrast and saturation, and the hue's shift in turns."""
    jitter = sample_uniform(1 - JITTER, 1 + JITTER, count, 4)
    jitter[:, 2] *= torch.rand(count) > GRAYSCALE_PROBABILITY
    jitter[:, 3] -= 1
    return jitter


def apply_jitter(pixels: Tensor, jitter: Tensor) -> Tensor:
    """`pixels` are in [0, 1]."""
    jitter = jitter.to(pixels.device, non_blocking=True)
    brightness, contrast, saturation, hue = jitter.T[..., None, None, None]  # each [B, 1, 1, 1]
    pixels = pixels * brightness
    gray = LUMA[0] * pixels[:, :1] + LUMA[1] * pixels[:, 1:2] + LUMA[2] * pixels[:, 2:]
    orthogonal = (pixels.roll(1, 1) - pixels.roll(-1, 1)) / math.sqrt(3)
    angle = 2 * math.pi * hue  # about the gray axis
    pixels = gray + saturation * (angle.cos() * (pixels - gray) + angle.sin() * orthogonal)
    return gray.mean((2, 3), keepdim=True).lerp(pixels, contrast).clamp(0, 1)


class BatchLoader:
    """With an `encoder`, the images are uint8 [H, W, 3]. Without one, they are used as they are."""

    def __init__(
        self,
        device: torch.device,
        encoder: Encoder | None = None,
        crop: bool = False,
        jitter: bool = False,
    ) -> None:
        self.device = device
        self.encoder = encoder
        self.crop = crop
        self.jitter = jitter

    def gather_batch(self, images: Any, indices: Tensor) -> Tensor:
        if not len(indices):
            raise InputError("the batch size is smaller than the number of processes")
        if isinstance(images, Tensor):
            return images[indices]
        rows = [images[index] for index in indices.tolist()]
        is_pinned = self.device.type == "cuda"
        batch = torch.empty(len(rows), *rows[0].shape, dtype=rows[0].dtype, pin_memory=is_pinned)
        return torch.stack(rows, out=batch)

    def prefetch_batches(self, images: Any, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        with ThreadPoolExecutor(2, initializer=self.select_device) as pool:
            futures: deque[Future[Tensor]] = deque()
            for indices in batches:
                futures.append(pool.submit(self.gather_batch, images, indices))
                if len(futures) > PREFETCH_BATCHES:
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)

    def select_device(self) -> None:
        """Pinning memory in a new thread would otherwise create a context on the first GPU."""
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)

    def load(self, images: Any, batches: Sequence[Tensor], training: bool) -> Iterator[Tensor]:
        if self.encoder is None:
            for indices in batches:
                yield self.gather_batch(images, indices).to(self.device, non_blocking=True).float()
            return
        statistics = torch.tensor([self.encoder.mean, self.encoder.std])
        mean, std = statistics.to(self.device)[..., None, None]
        for batch in self.prefetch_batches(images, batches):
            pixels = batch.to(self.device, non_blocking=True).permute(0, 3, 1, 2) / 255
            if training and self.crop:
                pixels = apply_crops(pixels, sample_crops(len(pixels)))
            if training and self.jitter:
                pixels = apply_jitter(pixels, sample_jitter(len(pixels)))
            yield ((pixels - mean) / std).contiguous(memory_format=torch.channels_last)
