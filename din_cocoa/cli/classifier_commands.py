"""The commands for users' own photos: learn, predict, evaluate, info, forget, rename, undo."""

import argparse
import itertools
from typing import Any

from din_cocoa.cache import Cache
from din_cocoa.classifier import evaluation, forgetting, inference, training
from din_cocoa.cli import predictions
from din_cocoa.cli.arguments import BACKBONE_HELP, add_shared_flags, parse_count
from din_cocoa.utils.serialization import expand_path

ANY_MODEL_HELP = "a file from learn, a finished run's directory, or a backbone for zero-shot labels"
BOXES_HELP = "MegaDetector's or SpeciesNet's JSON: crop each frame to its animal"
MOVED_BACKBONE_HELP = "the new path of the model's weights, if they have moved"


def get_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for a function whose parameters are named as the flags are."""
    keywords = {name: value for name, value in vars(arguments).items() if name != "handler"}
    keywords["cache"] = Cache(keywords["cache"], keywords.pop("cache_gb"))
    return keywords


def run_learn(arguments: argparse.Namespace) -> None:
    print(training.learn(**get_keywords(arguments)))


def run_predict(arguments: argparse.Namespace) -> None:
    predictions.check_destinations(arguments.csv, arguments.events)
    files = inference.list_files(arguments.paths)
    keywords = get_keywords(arguments)
    names = ("model", "classes", "device", "backbone", "cache", "precision")
    classifier = inference.Classifier(**{name: keywords[name] for name in names})
    frames = classifier.classify_files(files, arguments.adapt, arguments.top, arguments.boxes)
    frames, event_frames = itertools.tee(frames) if arguments.events else (frames, iter(()))
    predictions.write_frames(frames, arguments.csv, min(arguments.top, len(classifier.candidates)))
    if arguments.events:
        predictions.write_events(classifier.summarize_events(list(event_frames)), arguments.events)


def run_evaluate(arguments: argparse.Namespace) -> None:
    print(evaluation.evaluate(**get_keywords(arguments)))


def run_info(arguments: argparse.Namespace) -> None:
    print(evaluation.info(arguments.model))


def run_forget(arguments: argparse.Namespace) -> None:
    print(f"forgot {forgetting.forget(**get_keywords(arguments))} photos")


def run_rename(arguments: argparse.Namespace) -> None:
    old, new, is_merged = training.rename(**get_keywords(arguments))
    print(f"merged {old} into {new}" if is_merged else f"renamed {old} to {new}")


def run_undo(arguments: argparse.Namespace) -> None:
    training.undo(arguments.model)
    print(f"restored the previous version of {arguments.model}; undo again to redo the change")


def add_inference_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--classes", type=expand_path, help="a file of candidate class names")
    parser.add_argument("--boxes", type=expand_path, help=BOXES_HELP)
    parser.add_argument("--adapt", action="store_true", help="adapt to the images of one site")
    parser.add_argument("--backbone", help=MOVED_BACKBONE_HELP)
    add_shared_flags(parser, "--device", "--precision", "--cache", "--cache-gb")


def add_commands(subparsers: argparse._SubParsersAction) -> None:
    """Each command sets `handler`, which main calls with the parsed arguments."""
    parser = subparsers.add_parser("learn", help="create MODEL, or add FOLDER's images to it")
    parser.add_argument("model", help="the model file")
    parser.add_argument(
        "folder", help="class directories at any one level, or a CSV of path and class"
    )
    parser.add_argument("--backbone", help=f"{BACKBONE_HELP}. For a new model: {training.BACKBONE}")
    parser.add_argument("--boxes", type=expand_path, help=BOXES_HELP)
    parser.add_argument("--force", action="store_true", help="relabel even a whole class's photos")
    add_shared_flags(parser, "--layout", "--device", "--precision", "--cache", "--cache-gb")
    parser.set_defaults(handler=run_learn)

    parser = subparsers.add_parser("predict", help="label files and directories")
    parser.add_argument("model", help=ANY_MODEL_HELP)
    parser.add_argument("paths", nargs="+", help="images, and directories of images")
    parser.add_argument("--csv", type=expand_path, help="write this file instead of printing")
    parser.add_argument("--events", type=expand_path, help="also write a CSV row for each event")
    parser.add_argument("--top", type=parse_count, default=3, help="classes for each image")
    add_inference_flags(parser)
    parser.set_defaults(handler=run_predict)

    parser = subparsers.add_parser("evaluate", help="score MODEL on labelled images")
    parser.add_argument("model", help=ANY_MODEL_HELP)
    parser.add_argument("folder", help="a directory or a CSV, as for learn")
    add_shared_flags(parser, "--layout")
    add_inference_flags(parser)
    parser.set_defaults(handler=run_evaluate)

    parser = subparsers.add_parser("info", help="show MODEL's classes and estimated accuracy")
    parser.add_argument("model", help="a file from learn, or a finished run's directory")
    parser.set_defaults(handler=run_info)

    parser = subparsers.add_parser("forget", help="remove classes or photos from MODEL")
    parser.add_argument("model", help="a file from learn")
    parser.add_argument("what", nargs="+", help="classes, photos or directories of photos")
    parser.add_argument("--backbone", help=MOVED_BACKBONE_HELP)
    add_shared_flags(parser, "--cache", "--cache-gb")
    parser.set_defaults(handler=run_forget)

    parser = subparsers.add_parser("rename", help="rename a class of MODEL, or merge two")
    parser.add_argument("model", help="a file from learn")
    parser.add_argument("old", help="a class of the model")
    parser.add_argument("new", help="its new name, or another class")
    parser.add_argument("--backbone", help=MOVED_BACKBONE_HELP)
    add_shared_flags(parser, "--cache", "--cache-gb")
    parser.set_defaults(handler=run_rename)

    parser = subparsers.add_parser("undo", help="restore MODEL as it was before its last change")
    parser.add_argument("model", help="a file from learn")
    parser.set_defaults(handler=run_undo)
