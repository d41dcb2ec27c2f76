"""A grid of runs: resolve their defaults, identify each one, and execute those not yet finished."""

import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, fields, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from din_cocoa import datasets, interface, methods
from din_cocoa.cache import Cache
from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.encoders import backbones, weights
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.experiments import fingerprint, run_data, runner
from din_cocoa.inputs.splits import Split
from din_cocoa.utils import devices, distributed, serialization
from din_cocoa.utils.errors import EXPECTED_ERRORS, InputError

LIBRARIES = ("torch", "torchvision", "numpy", "scipy", "pillow")


class PreparedRun(NamedTuple):
    run: Run
    settings: Any
    split: Split
    config: dict[str, Any]  # as the result file records it
    result_file: Path


def resolve_defaults(run: Run, device: torch.device) -> Run:
    """Fill in the defaults that depend on the data set and the device."""
    dataset = datasets.get_dataset(run.data)
    method_class = methods.get_method_class(run)
    recipe = run.recipe or ("paper" if dataset.is_published and device.type == "cuda" else "fast")
    backbone = "RN50"
    vectors = "clip" if run.setting == "continual" else dataset.vectors
    if run.setting != "continual" and recipe == "paper":
        vectors = dataset.paper_vectors or vectors
        if interface.trains_whole_nets(method_class.get_defaults(recipe, {})):
            backbone = dataset.paper_backbone
    vectors = "one-hot" if run.setting == "dg" else run.vectors or vectors
    if vectors != "clip" and not method_class.accepts_any_vectors:
        raise InputError(f"{run.method} reads class names and needs --vectors clip; got {vectors}")
    backbone = run.backbone or backbone
    return replace(
        run,
        recipe=recipe,
        precision=devices.resolve_precision(run.precision, device),
        backbone=weights.resolve_backbone_name(backbone) if dataset.has_images else None,
        vectors=vectors,
    )


def resolve_settings(run: Run, device: torch.device) -> tuple[Any, dict[str, Any]]:
    """The method's settings, and those overrides of its defaults that can change the result."""
    dataset_changes = datasets.get_dataset(run.data).changes(run)
    defaults = methods.get_method_class(run).get_defaults(run.recipe, dataset_changes)
    settings = replace(defaults, seed=run.seed, **run.changes)
    ignored = {field.name for field in fields(settings) if not field.compare}
    if device.type == "cuda" and "micro_batch" in ignored - run.changes.keys():
        settings = replace(settings, micro_batch=devices.estimate_micro_batch(device))
    return settings, {
        name: value
        for name, value in sorted(run.changes.items())
        if value != getattr(defaults, name) and name not in ignored
    }


def trains_whole_networks(run: Run, device: torch.device) -> bool:
    return interface.trains_whole_nets(resolve_settings(run, device)[0])


@lru_cache(maxsize=1)
def load_backbone(name: str, device: torch.device, precision: str) -> backbones.Backbone:
    return backbones.Backbone(name, device, precision=precision)


def create_extractor(
    run: Run, runtime_config: RuntimeConfig, device: torch.device
) -> FeatureExtractor | None:
    if not run.backbone:
        return None
    cache = Cache(runtime_config.cache, runtime_config.cache_gb)
    return FeatureExtractor(load_backbone(run.backbone, device, run.precision), cache)


def find_run_directory(config: dict[str, Any], output_directory: Path) -> Path:
    """It is named by the run's identity, in which a user's data counts by content, not by path."""
    location = {"data": None, "layout": None} if config["data_version"] else {}
    identity = serialization.compute_digest(config | location)[:10]
    words = [Path(config["data"]).name[:40], config["target"][:40], config["method"]]
    prefix = re.sub(r"[^\w.-]+", "_", "-".join([*words, str(config["seed"])]))
    directory = output_directory / f"{prefix}-{identity}"
    if directory.exists() or not output_directory.is_dir():
        return directory
    return next(output_directory.glob(f"*-{identity}"), directory)  # the data may have been renamed


