"""Decode records into encoders' input arrays, in this process or in forked workers.

Threads cannot feed a GPU, since they share the interpreter lock. Workers return pixels through an
anonymous memory map, which does not count against a container's small /dev/shm.
"""

import gc
import mmap
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from din_cocoa import cache
from din_cocoa.encoders.backbones import MAX_ASPECT, Encoder
from din_cocoa.inputs import image_decoding
from din_cocoa.inputs.records import Record

RECORDS_PER_TASK = 16
TASKS_PER_WORKER = 4  # in flight, so that one slow image does not idle the other workers
worker_pool: "DecodingPool"  # set in each worker


class DecodedImage(NamedTuple):
    record: Record
    file_digest: bytes = b""  # of the bytes that were decoded
    picture_digest: bytes = b""  # of the picture before any corruption
    arrays: Sequence[np.ndarray] = ()  # for each encoder, uint8 [H, W, 3]
    error: str | None = None


def hash_picture(image: Image.Image) -> bytes:
    """Stored models hold these digests, so the definition must not change."""
    return cache.hash_bytes(image.reduce(1 + min(image.size) // 128).tobytes())


def decode_record(record: Record, encoders: Sequence[Encoder]) -> DecodedImage:
    try:
        content = image_decoding.read_file(record.path)
        region = image_decoding.decode_region(content, record.box)
    except OSError as error:
        return DecodedImage(record, error=error.strerror or str(error))
    clean = image_decoding.transform_image(region, record._replace(severity=0))
    image = image_decoding.transform_image(region, record) if record.severity else clean
    arrays = [encoder.resize_to_array(image, record.whole) for encoder in encoders]
    return DecodedImage(record, cache.hash_bytes(content), hash_picture(clean), arrays)


def initialize_worker(pool: "DecodingPool") -> None:
    global worker_pool
    worker_pool = pool
    gc.freeze()  # collecting one of the parent's CUDA tensors would abort the worker
    torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    image_decoding.LARGE_IMAGE_LOCK = threading.Lock()  # a thread of the parent may have held it
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """An orphan would keep the parent's file locks and GPU memory."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def decode_into_buffer(records: Sequence[Record], encoder_indices: list[int], offset: int) -> list:
    """In a worker. For each record: its digests, its arrays' shapes and offsets, and any error."""
    encoders = [worker_pool.encoders[index] for index in encoder_indices]
    results = []
    for record in records:
        _, *digests, arrays, error = decode_record(record, encoders)
        locations = []
        for array in arrays:
            worker_pool.get_view(array.shape, offset)[:] = array
            locations.append((array.shape, offset))
            offset += array.size
        results.append((digests, locations, error))
    return results


class DecodingPool:
    """Worker processes, which are forked on first use."""

    def __init__(self, encoders: Sequence[Encoder], worker_count: int) -> None:
        self.encoders = list(encoders)
        max_record_bytes = sum(3 * (MAX_ASPECT + 1) * encoder.size**2 for encoder in encoders)
        self.slot_bytes = RECORDS_PER_TASK * max(max_record_bytes, 1)
        self.slot_count = TASKS_PER_WORKER * worker_count
        self.buffer = mmap.mmap(-1, self.slot_count * self.slot_bytes)  # untouched pages are free
        context = multiprocessing.get_context("fork")
        self.executor = ProcessPoolExecutor(worker_count, context, initialize_worker, (self,))
        Image.init()  # import Pillow's plugins once, not in every worker

    def __enter__(self) -> "DecodingPool":
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        self.executor.shutdown(cancel_futures=True)
        if isinstance(error, BrokenProcessPool):
            raise OSError("an image decoding process died, perhaps for lack of memory") from error

    def get_view(self, shape: tuple[int, ...], offset: int) -> np.ndarray:
        return np.ndarray(shape, np.uint8, self.buffer, offset)

    def map(self, function: Callable, items: Sequence) -> Iterator:
        return self.executor.map(function, items, chunksize=4 * RECORDS_PER_TASK)

    def decode_records(
        self, records: Sequence[Record], encoders: Sequence[Encoder]
    ) -> Iterator[DecodedImage]:
        """In order. An image's arrays are valid only until the next image is requested."""
        encoder_indices = [self.encoders.index(encoder) for encoder in encoders]
        tasks: deque[tuple[Sequence[Record], Future]] = deque()

        def collect_oldest_task() -> Iterator[DecodedImage]:
            batch, future = tasks.popleft()
            for record, (digests, locations, error) in zip(batch, future.result(), strict=True):
                arrays = [self.get_view(*location) for location in locations]
                yield DecodedImage(record, digests[0], digests[1], arrays, error)

        for index, start in enumerate(range(0, len(records), RECORDS_PER_TASK)):
            if len(tasks) == self.slot_count:
                yield from collect_oldest_task()
            batch = records[start : start + RECORDS_PER_TASK]
            offset = index % self.slot_count * self.slot_bytes
            future = self.executor.submit(decode_into_buffer, batch, encoder_indices, offset)
            tasks.append((batch, future))
        while tasks:
            yield from collect_oldest_task()
