"""An SQLite cache of file digests and features, which processes may share.

It only saves time: a damaged, locked, full or read-only cache gives misses, and never an error.
"""

import hashlib
import logging
import os
import sqlite3
import stat
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from din_cocoa.utils import serialization

logger = logging.getLogger(__name__)
DEFAULT_DIRECTORY = "~/.cache/din-cocoa"
DEFAULT_GIGABYTES = 30.0
SCHEMA = """
PRAGMA synchronous = OFF; -- first, or the next statement waits for the disk
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS entries (key BLOB UNIQUE, value BLOB, crc INTEGER);
"""
SIZE_QUERY = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
EVICTION = "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries ORDER BY rowid LIMIT 16)"
CORRUPTION_CODES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
KEYS_PER_QUERY = 500
LOCK_TIMEOUT = 3.0  # seconds; after one timeout, a lock is no longer waited for
DIGEST_BYTES = 16


def make_key(*parts: object) -> bytes:
    return bytes.fromhex(serialization.compute_digest(*parts))


def make_stat_key(path: str | Path) -> bytes | None:
    """A key that changes with the file's content, or None if its metadata cannot ensure that."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    # A second write within the timestamp resolution would leave the metadata unchanged.
    resolution = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    if not stat.S_ISREG(status.st_mode) or abs(time.time() - status.st_ctime) < resolution:
        return None
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return make_key(os.path.abspath(path), status.st_ino, status.st_size, times)


def hash_bytes(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def hash_file(path: str | Path) -> bytes:
    """`hash_bytes` of a regular file. Empty if it is unreadable, or a pipe that reading drains."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:DIGEST_BYTES]
    except OSError:
        return b""


def compute_checksum(key: bytes, value: bytes) -> int:
    """It covers the key, since a damaged index can point a key at another entry's value."""
    return zlib.crc32(value, zlib.crc32(key))


class Cache:
    def __init__(
        self, folder: str | Path = DEFAULT_DIRECTORY, gigabytes: float = DEFAULT_GIGABYTES
    ) -> None:
        self.file = serialization.expand_path(folder) / "features.sqlite"
        self.max_bytes = int(gigabytes * 1e9)
        self.timeout = LOCK_TIMEOUT
        self.connection: sqlite3.Connection | None = None
        self.lock = threading.Lock()
        self.warnings: set[str] = set()

    def warn_once(self, message: str, *arguments: object) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            logger.warning(message, *arguments)

    def connect(self) -> sqlite3.Connection:
        if self.connection is None:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.connection = sqlite3.connect(self.file, self.timeout, check_same_thread=False)
            weakref.finalize(self, self.connection.close)
            self.connection.text_factory = bytes  # a flipped bit can turn a blob into text
            self.connection.executescript(SCHEMA)
        return self.connection

    def run_transaction(self, operation: Callable[[sqlite3.Connection], Any]) -> Any:
        """The operation's result, or None if the cache is unusable."""
        with self.lock:
            try:
                with self.connect() as connection:
                    return operation(connection)
            except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
                self.recover_from(error)
                return None

    def recover_from(self, error: Exception) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in CORRUPTION_CODES or isinstance(error, UnicodeDecodeError):
            with suppress(OSError):
                self.file.unlink()
            return
        self.timeout = 0
        message = "cannot use the cache in %s (%s); continuing without it. See --cache"
        self.warn_once(message, self.file.parent, error)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        def select_entries(connection: sqlite3.Connection) -> dict[bytes, bytes]:
            entries = {}
            for start in range(0, len(keys), KEYS_PER_QUERY):
                batch = keys[start : start + KEYS_PER_QUERY]
                query = f"SELECT * FROM entries WHERE key IN ({', '.join('?' * len(batch))})"
                for key, value, checksum in connection.execute(query, batch):
                    are_blobs = isinstance(key, bytes) and isinstance(value, bytes)
                    if are_blobs and compute_checksum(key, value) == checksum:
                        entries[key] = value
            return entries

        return (self.run_transaction(select_entries) or {}) if keys and self.max_bytes else {}

    def put(self, entries: dict[bytes, bytes]) -> None:
        """Beyond `max_bytes`, the oldest entries are evicted."""

        def insert_entries(connection: sqlite3.Connection) -> None:
            rows = [(key, value, compute_checksum(key, value)) for key, value in entries.items()]
            connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)
            while connection.execute(SIZE_QUERY).fetchone()[0] > self.max_bytes:
                self.warn_once(
                    "the cache is full, so its oldest entries are evicted: see --cache-gb"
                )
                if not connection.execute(EVICTION).rowcount:
                    break

        if entries and self.max_bytes:
            self.run_transaction(insert_entries)

    def get_file_digests(
        self, paths: Sequence[Path], map_function: Callable[..., Iterable] = map
    ) -> list[bytes]:
        """The `hash_file` of each path. Only new or changed files are read."""
        names = list(map(str, paths))  # strings are several times faster to hash and to pickle
        keys = {path: make_stat_key(path) for path in dict.fromkeys(names)}
        cached = self.get([key for key in keys.values() if key])
        digests = {path: cached[key] for path, key in keys.items() if key in cached}
        unknown = [path for path in keys if path not in digests]
        digests.update(zip(unknown, map_function(hash_file, unknown), strict=True))
        self.put({key: digests[path] for path in unknown if (key := keys[path]) and digests[path]})
        return [digests[path] for path in names]
