"""The commands for researchers: experiments, report and speed."""

import argparse
import os
from collections.abc import Sequence
from functools import partial

from din_cocoa import datasets, methods
from din_cocoa.cli.arguments import (
    BACKBONE_HELP,
    ArgumentParser,
    add_setting_flags,
    add_shared_flags,
    create_runtime_config,
    make_choice_parser,
    make_list_parser,
    make_value_parser,
    parse_count,
)
from din_cocoa.cli.sweep_output import run_sweep
from din_cocoa.config import SETTINGS, RuntimeConfig, TextFile, validate_choice
from din_cocoa.experiments import planning
from din_cocoa.inputs.label_table import read_text
from din_cocoa.utils.errors import InputError
from din_cocoa.utils.serialization import expand_path

USAGE = "%(prog)s DATA [TARGET] [flags]\n       %(prog)s COMMAND ... [--help]"
DESCRIPTION = """An experiment trains on the other domains of DATA, and scores on TARGET.
TARGET, --method, --seed, --class-seed, --backbone, --vectors and every setting take lists,
as in 0,1,2. The settings' defaults are those of the fast recipe."""
VECTORS = ("clip", "word2vec", "attributes")


def describe_data_choices() -> str:
    return f"{', '.join(datasets.DATA)}, a directory of domain/class/image, or a CSV table"


def parse_data(command_names: Sequence[str], text: str) -> str:
    """A registered data set's name, or the absolute path of a user's data."""
    if text in datasets.DATA:
        return text
    if not text or not os.path.exists(expand_path(text)):
        raise argparse.ArgumentTypeError(
            f"unknown command or data set {text!r}: choose from {describe_data_choices()}; "
            f"or start with a command: {', '.join(command_names)}"
        )
    return os.path.abspath(expand_path(text))


def read_text_file(name: str) -> TextFile:
    try:
        return TextFile(expand_path(name), read_text(expand_path(name)))
    except InputError as error:  # argparse would replace a ValueError's message
        raise argparse.ArgumentTypeError(error) from error


def create_experiment_parser(
    commands_help: str = "", command_names: Sequence[str] = ()
) -> ArgumentParser:
    parser = ArgumentParser(
        "din-cocoa",
        USAGE,
        f"{commands_help.replace('%', '%%')}\n{DESCRIPTION}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    method_names = list(methods.CONTINUAL | methods.STAGED)
    parse_methods = make_list_parser(make_choice_parser(method_names))
    parse_vectors = make_list_parser(make_choice_parser(VECTORS))
    parse_seeds = make_list_parser(make_value_parser(int))
    parse_name = partial(parse_data, command_names)
    add = parser.add_argument
    add("name", metavar="DATA", type=parse_name, help=describe_data_choices())
    add("target", nargs="?", help="the domain to hold out, or all")
    add("--method", type=parse_methods, default=["din"], help=", ".join(method_names))
    add("--recipe", choices=("fast", "paper"), help="paper for the papers' data on CUDA, else fast")
    add("--setting", type=make_choice_parser(SETTINGS), help=", ".join(SETTINGS))
    add("--backbone", type=make_list_parser(str), default=[None], help=BACKBONE_HELP)
    add("--vectors", type=parse_vectors, default=[None], help=", ".join(VECTORS))
    add("--tasks", type=parse_count, help="the number of continual tasks")
    add("--seed", type=parse_seeds, default=[0], help="of training, and of --limit's sample")
    add("--class-seed", type=parse_seeds, default=[0], help="of the class order")
    add("--non-uniform", action="store_true", help="omit one source domain from each task")
    add("--severity", type=int, choices=range(1, 6), default=5, help="of cub-c's corruptions")
    add("--limit", type=parse_count, help="maximum training images of each class and domain")
    add("--validate", action="store_true", help="score on held-out source data, not on the target")
    add("--adapt", action="store_true", help="also score the read-out with the unlabelled target")
    add_shared_flags(parser, "--layout")
    add_file = partial(add, type=read_text_file, metavar="FILE")
    add_file("--class-names", help="rows of a directory name and a class name")
    add_file("--templates", help="one prompt on each line, with {} for the class name")
    add_file("--task-classes", help="one task on each line; in zsl and zsldg, the last is unseen")
    add("--data", type=expand_path, help="the directory of the data set's unpacked files")
    add("--mirror", help="another URL for the data set's files")
    add("--out", type=expand_path, default=RuntimeConfig.out, help="directory for results")
    add_shared_flags(parser, "--device", "--precision", "--cache", "--cache-gb")
    compile_help = "use torch.compile for whole networks; by default on CUDA"
    add("--compile", type=make_value_parser(bool), metavar="yes|no", help=compile_help)
    registered = [*methods.CONTINUAL.items(), *methods.STAGED.items()]
    setting_names = add_setting_flags(parser, [(name, method.fast) for name, method in registered])
    parser.set_defaults(handler=run_experiments, setting_names=setting_names)
    return parser


def run_experiments(arguments: argparse.Namespace) -> None:
    run_sweep(planning.plan_runs(arguments), create_runtime_config(arguments))


def run_report(arguments: argparse.Namespace) -> None:
    from din_cocoa.reporting import report  # matplotlib is slow to import

    results = report.load_results(arguments.runs)
    directory = arguments.runs / "report"
    print(report.write_tables(results, directory), flush=True)
    report.write_plots(results, directory)
    print(f"tables and plots are in {directory}")


def run_speed(arguments: argparse.Namespace) -> None:
    from din_cocoa.cli import benchmark  # it needs the optional peers

    for job in arguments.only or ():
        validate_choice("job for --only", job, benchmark.JOBS)
    runtime = create_runtime_config(arguments)
    benchmark.compare_with_peers(arguments.folder, arguments.only, runtime, arguments.backbone)


def add_commands(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("report", help="write tables and plots into RUNS/report")
    parser.add_argument(
        "runs", type=expand_path, nargs="?", default=RuntimeConfig.out, help="a directory of runs"
    )
    parser.set_defaults(handler=run_report)

    parser = subparsers.add_parser("speed", help="time the main jobs beside their peers")
    parser.add_argument("folder", type=expand_path, nargs="?", help="images; by default the demo's")
    parser.add_argument("--only", type=make_list_parser(str), help="a list of jobs to time")
    parser.add_argument("--backbone", type=make_list_parser(str), help="a list of backbones")
    add_shared_flags(parser, "--device", "--cache", "--cache-gb")
    parser.set_defaults(handler=run_speed)
