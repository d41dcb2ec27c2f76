"""Encode each image once, and cache the result."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from din_cocoa import cache, clip_model
from din_cocoa.encoders import batching, cpu_kernels, weights
from din_cocoa.encoders.backbones import Backbone, Encoder
from din_cocoa.encoders.decoding_workers import DecodedImage, DecodingPool, decode_record
from din_cocoa.inputs import image_decoding
from din_cocoa.inputs.records import Record

logger = logging.getLogger(__name__)
T = TypeVar("T")
Entries = dict[bytes, bytes]  # of the cache
FEATURE_VERSION = 2  # increment it when a change to decoding or to an encoder changes features
RECORDS_PER_THREAD_TASK = 8
CHUNK_RECORDS_PER_WORKER = {"cpu": 256, "cuda": 1024}  # this bounds the memory
MIN_RECORDS_FOR_PROCESSES = 256  # fewer do not repay the time to fork
MAX_GPU_WORKERS = 16
ENTRIES_PER_WRITE = 256


class ImageDigests(NamedTuple):
    file: bytes  # of the file's bytes
    picture: bytes  # of its pixels, which a change of metadata does not affect


class EncodedImages(NamedTuple):
    records: list[Record]  # those that can be read
    digests: list[ImageDigests]
    rows: list[Tensor]  # for each encoder


@dataclass(slots=True)
class Request:
    """The cache entries that one record needs."""

    record: Record
    file_digest: bytes = b""
    picture_key: bytes = b""  # its value is the digest of the picture before any corruption
    row_keys: dict[Encoder, bytes] = field(default_factory=dict)
    error: str | None = None

    def get_keys(self) -> list[bytes]:
        return [self.picture_key, *self.row_keys.values()]


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


def count_workers(device: torch.device) -> int:
    """For a GPU, this rank's share of the cores: torchrun leaves torch only one thread."""
    if device.type == "cpu":
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MAX_GPU_WORKERS))


def should_fork_workers(device: torch.device, record_count: int) -> bool:
    return (
        device.type == "cuda" and record_count >= MIN_RECORDS_FOR_PROCESSES and hasattr(os, "fork")
    )


def stack_rows(values: Sequence[bytes], width: int, dtype: torch.dtype) -> Tensor:
    if not values:
        return torch.empty(0, width, dtype=dtype)
    return torch.frombuffer(bytearray().join(values), dtype=dtype).view(len(values), width)


def get_corruption_parameters(record: Record) -> tuple[str, int, int] | None:
    if not record.severity:
        return None
    return record.domain, record.severity, image_decoding.get_corruption_seed(record)


def get_picture_digest(record: Record, clean_digest: bytes) -> bytes:
    corruption = get_corruption_parameters(record)
    return cache.make_key(clean_digest, corruption) if corruption else clean_digest


