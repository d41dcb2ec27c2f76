"""Group images by shape into batches, and encode them without waiting for the GPU."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from din_cocoa.encoders.backbones import Encoder

# A GPU's batches are always full: it selects kernels by batch size, and each rounds differently.
GPU_BATCH_SIZE = 128
GPU_NON_SQUARE_BATCH_SIZE = 32  # there are dozens of such shapes
MAX_BATCHES_IN_FLIGHT = 2
KeyedRows = list[tuple[bytes, bytes]]  # each image's key, and its float16 row


class BatchQueue:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.is_cuda = encoder.device.type == "cuda"
        self.open_batches: dict[tuple[int, ...], tuple[list[bytes], Tensor, np.ndarray]] = {}
        self.in_flight: deque[tuple[list[bytes], Tensor, Any]] = deque()

    def get_batch_size(self, shape: tuple[int, ...]) -> int:
        if not self.is_cuda:
            return self.encoder.cpu_batch_size
        return GPU_BATCH_SIZE if shape[0] == shape[1] else GPU_NON_SQUARE_BATCH_SIZE

    def add_image(self, key: bytes, array: np.ndarray) -> KeyedRows:
        """Copy `array`, uint8 [H, W, 3], into a batch. It returns any finished earlier rows."""
        if array.shape not in self.open_batches:
            shape = (self.get_batch_size(array.shape), *array.shape)
            pixels = torch.zeros(shape, dtype=torch.uint8, pin_memory=self.is_cuda)
            self.open_batches[array.shape] = [], pixels, pixels.numpy()
        keys, _, slots = self.open_batches[array.shape]
        slots[len(keys)] = array
        keys.append(key)
        if len(keys) < len(slots):
            return []
        self.launch_batch(array.shape)
        return self.collect_rows(MAX_BATCHES_IN_FLIGHT)

    def flush_batches(self) -> KeyedRows:
        for shape in list(self.open_batches):
            self.launch_batch(shape)
        return self.collect_rows(0)

    def launch_batch(self, shape: tuple[int, ...]) -> None:
        keys, pixels, _ = self.open_batches.pop(shape)
        device = self.encoder.device
        pixels = pixels if self.is_cuda else pixels[: len(keys)]
        rows = self.encoder.encode_batch(pixels.to(device, non_blocking=self.is_cuda))
        rows = rows.to("cpu", non_blocking=self.is_cuda)
        event = torch.cuda.current_stream(device).record_event() if self.is_cuda else None
        self.in_flight.append((keys, rows, event))

    def collect_rows(self, max_in_flight: int) -> KeyedRows:
        collected: KeyedRows = []
        while len(self.in_flight) > max_in_flight:
            keys, padded_rows, event = self.in_flight.popleft()
            if event is not None:
                event.synchronize()
            rows = padded_rows.numpy()[: len(keys)]
            if not np.isfinite(rows[:, 0]).all():
                setting = f"--precision {self.encoder.precision}"
                raise FloatingPointError(f"non-finite {self.encoder.name} features with {setting}")
            collected += zip(keys, map(np.ndarray.tobytes, rows), strict=True)
        return collected
