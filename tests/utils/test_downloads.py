"""Downloads, against a loopback server."""

import errno
import hashlib

import filelock
import pytest
from synthetic_data import create_tar, create_zip, write_files

from din_cocoa.utils import downloads
from din_cocoa.utils.downloads import Download

CONTENT = "hoot" * 999
ARCHIVE = create_zip({"wrapper/birds/owl.txt": CONTENT})
HALF = len(ARCHIVE) // 2


@pytest.fixture
def fetch_archive(server, tmp_path):
    def fetch_and_read(content=ARCHIVE, sha256=None):
        server.files["birds.zip"] = content
        download = Download(server.url, "birds.zip", 1, sha256, ("birds",))
        downloads.fetch_missing([download], tmp_path / "data", None)
        return (tmp_path / "data/birds/owl.txt").read_text()

    return fetch_and_read


@pytest.mark.parametrize("fault, content, sha256, cause", [
    (500, ARCHIVE, None, "500"),
    ("web page", ARCHIVE, None, "a web page"),
    (None, ARCHIVE, "0" * 64, "checksum is wrong"),
    (None, ARCHIVE[:-30], None, "not a complete archive"),
    (None, ARCHIVE.replace(b"hoothoot", b"hoottoot"), None, "not a complete archive"),
    (None, create_zip({"fish/cod.txt": ""}), None, "does not contain birds"),
    (None, create_zip({"birds/a": "", "../escaped": ""}), None, "points outside"),
    (None, create_tar({"birds/a": "", "birds/../../escaped": ""}), None, "points outside"),
], ids=range(8))  # fmt: skip
def test_failure_names_its_cause_and_leaves_no_file(
    server, fetch_archive, tmp_path, fault, content, sha256, cause
):
    server.faults += [fault] * (3 if fault == 500 else 1)
    with pytest.raises(OSError, match=f"{cause}.*Put birds.zip in .* manually"):
        fetch_archive(content, sha256)
    assert {path.name for path in tmp_path.rglob("*")} <= {"data", ".lock"}
    assert fetch_archive() == CONTENT


def test_archive_above_the_size_limit_is_refused(fetch_archive, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(OSError, match="above the limit"):
        fetch_archive()


def test_existing_archive_is_unpacked_and_kept(server, fetch_archive, tmp_path):
    write_files(tmp_path, {"data/birds.zip": ARCHIVE})
    assert (fetch_archive(), server.requests) == (CONTENT, [])
    assert (tmp_path / "data/birds.zip").exists()


@pytest.mark.parametrize("faults, offsets", [
    (["truncated"], [0, HALF]),
    (["truncated", "no ranges"], [0, 0]),
    (["truncated", 400], [0, HALF, 0]),
    ([500, 500, "truncated", 500], [0, 0, 0, HALF, HALF]),
])  # fmt: skip
def test_download_resumes_after_transient_failures(server, fetch_archive, faults, offsets):
    server.faults += faults
    assert fetch_archive(sha256=hashlib.sha256(ARCHIVE).hexdigest()) == fetch_archive() == CONTENT
    assert [offset for _, offset in server.requests] == offsets


def test_retries_end_after_the_last_delay(server, fetch_archive, monkeypatch):
    delays = []
    monkeypatch.setattr(downloads, "RETRY_DELAYS", (1, 3))
    monkeypatch.setattr(downloads.time, "sleep", delays.append)
    server.faults += [500] * 9
    with pytest.raises(OSError, match="500"):
        fetch_archive()
    assert delays == [1, 3]


def test_directory_serves_as_a_mirror(tmp_path):
    mirror = write_files(tmp_path / "my mirror", {"birds.zip": ARCHIVE}).as_uri()
    write_files(tmp_path, {"data/birds.zip.part": ARCHIVE[:9]})
    downloads.fetch_missing(
        [Download("", "birds.zip", members=("birds",))], tmp_path / "data", mirror
    )
    assert (tmp_path / "data/birds/owl.txt").read_text() == CONTENT
    with pytest.raises(OSError, match="No such file.*manually"):
        downloads.fetch_missing([Download("", "fish.zip", members=("fish",))], tmp_path, mirror)


@pytest.mark.parametrize("scheme", ["http", "file"])
def test_list_absent_from_the_mirror_comes_from_the_publisher(server, tmp_path, scheme):
    mirror = f"{server.url}/mirror" if scheme == "http" else (tmp_path / "mirror").as_uri()
    server.files["list.txt"] = b"rows"
    download = Download(server.url, "list.txt", sha256=hashlib.sha256(b"rows").hexdigest())
    with pytest.raises(OSError, match="checksum is wrong"):
        downloads.fetch_missing([download._replace(sha256="0")], tmp_path, mirror)
    downloads.fetch_missing([download], tmp_path, mirror)
    assert (tmp_path / "list.txt").read_text() == "rows"


def test_file_system_without_locks_is_usable(fetch_archive, monkeypatch):
    def refuse_lock(lock):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "_acquire", refuse_lock)
    assert fetch_archive() == CONTENT
