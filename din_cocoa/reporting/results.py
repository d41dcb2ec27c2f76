"""Open result files and training logs, and describe one run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from din_cocoa import datasets
from din_cocoa.config import Run, format_flag, format_value
from din_cocoa.utils import serialization

Result = dict[str, Any]
Metrics = dict[str, Any]  # by name, with the accuracy matrix where there is one
CONTINUAL_METRICS = ("LS", "mS", "mU", "mH", "BWT")
STAGED_METRICS = ("accuracy", "per_class_accuracy")
GENERALIZED_METRICS = ("seen_accuracy", "unseen_accuracy", "harmonic_mean")
OPTIONAL_METRICS = ("macro_f1", *GENERALIZED_METRICS)
DEFAULT_CONFIG = asdict(Run("", "", recipe="fast", backbone="RN50"))
FILE_FLAGS = ("class_names", "templates", "task_classes")
MIGRATED_CONFIG = {"code": "unrecorded", "precision": "", "data_version": None}
MIGRATED_CONFIG |= dict.fromkeys(FILE_FLAGS)


def load_result(file: Path) -> Result:
    """Add the keys that older results lack, and check that the scores can be read."""
    result = serialization.load_result(file)
    with serialization.translate_read_errors(file):
        config = result["config"] = MIGRATED_CONFIG | result["config"]
        result.setdefault("encoders", dict.fromkeys(result["scores"], config["backbone"]))
        list(iterate_scores(result))
    return result


def get_required_metrics(protocol: str) -> tuple[str, ...]:
    return CONTINUAL_METRICS if protocol.startswith("task") else STAGED_METRICS


def iterate_scores(result: Result) -> Iterator[tuple[str, str, Metrics]]:
    """The name, protocol and metrics of each row. An absent optional metric is None."""
    config = result["config"]
    is_continual = config["setting"] == "continual"
    is_skewed = datasets.get_dataset(config["data"]).is_skewed
    for name, scores in result["scores"].items():
        for protocol, values in (scores if is_continual else {config["setting"]: scores}).items():
            if is_skewed or not protocol.endswith("per_class"):
                metrics = {metric: values[metric] for metric in get_required_metrics(protocol)}
                optional = {metric: values.get(metric) for metric in (*OPTIONAL_METRICS, "matrix")}
                yield name, protocol, metrics | optional


def format_variant(config: dict[str, Any], extra_fields: Sequence[str] = ()) -> str:
    """How a run differs from the default one, in the flags' spelling."""
    dataset = datasets.get_dataset(config["data"])
    names = (*extra_fields, "non_uniform", "severity", "limit", "validate")
    changed = {n: config[n] for n in names if config[n] not in (None, DEFAULT_CONFIG[n])}
    default_vectors = "clip" if config["setting"] == "continual" else dataset.vectors
    if config["vectors"] not in (None, "one-hot", default_vectors):
        changed["vectors"] = config["vectors"]
    if config["tasks"] not in (None, dataset.tasks):
        changed["tasks"] = config["tasks"]
    for name in filter(config.get, FILE_FLAGS):
        changed[name] = serialization.compute_digest(json.dumps(config[name]))[:6]
    changed |= config["changes"]
    return " ".join(f"{format_flag(name)[2:]}={format_value(changed[name])}" for name in changed)


def format_title(config: dict[str, Any]) -> str:
    parts = [
        f"{config['method']} on {Path(config['data']).name}",
        f"target {config['target']}",
        config["setting"],
        f"recipe {config['recipe']}",
        config["precision"],
        f"seed {config['seed']}",
        format_variant(config, ("backbone", "class_seed")),
    ]
    return ", ".join(filter(None, parts))


def read_training_log(file: Path) -> list[dict[str, Any]]:
    """The entries of a log.jsonl. Of those repeated after a resume, the last counts."""
    stages: dict[tuple[str, str], dict[int, dict[str, Any]]] = {}
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError, KeyError, TypeError):  # a kill can truncate a line
            entry = json.loads(line)
            stages.setdefault((entry["stage"], entry["phase"]), {})[entry["step"]] = entry
    return [entries[step] for entries in stages.values() for step in sorted(entries)]
