"""Argument types, the flags that commands share, and flags generated from methods' settings."""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from din_cocoa.config import RuntimeConfig, format_flag, format_value, get_setting_names
from din_cocoa.encoders import backbones
from din_cocoa.utils import devices
from din_cocoa.utils.errors import InputError
from din_cocoa.utils.serialization import expand_path

BOOLEANS = {"yes": True, "no": False, "true": True, "false": False}
MAX_NUMBER = 2**31
BACKBONE_HELP = (
    f"{', '.join(backbones.NAMES)}, hf-hub:ORG/NAME or a directory; "
    "append +dinov2-small or +dinov2-base for a second encoder"
)
ValueParser = Callable[[str], Any]


class ArgumentParser(argparse.ArgumentParser):
    """Raises InputError instead of exiting, and appends each default to its flag's help."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["allow_abbrev"] = False
        super().__init__(*args, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        default = options.get("default")
        default = default[0] if isinstance(default, list) else default
        if default not in (None, argparse.SUPPRESS):
            options["help"] = options.get("help", "") + f" (default: {default})".replace("%", "%%")
        if not names[0].startswith("-"):
            options.setdefault("metavar", names[0].upper())
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            flags = (flag for flag in self._option_string_actions if flag.startswith("--"))
            message += f": choose from {' '.join(flags)}"
        raise InputError(message)


def parse_number(number_type: type, minimum: float, text: str) -> Any:
    try:
        value = number_type(text)
    except ValueError:
        value = math.nan
    if not minimum <= value < MAX_NUMBER:
        expected = "an integer" if number_type is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected} from {minimum} to 2e9")
    return value


def parse_choice(choices: Mapping[str, Any], text: str) -> Any:
    if text not in choices:
        raise argparse.ArgumentTypeError(
            f"unknown value {text!r}: choose from {', '.join(choices)}"
        )
    return choices[text]


def make_choice_parser(values: Iterable[Any]) -> ValueParser:
    return partial(parse_choice, {str(value): value for value in values})


def make_value_parser(annotation: Any, minimum: float = 0) -> ValueParser:
    """A parser for a type annotation. Any other type is called with the text."""
    if get_origin(annotation) in (Union, UnionType):
        member = next(member for member in get_args(annotation) if member is not NoneType)
        return make_value_parser(member, minimum)
    if get_origin(annotation) is Literal:
        return make_choice_parser(get_args(annotation))
    if annotation is bool:
        return partial(parse_choice, BOOLEANS)
    return partial(parse_number, annotation, minimum) if annotation in (int, float) else annotation


def make_list_parser(parse_value: ValueParser) -> ValueParser:
    """A parser of comma-separated values, which drops duplicates."""

    def parse_list(text: str) -> list[Any]:
        return list(dict.fromkeys(parse_value(part.strip()) for part in text.split(",")))

    return parse_list


parse_count = make_value_parser(int, minimum=1)
SHARED_FLAGS: dict[str, dict[str, Any]] = {
    "--device": {"help": "cpu, cuda or cuda:1; by default CUDA if it is available"},
    "--precision": {
        "choices": devices.PRECISIONS,
        "default": "auto",
        "help": "auto is mixed on CUDA; on a CPU, fp32 for experiments and int8 for own models",
    },
    "--cache": {
        "type": expand_path,
        "default": RuntimeConfig.cache,
        "help": "directory for downloads and features",
    },
    "--cache-gb": {
        "type": make_value_parser(float),
        "default": RuntimeConfig.cache_gb,
        "help": "size limit of the cached features and pixels",
    },
    "--layout": {"help": "the level of the class directories: class or 1, domain or 2, 3..."},
}


def add_shared_flags(parser: argparse.ArgumentParser, *flags: str) -> None:
    for flag in flags:
        parser.add_argument(flag, **SHARED_FLAGS[flag])


def create_runtime_config(arguments: argparse.Namespace) -> RuntimeConfig:
    names = [field.name for field in fields(RuntimeConfig) if field.name in arguments]
    return RuntimeConfig(**{name: getattr(arguments, name) for name in names})


def format_defaults(name: str, method_settings: Sequence[tuple[str, Any]]) -> str:
    """A setting's default in each method, as in "60 (din, ewc), 15 (cnzsl)"."""
    methods_by_value: dict[str, dict[str, None]] = {}
    for method, settings in method_settings:
        methods_by_value.setdefault(format_value(getattr(settings, name)), {})[method] = None
    return ", ".join(f"{value} ({', '.join(names)})" for value, names in methods_by_value.items())


def add_setting_flags(
    parser: argparse.ArgumentParser, method_settings: Sequence[tuple[str, Any]]
) -> list[str]:
    """Add a flag for each settings field, grouped by the methods that have it. Returns the names.

    A field may be Annotated with its help text, and then with its minimum value.
    """
    owners: dict[str, list[tuple[str, Any]]] = {}
    for method, settings in method_settings:
        for name in get_setting_names(settings):
            owners.setdefault(name, []).append((method, settings))

    groups = {}
    for name, pairs in owners.items():
        title = f"settings of {', '.join(dict.fromkeys(method for method, _ in pairs))}"
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        hint = get_type_hints(type(pairs[0][1]), include_extras=True)[name]
        is_annotated = get_origin(hint) is Annotated
        annotation, description, *minimum = get_args(hint) if is_annotated else (hint, "default")
        metavar = {bool: "yes|no", int: "N"}.get(annotation, "X")
        if get_origin(annotation) is Literal:
            metavar = "|".join(map(str, get_args(annotation)))
        groups[title].add_argument(
            format_flag(name),
            type=make_list_parser(make_value_parser(annotation, *minimum)),
            metavar=metavar,
            help=f"{description}: {format_defaults(name, pairs)}".replace("%", "%%"),
        )
    return list(owners)
