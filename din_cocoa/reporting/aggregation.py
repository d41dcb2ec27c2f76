"""Pool results over seeds and class orders."""

import json
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from din_cocoa import datasets
from din_cocoa.encoders import weights
from din_cocoa.reporting.results import Metrics, Result, format_variant, iterate_scores
from din_cocoa.utils import serialization

Key = TypeVar("Key")


class Label(NamedTuple):
    """Identifies a row of a table, across targets."""

    method: str
    encoders: str
    recipe: str
    variant: str
    precision: str
    code: str


class Series(NamedTuple):
    """Runs that differ only in their seed and class order."""

    data: str
    protocol: str
    label: Label
    target: str
    runs: dict[tuple[int, int], Metrics]  # by class seed and seed
    seconds: list[float]
    is_skewed: bool = False

    def values(self, metric: str) -> list[float]:
        return [run[metric] for run in self.runs.values() if run[metric] is not None]


def group_series(
    series_list: Iterable[Series], key: Callable[[Series], Key]
) -> dict[Key, list[Series]]:
    groups: dict[Key, list[Series]] = {}
    for series in series_list:
        groups.setdefault(key(series), []).append(series)
    return groups


def create_label(result: Result, name: str) -> Label:
    config = result["config"]
    if name == "frozen":  # every run scores it, and no method or training image changes it
        encoder = config["backbone"] and weights.split_backbone_name(config["backbone"])[0]
        plain = config | {"changes": {}, "vectors": None, "non_uniform": False, "limit": None}
        runner_code = config["code"].split("-")[0]
        return Label(name, encoder, "", format_variant(plain), config["precision"], runner_code)
    return Label(
        f"{name} of {config['method']}" if name == "projector" else name,
        result["encoders"].get(name) or "",
        config["recipe"],
        format_variant(config),
        config["precision"],
        config["code"],
    )


def pool_results(results: Iterable[Result]) -> list[Series]:
    """Runs with different images, settings or code never share a series, or a row's average."""
    groups: dict[tuple, Series] = {}
    names_by_version: dict[str, str] = {}  # copies of a user's data take the first one's name
    versions_by_name: dict[str, set[str]] = {}
    for result in results:
        config = result["config"]
        data, version = Path(config["data"]).name, config["data_version"] or ""
        data = names_by_version.setdefault(version, data) if version else data
        versions_by_name.setdefault(data, set()).add(version)
        is_skewed = datasets.get_dataset(config["data"]).is_skewed
        for name, protocol, metrics in iterate_scores(result):
            cell = (data, protocol, create_label(result, name), config["target"])
            settings = {} if name == "frozen" else config["settings"] | {"seed": 0}
            key = (*cell, version, config["images"], json.dumps(settings, sort_keys=True))
            series = groups.setdefault(key, Series(*cell, {}, [], is_skewed))
            series.runs[config["class_seed"], 0 if name == "frozen" else config["seed"]] = metrics
            if name == config["method"]:
                series.seconds.append(result["seconds"])

    cell_counts = Counter(key[:5] for key in groups)
    series_list = []
    for key, series in sorted(groups.items()):
        inputs = key[4] if len(versions_by_name[series.data]) > 1 else ""
        if cell_counts[key[:5]] > 1:  # the same names, but other images or defaults
            inputs = serialization.compute_digest(key[4:])
        if inputs:
            variant = f"{series.label.variant} inputs={inputs[:6]}".strip()
            series = series._replace(label=series.label._replace(variant=variant))
        series_list.append(series)
    return series_list


def compute_mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation, where they are defined."""
    mean = statistics.mean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def list_common_runs(series_list: Sequence[Series]) -> list[tuple[int, int]]:
    return sorted(set.intersection(*(set(series.runs) for series in series_list)))


def average_over_targets(series_list: Sequence[Series], metric: str) -> list[float]:
    """The mean over the targets, for each seed and class order that they all have."""
    runs = list_common_runs(series_list)
    rows = [[series.runs[run][metric] for series in series_list] for run in runs]
    return [statistics.mean(row) for row in rows if None not in row]
