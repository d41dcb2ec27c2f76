"""The description of one run, and of the machine that executes it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from din_cocoa.cache import DEFAULT_DIRECTORY, DEFAULT_GIGABYTES
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

SETTINGS = ("continual", "zsldg", "zsl", "dg")
ZERO_SHOT_SETTINGS = ("zsldg", "zsl")  # the settings that score unseen classes


class TextFile(NamedTuple):
    """A flag's file, read once for all the runs of a command."""

    path: Path
    text: str


@dataclass(frozen=True)
class Run:
    """What determines a result, apart from images and code. None selects the default."""

    data: str
    target: str
    method: str = "din"
    setting: str = "continual"
    recipe: str | None = None
    backbone: str | None = None
    vectors: str | None = None
    tasks: int | None = None
    seed: int = 0
    class_seed: int = 0
    non_uniform: bool = False
    severity: int = 5
    limit: int | None = None
    validate: bool = False
    adapt: bool = False
    precision: str = "auto"
    layout: int | None = None  # the level of a directory's classes, counted from 1
    class_names: TextFile | None = None
    templates: TextFile | None = None
    task_classes: TextFile | None = None
    changes: dict[str, Any] = field(default_factory=dict)  # overrides of the method's settings


@dataclass(frozen=True)
class RuntimeConfig:
    """Options that do not change a result."""

    out: Path = Path("runs")
    cache: Path = serialization.expand_path(DEFAULT_DIRECTORY)
    cache_gb: float = DEFAULT_GIGABYTES
    data: Path | None = None
    mirror: str | None = None
    device: str | None = None
    compile: bool | None = None  # by default, on CUDA


def validate_choice(kind: str, value: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"unknown {kind} {value!r}: choose from {', '.join(choices)}")
    return value


def get_setting_names(settings: Any) -> list[str]:
    """The fields of a method's settings that are command-line flags."""
    return [field.name for field in fields(settings) if field.name != "seed"]


def format_flag(setting_name: str) -> str:
    return f"--{setting_name.replace('_', '-')}"


def format_value(value: Any) -> str:
    """A setting's value as the command line spells it."""
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)