class FeatureExtractor:
    """A backbone behind a cache. Files that cannot be read are logged once, and omitted."""

    def __init__(self, backbone: Backbone, store: cache.Cache) -> None:
        self.backbone = backbone
        self.store = store
        self.skipped: dict[Path, str] = {}  # path: reason
        self.seconds = 0.0  # spent in `extract`

    @cached_property
    def weights_keys(self) -> dict[Encoder, bytes]:
        keys = {}
        for encoder in self.backbone.encoders:
            identity: object = encoder.name
            if not encoder.is_pinned:
                files = [encoder.file, encoder.file.with_name(weights.CONFIG_FILE)]
                identity = (
                    self.store.get_file_digests(files),
                    getattr(encoder.model, "config", None),
                )
            keys[encoder] = cache.make_key(FEATURE_VERSION, identity)
        return keys

    def assign_keys(
        self, request: Request, file_digest: bytes, encoders: Sequence[Encoder]
    ) -> None:
        record = request.record
        request.file_digest = file_digest
        request.picture_key = cache.make_key(FEATURE_VERSION, file_digest, record.turns, record.box)
        corruption = get_corruption_parameters(record)
        image_key = cache.make_key(request.picture_key, corruption, record.whole)
        for encoder in encoders:
            precision = f"{encoder.device.type} {encoder.precision}".encode()
            request.row_keys[encoder] = self.weights_keys[encoder] + image_key + precision

    def encode_classes(
        self, classes: Sequence[str], templates: Sequence[str] = clip_model.TEMPLATES
    ) -> Tensor:
        """Each class's unit text embedding, on the CPU."""
        weights_key = self.weights_keys[self.backbone.first]
        keys = {name: cache.make_key(weights_key, name, tuple(templates)) for name in classes}
        entries = self.store.get(list(keys.values()))
        if missing := [name for name in keys if keys[name] not in entries]:
            rows = self.backbone.encode_classes(missing, templates).numpy()
            computed = {keys[name]: row.tobytes() for name, row in zip(missing, rows, strict=True)}
            self.store.put(computed)
            entries |= computed
        values = [entries[keys[name]] for name in classes]
        return stack_rows(values, self.backbone.widths[0], torch.float32)

    def skip_file(self, path: Path, reason: str) -> None:
        if path not in self.skipped:
            logger.warning("left out %s: %s", path, reason)
        self.skipped[path] = reason

    def encode_decoded(
        self, requests: list[Request], images: Iterable[DecodedImage], encoders: Sequence[Encoder]
    ) -> Iterator[Entries]:
        """New cache entries, in batches. Each request is rekeyed by the bytes that were decoded."""
        queues = {encoder: batching.BatchQueue(encoder) for encoder in encoders}
        entries: Entries = {}
        for request, image in zip(requests, images, strict=True):
            if image.error is not None:
                request.error = image.error
                continue
            if image.file_digest != request.file_digest:
                self.assign_keys(request, image.file_digest, list(request.row_keys))
            entries[request.picture_key] = image.picture_digest
            for (encoder, queue), array in zip(queues.items(), image.arrays, strict=True):
                entries.update(queue.add_image(request.row_keys[encoder], array))
            if len(entries) >= ENTRIES_PER_WRITE:
                yield entries
                entries = {}
        for queue in queues.values():
            entries.update(queue.flush_batches())
        yield entries

    def compute_entries(
        self, requests: list[Request], encoders: Sequence[Encoder], pool: Any
    ) -> Iterable[Entries]:
        decode = partial(decode_record, encoders=encoders)
        map_function = pool.map if pool else map
        records = [request.record for request in requests]
        if isinstance(pool, DecodingPool):
            return self.encode_decoded(requests, pool.decode_records(records, encoders), encoders)
        if self.backbone.device.type != "cpu":
            return self.encode_decoded(requests, map_function(decode, records), encoders)

        def decode_and_encode(batch: list[Request]) -> list[Entries]:
            return list(self.encode_decoded(batch, (decode(x.record) for x in batch), encoders))

        batches = batched(requests, RECORDS_PER_THREAD_TASK)
        return chain.from_iterable(map_function(decode_and_encode, batches))

    def fill_entries(
        self, requests: list[Request], encoders: Sequence[Encoder], pool: Any, entries: Entries
    ) -> None:
        """Add what the requests need to `entries`: from the cache, or else by computing it."""
        paths = [request.record.path for request in requests]
        digests = self.store.get_file_digests(paths, pool.map if pool else map)
        for request, digest in zip(requests, digests, strict=True):
            self.assign_keys(request, digest, encoders)
        entries |= self.store.get([key for request in requests for key in request.get_keys()])

        pending: dict[tuple[Encoder, ...], list[Request]] = {}  # by the encoders that they need
        for request in requests:
            needed = tuple(e for e, key in request.row_keys.items() if key not in entries)
            if needed or request.picture_key not in entries:
                pending.setdefault(needed, []).append(request)
        for encoder in set(chain(*pending)):
            precision = encoder.precision
            encoder.network.eval()  # build it once, before the threads need it
            if encoder.precision != precision:  # a kernel failed, which changes the keys
                return self.fill_entries(requests, encoders, pool, entries)
        for needed, group in pending.items():
            for computed in self.compute_entries(group, needed, pool):
                self.store.put(computed)
                entries |= computed

    def extract_chunk(
        self, records: list[Record], encoders: Sequence[Encoder], pool: Any, entries: Entries
    ) -> EncodedImages:
        # Without encoders, the corrupted records of a file all reduce to its clean record.
        sources = [x if encoders else Record(x.path, turns=x.turns, box=x.box) for x in records]
        unique: dict[Record, Request] = {}
        requests = [unique.setdefault(source, Request(source)) for source in sources]
        with cpu_kernels.use_ieee_float32(self.backbone.device):
            self.fill_entries(list(unique.values()), encoders, pool, entries)

        readable, digests, row_keys = [], [], []
        for record, request in zip(records, requests, strict=True):
            if request.error is None and all(key in entries for key in request.get_keys()):
                picture_digest = get_picture_digest(record, entries[request.picture_key])
                readable.append(record)
                digests.append(ImageDigests(request.file_digest, picture_digest))
                row_keys.append(request.row_keys)
            else:
                self.skip_file(record.path, request.error or "the file changed while being read")
        rows = [
            stack_rows([entries[keys[e]] for keys in row_keys], sum(e.widths), torch.float16)
            for e in encoders
        ]
        return EncodedImages(readable, digests, rows)

    def create_pool(self, encoders: Sequence[Encoder], record_count: int) -> AbstractContextManager:
        device = self.backbone.device
        if should_fork_workers(device, record_count):
            return DecodingPool(encoders, count_workers(device))
        if record_count > RECORDS_PER_THREAD_TASK:
            return cpu_kernels.create_worker_pool(count_workers(device))
        return nullcontext()

    def extract_in_chunks(
        self, records: Sequence[Record], encode: bool = True
    ) -> Iterator[EncodedImages]:
        """In order. Without `encode`, it only finds which files can be read, and their digests."""
        device = self.backbone.device
        encoders = self.backbone.encoders if encode else []
        chunk_size = count_workers(device) * CHUNK_RECORDS_PER_WORKER.get(device.type, 256)
        pictures: Entries = {}  # kept between chunks, so that no file is decoded twice
        bar = tqdm(None, "reading", len(records), leave=False, disable=None, delay=1)
        with bar, self.create_pool(encoders, len(records)) as pool:
            for chunk in batched(records, chunk_size):
                yield self.extract_chunk(chunk, encoders, pool, {} if encode else pictures)
                bar.update(len(chunk))

    def extract(self, records: Sequence[Record], encode: bool = True) -> EncodedImages:
        start_time = time.monotonic()
        encoders = self.backbone.encoders if encode else []
        tables = [torch.empty(len(records), sum(e.widths), dtype=torch.float16) for e in encoders]
        readable: list[Record] = []
        digests: list[ImageDigests] = []
        for chunk in self.extract_in_chunks(records, encode):
            for table, rows in zip(tables, chunk.rows, strict=True):
                table[len(readable) : len(readable) + len(rows)] = rows
            readable += chunk.records
            digests += chunk.digests
        self.seconds += time.monotonic() - start_time
        return EncodedImages(readable, digests, [table[: len(readable)] for table in tables])
