"""Expand an experiment's arguments into runs: every combination of their lists."""

import argparse
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from din_cocoa import class_level, datasets, methods
from din_cocoa.cache import Cache
from din_cocoa.config import Run, format_flag, get_setting_names, validate_choice
from din_cocoa.encoders import backbones, weights
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.inputs import directory_layout, experiment_files, image_directory
from din_cocoa.sources import folders
from din_cocoa.utils import devices
from din_cocoa.utils.errors import InputError

SCALAR_FIELDS = (
    *("recipe", "tasks", "non_uniform", "severity", "limit", "validate", "adapt", "precision"),
    *("class_names", "templates", "task_classes"),
)
LIST_FIELDS = ("backbone", "target", "class_seed", "seed", "vectors", "method")


def choose_setting(data: str, method_names: Sequence[str], setting: str | None) -> str:
    """Continual if every method supports it, unless the data set prefers another setting."""
    dataset = datasets.get_dataset(data)
    can_be_continual = all(name in methods.CONTINUAL for name in method_names)
    can_be_staged = all(name in methods.STAGED for name in method_names)
    if setting is None:
        is_staged = not can_be_continual or (can_be_staged and dataset.prefers_setting)
        setting = dataset.setting if is_staged else "continual"
    if not dataset.has_images and setting != "zsl":
        raise InputError(
            f"data set {data!r} contains only features and requires --setting zsl, with a method "
            f"such as cocoa; got {setting!r}"
        )
    for name in method_names:
        validate_choice(f"{setting} method", name, methods.get_registry(setting))
    return setting


def choose_layout(run: Run, arguments: argparse.Namespace) -> int | None:
    """The class level of a directory, if --layout gives it or only its images can tell."""
    layout = directory_layout.parse_layout(arguments.layout)
    is_directory = run.data not in datasets.DATA and os.path.isdir(run.data)
    if layout and not is_directory:
        raise InputError(f"--layout applies only to a directory of your own, not to {run.data}")
    if layout or not is_directory:
        return layout
    root = Path(run.data)
    files = image_directory.find_labelled_images(root)
    paths = [image_directory.get_parent_names(file, root) for file in files]
    if len(levels := folders.find_class_levels(paths, run)) == 1:
        return None

    level = None
    if levels:
        name = weights.resolve_backbone_name(arguments.backbone[0] or "RN50")
        backbone = backbones.Backbone(name, devices.select_device(arguments.device))
        if backbone.has_text_encoder:
            extractor = FeatureExtractor(backbone, Cache(arguments.cache, arguments.cache_gb))
            level = class_level.select_level(root, files, levels, extractor)
    if level and len(depths := {depth for depth in level if depth is not None}) == 1:
        return depths.pop() + 1
    if max(map(len, paths)) == 2 and len(levels) == 2:  # domain/class/image is the default
        return 2
    raise directory_layout.create_layout_error(root, paths)


def choose_targets(run: Run, targets: str | None) -> list[str]:
    """Expand and validate the TARGET argument, for `run`'s data and setting."""
    dataset = datasets.get_dataset(run.data)
    defaults = list(dataset.targets)
    choices = [*dataset.targets, *dataset.other_targets]
    if not dataset.targets:
        defaults, choices = folders.list_targets(folders.read_rows(run))
    if run.setting == "continual":
        defaults = list(dataset.continual_targets or defaults)
    has_default = len(defaults) == 1 or (dataset.targets and not dataset.is_published)
    if targets is None and not has_default:
        raise InputError(f"name the target domain: choose from {', '.join(choices)}, all")
    if targets is None or targets in choices:
        return [targets or defaults[0]]
    if targets == "all":
        return defaults
    return [validate_choice("target", name, choices) for name in targets.split(",")]


def plan_runs(arguments: argparse.Namespace) -> list[Run]:
    """A method's setting applies to those of the methods that have it."""
    setting = choose_setting(arguments.name, arguments.method, arguments.setting)
    if setting != "continual" and (arguments.tasks or arguments.non_uniform or arguments.adapt):
        raise InputError(f"--tasks, --non-uniform and --adapt need a continual run; got {setting}")
    if setting == "dg" and arguments.task_classes:
        raise InputError("--task-classes needs --setting continual, zsl or zsldg; got dg")
    if arguments.templates:
        experiment_files.parse_templates(arguments.templates)  # fail before any download

    values = dict(vars(arguments))
    registry = methods.get_registry(setting)
    supported = {name: get_setting_names(registry[name].fast) for name in arguments.method}
    overridden = [name for name in arguments.setting_names if values[name]]
    for name in overridden:
        if not any(name in names for names in supported.values()):
            owners = ", ".join(supported)
            raise InputError(f"{format_flag(name)} is not a setting of {owners}: see --help")

    base = Run(
        arguments.name, "", setting=setting, **{name: values[name] for name in SCALAR_FIELDS}
    )
    base = replace(base, layout=choose_layout(base, arguments))
    values["target"] = choose_targets(base, arguments.target)
    runs = []
    for combination in itertools.product(*(values[name] for name in LIST_FIELDS)):
        run = replace(base, **dict(zip(LIST_FIELDS, combination, strict=True)))
        names = [name for name in overridden if name in supported[run.method]]
        for changes in itertools.product(*(values[name] for name in names)):
            runs.append(replace(run, changes=dict(zip(names, changes, strict=True))))
    return runs
