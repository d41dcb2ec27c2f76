"""Atomic writes, and checksummed files of tensors and results that hold no pickled code."""

import errno
import glob
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from din_cocoa.utils.errors import InputError

FORMAT = 3  # of models, checkpoints and results
UNSUPPORTED_LOCK_ERRORS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
Header = dict[str, Any]


def expand_path(text: str | Path) -> Path:
    """Expand a leading ~ that no shell expanded. Unlike Path.expanduser, accept ~draft.jpg."""
    return Path(os.path.expanduser(text))


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock at `path`, where the file system supports locks."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path))
        except (NotImplementedError, OSError) as error:
            if getattr(error, "errno", errno.ENOSYS) not in UNSUPPORTED_LOCK_ERRORS:
                raise
        yield


@contextmanager
def lock_for_update(path: Path) -> Iterator[None]:
    """Serialize read-modify-write updates of `path` across processes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_file(path.with_name(f".{path.name}.lock")):
        yield


def remove_partial_writes(path: Path) -> None:
    """Remove what killed writes left behind. A write in progress holds its lock."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        with suppress(OSError, NotImplementedError):
            if partial.is_file():
                partial.unlink()
            else:
                with FileLock(partial / "lock", timeout=0):
                    shutil.rmtree(partial)


@contextmanager
def write_atomically(path: Path, mode_source: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_writes(path)
        with (
            tempfile.TemporaryDirectory(".part", f".{path.name}.", path.parent) as directory,
            lock_file(Path(directory, "lock")),
        ):
            temporary = Path(directory, f"new{path.suffix}")
            temporary.touch()
            mode = (mode_source or (path if path.exists() else temporary)).stat().st_mode
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)  # safetensors creates files with mode 0600
            temporary.replace(path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"cannot write {path}: {reason}") from error


def check_format(path: Path, header: Header) -> Header:
    if header["format"] > FORMAT:
        raise InputError(f"{path} has format {header['format']}, which needs a newer din-cocoa")
    return header


def compute_checksum(tensors: dict[str, Tensor], header: Header | None = None) -> int:
    """The CRC-32 of the tensors' values and, with `header`, of it and their names and shapes."""
    total = 0
    if header:
        layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
        total = zlib.crc32(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def save_tensors(path: Path, tensors: dict[str, Tensor], **header: Any) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header["format"] = FORMAT
    header["crc32"] = compute_checksum(tensors, header)
    with write_atomically(path) as temporary:
        save_file(tensors, temporary, {"din-cocoa": json.dumps(header)})


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors that a malformed file causes into one InputError."""
    errors = (SafetensorError, LookupError, AttributeError, TypeError, RuntimeError, UnicodeError)
    try:
        yield
    except (*errors, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged, or was not written by din-cocoa") from error


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Header]:
    with translate_read_errors(path), safe_open(path, "pt") as file:
        header = check_format(path, json.loads(file.metadata()["din-cocoa"]))
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        stored = header.pop("crc32")
        if stored != compute_checksum(tensors, header) and stored != compute_checksum(tensors):
            raise InputError(f"{path} is damaged: its checksum does not match")
    return tensors, header


def strip_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def save_result(path: Path, result: Header) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps({"format": FORMAT} | result, indent=1, allow_nan=False))


def load_result(path: Path) -> Header:
    with translate_read_errors(path):
        return check_format(path, json.loads(path.read_bytes()))
