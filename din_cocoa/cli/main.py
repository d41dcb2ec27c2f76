"""The entry point: select a command, configure logging, and report expected errors in one line."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from tqdm import tqdm

from din_cocoa.cli import classifier_commands, experiment_commands
from din_cocoa.cli.arguments import ArgumentParser
from din_cocoa.encoders import cpu_kernels
from din_cocoa.utils.errors import EXPECTED_ERRORS


def create_command_parser() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """The parser that lists the commands, and each command's parser by name."""
    parser = ArgumentParser("din-cocoa", argparse.SUPPRESS, add_help=False)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND ...", prog="din-cocoa")
    classifier_commands.add_commands(subparsers)
    experiment_commands.add_commands(subparsers)
    return parser, subparsers.choices


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Without a command word, the arguments describe an experiment."""
    root_parser, commands = create_command_parser()
    if argv[0] in commands:  # the root parser would not allow flags between positionals
        return commands[argv[0]].parse_intermixed_args(argv[1:])
    parser = experiment_commands.create_experiment_parser(root_parser.format_help(), list(commands))
    return parser.parse_intermixed_args(argv)


class ConsoleHandler(logging.Handler):
    """Plain lines on stderr, above any progress bar. A sweep repeats warnings; they show once."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.warnings:
            tqdm.write(message, sys.stderr)
        if record.levelno == logging.WARNING:
            self.warnings.add(message)


def main(argv: Sequence[str] | None = None) -> int:
    argv = (sys.argv[1:] if argv is None else argv) or ["--help"]
    cpu_kernels.configure_allocator()
    package_logger = logging.getLogger("din_cocoa")
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(console_handler := ConsoleHandler())
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs every retry twice
    warnings.filterwarnings("ignore", module="PIL")  # metadata and size warnings; errors raise
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside its encoding
    try:
        arguments = parse_arguments(argv)
        arguments.handler(arguments)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except EXPECTED_ERRORS as error:
        print("error:", *(str(error) or repr(error)).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted: run the same command to resume", file=sys.stderr)
        return 130
    finally:
        package_logger.removeHandler(console_handler)
    return 0
