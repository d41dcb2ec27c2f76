"""Download, verify and unpack a data set's files. A partial file never has its final name."""

import hashlib
import http.client
import logging
import shutil
import tarfile
import time
import urllib.request
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from urllib.error import HTTPError, URLError

from tqdm import tqdm

from din_cocoa.utils.errors import InputError
from din_cocoa.utils.serialization import lock_file

logger = logging.getLogger(__name__)
MAX_UNPACKED_BYTES = 100 * 10**9  # of one archive
RETRY_DELAYS = (1, 3, 10, 30, 60)  # seconds, after consecutive attempts without progress
MAX_ATTEMPTS = 100
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
NOT_FOUND_STATUS_CODES = (403, 404, 410)  # object stores answer 403 for an absent key


class Download(NamedTuple):
    base_url: str  # the publisher's, which a mirror replaces
    path: str
    size: int | None = None
    sha256: str | None = None
    members: tuple[str, ...] = ()  # what to extract from an archive; the last marks it complete
    url_path: str | None = None  # under `base_url`, where that is not `path`

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def resume_download(url: str, part_file: Path) -> None:
    """Continue from the end of `part_file`, if the server supports ranges."""
    offset = get_file_size(part_file)
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except HTTPError as error:
        if offset and error.code == 416:  # already complete
            return
        if offset and error.code in (400, 501):  # iWildCam's host rejects ranges
            part_file.unlink()
            return resume_download(url, part_file)
        raise
    with response:
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page")
        offset = offset if response.status == 206 else 0
        length = response.headers["Content-Length"]
        size = offset + int(length) if length else None
        bar = tqdm(
            None, part_file.stem, size, initial=offset, unit="B", unit_scale=True, disable=None
        )
        with part_file.open("ab" if offset else "wb") as file, bar:
            while chunk := response.read(1 << 20):
                bar.update(file.write(chunk))
    if size is not None and get_file_size(part_file) != size:
        raise ConnectionError("the connection closed early; the same command resumes it")


def is_transient(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code in TRANSIENT_STATUS_CODES
    is_network = isinstance(error, ConnectionError | TimeoutError | http.client.HTTPException)
    reason = getattr(error, "reason", None)  # of a URLError or an SSLError
    return is_network or (reason is not None and not isinstance(reason, str | FileNotFoundError))


def is_not_found(error: URLError) -> bool:
    if isinstance(error, HTTPError):
        return error.code in NOT_FOUND_STATUS_CODES
    return isinstance(error.reason, FileNotFoundError)


def download_with_retries(url: str, part_file: Path) -> None:
    largest_size = get_file_size(part_file)
    failure_count = 0
    for _ in range(MAX_ATTEMPTS):
        try:
            return resume_download(url, part_file)
        except (OSError, http.client.HTTPException) as error:
            if get_file_size(part_file) > largest_size:
                largest_size = get_file_size(part_file)
                failure_count = 0
            if failure_count == len(RETRY_DELAYS) or not is_transient(error):
                raise
            delay = RETRY_DELAYS[failure_count]
            logger.warning("%s: %s; retrying in %d s", part_file.stem, error, delay)
            time.sleep(delay)
            failure_count += 1
    resume_download(url, part_file)


def check_members(members: Sequence[tuple[str, int]], directory: Path) -> None:
    """`members` are the names and unpacked sizes of an archive's entries."""
    for name, _ in members:
        path = PureWindowsPath(name)  # it parses both separators
        if path.anchor or ".." in path.parts:
            raise InputError(f"its member {name!r} points outside the directory")
    size = sum(size for _, size in members)
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"it unpacks to {size / 1e9:.0f} GB, above the limit of {MAX_UNPACKED_BYTES / 1e9:.0f}"
        )
    if size > shutil.disk_usage(directory).free:
        raise OSError(f"it unpacks to {size / 1e9:.1f} GB, and the disk has less free")


def extract_archive(archive: Path, directory: Path) -> None:
    show_progress = partial(tqdm, leave=False, disable=None, delay=1)
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            sizes = [(member.name, member.size) for member in show_progress(tar, "checking")]
            check_members(sizes, directory.parent)
            tar.extractall(directory, show_progress(tar.getmembers(), "unpacking"), filter="data")
    else:
        with zipfile.ZipFile(archive) as zip_file:
            sizes = [(member.filename, member.file_size) for member in zip_file.infolist()]
            check_members(sizes, directory.parent)
            zip_file.extractall(directory, show_progress(zip_file.namelist(), "unpacking"))


def unpack_archive(archive: Path, directory: Path, members: Sequence[str]) -> None:
    """Move `members` from the archive into `directory`, out of up to two wrapping directories."""
    temporary = directory / ".unpacking"
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        extract_archive(archive, temporary)
        patterns = ("*/" * depth + members[-1] for depth in range(3))
        roots = (path.parent for pattern in patterns for path in temporary.glob(pattern))
        root = next((r for r in roots if all((r / name).exists() for name in members)), None)
        if root is None:
            raise InputError(f"it does not contain {', '.join(members)}")
        for name in members:
            if not (directory / name).exists():
                (root / name).rename(directory / name)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"it is not a complete archive ({error})") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def fetch_download(download: Download, directory: Path, mirror: str | None) -> None:
    url = f"{download.base_url}/{download.url_path or download.path}"
    if mirror:
        url = f"{mirror.rstrip('/')}/{download.path}"
    part_file = directory / f"{download.name}.part"
    file = directory / download.name
    try:
        if download.members and file.exists():  # the user put the archive there
            return unpack_archive(file, directory, download.members)
        download_with_retries(url, part_file)
        if download.sha256 and compute_sha256(part_file) != download.sha256:
            if not mirror:
                raise InputError("its checksum is wrong")
            logger.warning("the mirror's %s differs from the publisher's", download.name)
        if download.members:
            unpack_archive(part_file, directory, download.members)
            part_file.unlink()
        else:
            part_file.rename(file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if mirror and not download.members and isinstance(error, URLError) and is_not_found(error):
            return fetch_download(download, directory, None)  # the mirror has only the archives
        if isinstance(error, ValueError):  # invalid, not merely incomplete
            part_file.unlink(missing_ok=True)
        raise OSError(
            f"cannot get {file if file.exists() else url}: {error}. "
            f"Put {download.name} in {directory} manually, or use --data or --mirror."
        ) from error


def find_missing(downloads: Iterable[Download], directory: Path) -> list[Download]:
    return [d for d in downloads if not (directory / (d.members or [d.name])[-1]).exists()]


def fetch_missing(downloads: Sequence[Download], directory: Path, mirror: str | None) -> None:
    """Fetch what `directory` lacks. Existing files are used unchanged, and may be read-only."""
    if find_missing(downloads, directory):
        directory.mkdir(parents=True, exist_ok=True)
        with lock_file(directory / ".lock"):
            for download in find_missing(downloads, directory):
                fetch_download(download, directory, mirror)
