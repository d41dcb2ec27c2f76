"""A faulty cache gives misses, and never an error or a wrong value."""

import hashlib
import os
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

from din_cocoa import cache
from din_cocoa.cache import Cache

ENTRIES = {cache.make_key(i): bytes([i]) * 300 for i in range(60)}


@pytest.fixture
def store(tmp_path):
    Cache(tmp_path).put(ENTRIES)
    return Cache(tmp_path)


def test_value_under_another_key_is_a_miss(store):
    first, second, *_ = ENTRIES
    with closing(sqlite3.connect(store.file)) as connection, connection:
        connection.execute("DELETE FROM entries WHERE key = ?", [first])
        connection.execute("UPDATE entries SET key = ? WHERE key = ?", [first, second])
    assert store.get(list(ENTRIES)) == dict(list(ENTRIES.items())[2:])


def test_flipped_bits_and_lost_pages_never_give_a_wrong_value(store, tmp_path):
    original = np.fromfile(store.file, np.uint8)
    rng = np.random.default_rng(0)
    miss_count = 0
    for trial in range(150):
        content = original.copy()
        pages = content.reshape(-1, 4096)
        if trial % 3 == 0:
            source, target = rng.integers(len(pages), size=2)
            pages[target] = pages[source] * (trial % 2)
        else:  # anywhere, or in the schema at the end of the first page
            positions = rng.integers(*((0, len(content)) if trial % 3 == 1 else (3900, 4096)), 8)
            content[positions] ^= np.uint8(1 << trial % 8)
        content.tofile(store.file)
        damaged = Cache(tmp_path)
        entries = damaged.get(list(ENTRIES))
        assert entries.items() <= ENTRIES.items()
        miss_count += len(ENTRIES) - len(entries)
        damaged.put({b"key": b"value"})
    assert miss_count > 0


def test_file_that_is_no_database_is_replaced(store):
    store.file.write_bytes(b"damaged" * 999)
    assert store.get(list(ENTRIES)) == {}
    store.put(ENTRIES)
    assert store.get(list(ENTRIES)) == ENTRIES


def test_locked_cache_is_reported_once_and_not_waited_for_again(store, caplog):
    store.timeout = 0.05
    with closing(sqlite3.connect(store.file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert store.get(list(ENTRIES)) == {}
        store.put({b"key": b"value"})
    (message,) = caplog.messages
    assert str(store.file.parent) in message and "--cache" in message and store.timeout == 0
    assert store.get(list(ENTRIES)) == ENTRIES


def test_file_system_without_locks_is_reported_and_the_file_kept(store, monkeypatch, caplog):
    def fail_to_lock(*arguments, **options):
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorcode = sqlite3.SQLITE_IOERR_LOCK
        raise error

    monkeypatch.setattr(sqlite3, "connect", fail_to_lock)
    assert store.get(list(ENTRIES)) == {}
    assert "disk I/O error" in caplog.text and "--cache" in caplog.text and store.file.exists()


def test_oldest_entries_are_evicted_beyond_the_limit(tmp_path):
    store = Cache(tmp_path, gigabytes=30e-6)
    store.put(ENTRIES)
    remaining = store.get(list(ENTRIES))
    assert 0 < len(remaining) < len(ENTRIES) and store.file.stat().st_size <= 30_000
    assert remaining == dict(list(ENTRIES.items())[-len(remaining) :])


def test_digests_read_only_changed_files(store, tmp_path, monkeypatch):
    file = tmp_path / "a"
    file.write_bytes(b"old")
    monkeypatch.setattr(time, "time", lambda: file.stat().st_ctime + 9)
    expected = [hashlib.sha256(b"old").digest()[:16], b""]
    assert store.get_file_digests([file, tmp_path / "missing"]) == expected
    with monkeypatch.context() as patch:
        patch.setattr(cache, "hash_file", None)
        assert store.get_file_digests([file]) == expected[:1]
    status = file.stat()
    (tmp_path / "b").write_bytes(b"new")
    os.utime(tmp_path / "b", ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "b").replace(file)
    assert store.get_file_digests([file]) == [hashlib.sha256(b"new").digest()[:16]]


def test_metadata_is_not_trusted_within_the_timestamp_resolution(tmp_path, monkeypatch):
    (file := tmp_path / "a").touch()
    monkeypatch.setattr(time, "time", lambda: file.stat().st_ctime + 0.001)
    assert cache.make_stat_key(file) is None
