"""A run's saved state, with its scores and its training time so far."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from din_cocoa.utils import distributed, serialization
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, path: Path, get_encoding_seconds: Callable[[], float]) -> None:
        self.path = path
        self.get_encoding_seconds = get_encoding_seconds
        self.start_time = time.monotonic() - get_encoding_seconds()
        self.scores: dict[str, Any] = {}

    @property
    def seconds(self) -> float:
        """Without the time spent extracting frozen features."""
        return time.monotonic() - self.get_encoding_seconds() - self.start_time

    def load(self, path: Path | None = None) -> dict[str, Tensor]:
        """The saved state. It is empty if the file is absent or damaged."""
        try:
            state, header = serialization.load_tensors(path or self.path)
        except FileNotFoundError:
            return {}
        except InputError as error:
            logger.warning("%s; restarting the run", error)
            return {}
        self.start_time -= header["seconds"]
        self.scores.update(header["notes"])
        return state

    def save(self, state: dict[str, Tensor], path: Path | None = None) -> None:
        if distributed.is_main_process():
            header: Any = {"seconds": self.seconds, "notes": self.scores}
            serialization.save_tensors(path or self.path, state, **header)