def prepare_run(run: Run, runtime_config: RuntimeConfig, device: torch.device) -> PreparedRun:
    code = fingerprint.compute_fingerprint(methods.get_method_class(run))
    split, inputs = run_data.load_split(run, runtime_config)
    if run.setting == "continual":
        default_count = min(datasets.get_dataset(run.data).tasks, len(split.classes))
        run = replace(run, tasks=len(split.tasks or ()) or run.tasks or default_count)
        if (run.tasks or 0) > len(split.classes):
            raise InputError(f"--tasks {run.tasks} exceeds the {len(split.classes)} classes")
    settings, changes = resolve_settings(run, device)
    values = {
        field.name: getattr(settings, field.name) for field in fields(settings) if field.compare
    }
    config = asdict(run) | inputs | {"changes": changes, "settings": values, "code": code}
    result_file = find_run_directory(config, runtime_config.out) / "result.json"
    return PreparedRun(run, settings, split, config, result_file)


def compute_result(
    prepared: PreparedRun, runtime_config: RuntimeConfig, device: torch.device
) -> dict[str, Any]:
    run, settings, split, config, result_file = prepared
    extractor = create_extractor(run, runtime_config, device)
    inputs_digest = config["images"] + config["split"]
    try:
        result = runner.run_experiment(
            *(run, settings, split, extractor, runtime_config, device),
            *(result_file.parent, inputs_digest, config["code"]),
        )
    except torch.OutOfMemoryError as error:
        flag = "--encoder-batch" if hasattr(settings, "encoder_batch") else "--micro-batch"
        raise MemoryError(f"{device} is out of memory: lower {flag}") from error
    if run_data.has_id_names(run, split):  # zero-shot CLIP would be at chance
        result["scores"].pop("frozen", None)
    unreadable = (
        {str(path): cause for path, cause in extractor.skipped.items()} if extractor else {}
    )
    return {
        "config": config,
        "classes": split.classes,
        **result,
        "encoders": methods.list_encoders(run, settings, result["scores"]),
        "left_out": dict.fromkeys(map(str, split.absent), "absent") | unreadable,
        "device": devices.describe_device(device),
        "versions": {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
    }


def execute_run(prepared: PreparedRun, runtime_config: RuntimeConfig, device: torch.device) -> None:
    """Write the result file, unless it exists. The same run in another command waits here."""
    file = prepared.result_file
    is_main = distributed.is_main_process()
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with serialization.lock_file(file.with_name(".lock")) if is_main else nullcontext():
            if not file.exists():
                result = compute_result(prepared, runtime_config, device)
                if is_main:
                    serialization.save_result(file, result)
    distributed.synchronize_processes()


def encode_shard(run: Run, runtime_config: RuntimeConfig, device: torch.device) -> None:
    """Fill the cache with this rank's part of the run's images."""
    with suppress(*EXPECTED_ERRORS):  # the rank that executes the run reports the error
        records = run_data.load_split(run, runtime_config)[0].list_records()
        if extractor := create_extractor(run, runtime_config, device):
            for _ in extractor.extract_in_chunks(records[distributed.get_rank_slice()]):
                pass


def assign_runs(
    runs: Sequence[Run], runtime_config: RuntimeConfig, device: torch.device
) -> Iterator[Run]:
    """Yield the runs for this process to execute.

    Under torchrun, the ranks share the encoding and divide the runs among them. Last come the
    runs whose whole networks all ranks train together.
    """
    for method_class in {methods.get_method_class(run) for run in runs}:
        fingerprint.compute_fingerprint(method_class)  # loads lazy imports before any edit to them
    if not distributed.is_launched():
        yield from runs
        return
    joint_runs: list[Run] = []
    separate_runs: list[Run] = []
    runs_to_encode = {}
    for run in runs:
        is_whole = trains_whole_networks(run, device)
        is_joint = is_whole and methods.get_method_class(run).supports_data_parallel
        (joint_runs if is_joint else separate_runs).append(run)
        if not is_whole:
            runs_to_encode[run.backbone, run.target] = run
    with distributed.open_process_group(device):
        with distributed.cooperate():
            for run in runs_to_encode.values():
                encode_shard(run, runtime_config, device)
            distributed.synchronize_processes()
            rank_runs = separate_runs[distributed.get_rank_slice()]
        yield from rank_runs
        with distributed.cooperate():
            yield from joint_runs
