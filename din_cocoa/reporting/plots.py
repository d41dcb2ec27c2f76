"""Matplotlib figures from results and training logs."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from din_cocoa import metrics
from din_cocoa.config import format_flag
from din_cocoa.reporting import aggregation, tables
from din_cocoa.reporting.aggregation import Series, group_series
from din_cocoa.reporting.results import Result, format_title, format_variant

PROTOCOLS = ("task_routed", "task_known", "task_free")
MAX_ANNOTATED_TASKS = 12
MAX_LEGEND_ENTRIES = 40
LINE_STYLES = ("-", "--", ":", "-.")  # one for each cycle of the ten colours


def create_figure(title: str, columns: int = 1, rows: int = 1) -> tuple[Figure, list]:
    width = 6.5 if columns == 1 else 5.5 * columns
    figure = Figure((width, 1 + 3.4 * rows), layout="constrained")
    # Matplotlib's own wrapping parses dollar signs as mathematics.
    figure.suptitle(textwrap.fill(title, int(11 * width)), fontsize=10)
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def list_protocols(result: Result) -> list[str]:
    return [name for name in PROTOCOLS if name in result["scores"][result["config"]["method"]]]


def plot_accuracy_matrices(result: Result) -> Figure:
    protocols = list_protocols(result)
    figure, panels = create_figure(format_title(result["config"]), len(protocols))
    for axes, protocol in zip(panels, protocols, strict=True):
        values = np.array(result["scores"][result["config"]["method"]][protocol]["matrix"], float)
        edges = np.arange(len(values) + 1) + 0.5
        mesh = axes.pcolormesh(edges, edges, values, vmin=0, vmax=100, cmap="Blues")
        for (t, k), value in np.ndenumerate(values if len(values) <= MAX_ANNOTATED_TASKS else []):
            text = "-" if np.isnan(value) else f"{value:.0f}"
            colour = "white" if value > 55 else "black"
            axes.text(k + 1, t + 1, text, ha="center", va="center", color=colour)
        axes.set(title=protocol, xlabel="task scored", ylabel="after training task")
        axes.invert_yaxis()
        axes.locator_params(integer=True)
    figure.colorbar(mesh, label="accuracy (%)")
    return figure


def plot_accuracy_curves(result: Result) -> Figure:
    protocols = list_protocols(result)
    figure, panels = create_figure(format_title(result["config"]), len(protocols))
    for axes, protocol in zip(panels, protocols, strict=True):
        for i, (name, scores) in enumerate(result["scores"].items()):
            curves = metrics.compute_seen_and_unseen(scores[protocol]["matrix"])
            seen, unseen = np.array(curves, float)
            axes.plot(range(1, len(seen) + 1), seen, f"C{i}o-", label=f"{name}, seen")
            axes.plot(range(1, len(seen) + 1), unseen, f"C{i}x--", label=f"{name}, unseen")
        axes.set(title=protocol, xlabel="after training task", ylabel="accuracy (%)", ylim=(0, 100))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def plot_training_log(result: Result, entries: Sequence[dict[str, Any]]) -> Figure:
    """A row for each phase, with its loss terms, learning rate and throughput over all stages."""
    phases = list(dict.fromkeys(entry["phase"] for entry in entries))
    figure, panels = create_figure(format_title(result["config"]), 3, len(phases))
    for row, phase in enumerate(phases):
        phase_entries = [entry for entry in entries if entry["phase"] == phase]
        steps: list[int] = []  # counted from the start of the first stage
        stage_starts = []
        for _, stage_entries in itertools.groupby(phase_entries, lambda entry: entry["stage"]):
            stage_starts.append(steps[-1] if steps else 0)
            steps += [stage_starts[-1] + entry["step"] for entry in stage_entries]
        losses = [entry.get("losses", {}) for entry in phase_entries]
        terms = dict.fromkeys(term for values in losses for term in values)
        columns = {"loss": {term: [values.get(term) for values in losses] for term in terms}}
        for title, key in (("learning rate", "lr"), ("images a second", "images_per_second")):
            columns[title] = {key: [entry.get(key) for entry in phase_entries]}
        for axes, (title, lines) in zip(panels[3 * row :], columns.items(), strict=False):
            for name, values in lines.items():
                axes.plot(steps, np.array(values, float), ".-", markersize=3, label=name)
            for step in stage_starts[1:MAX_ANNOTATED_TASKS]:
                axes.axvline(step, color="lightgrey", linewidth=0.5)
            axes.set(title=f"{phase}: {title}", xlabel="step")
        if terms:
            panels[3 * row].legend(fontsize=8, loc="upper right")
    return figure


def compute_mean_curves(series_list: Sequence[Series]) -> np.ndarray:
    """[runs, seen or unseen, tasks], each the mean over the targets."""
    curves = [
        [metrics.compute_seen_and_unseen(series.runs[run]["matrix"]) for series in series_list]
        for run in aggregation.list_common_runs(series_list)
    ]
    return np.array(curves, float).mean(1) if curves else np.empty((0, 2, 0))


def plot_comparison(series_list: Sequence[Series]) -> Figure:
    """The methods on one data set. One that lacks a target names those that it has."""
    targets = sorted({series.target for series in series_list})
    names = tables.format_labels(list(dict.fromkeys(series.label for series in series_list)))
    has_encoders = len({label.encoders for label in names}) > 1
    groups = group_series(series_list, lambda series: (series.protocol, series.label))
    protocols = [name for name in PROTOCOLS if any(key[0] == name for key in groups)]
    title = f"{series_list[0].data}: mean over {', '.join(targets)}"
    title += "; bands are one standard deviation"
    if len(names) > MAX_LEGEND_ENTRIES:
        title += f"; the first {MAX_LEGEND_ENTRIES} of {len(names)} rows"
    figure, panels = create_figure(title, columns=2, rows=len(protocols))
    legend = {}
    for i, (label, name) in enumerate(itertools.islice(names.items(), MAX_LEGEND_ENTRIES)):
        colour = f"C{i % 10}"
        name += f" ({tables.shorten_encoders(label.encoders)})" if has_encoders else ""
        for row, protocol in enumerate(protocols):
            members = groups.get((protocol, label), [])
            if not members or not len(runs := compute_mean_curves(members)):
                continue
            own_targets = f" on {', '.join(series.target for series in members)}"
            tasks = np.arange(runs.shape[2]) + 1
            for axes, values in zip(panels[2 * row :], runs.swapaxes(0, 1), strict=False):
                mean = values.mean(0)
                (line,) = axes.plot(tasks, mean, f"o{LINE_STYLES[i // 10]}", c=colour, ms=3)
                legend[f" {name}{own_targets * (len(members) < len(targets))}"] = line
                if len(values) > 1:
                    band = mean - values.std(0, ddof=1), mean + values.std(0, ddof=1)
                    axes.fill_between(tasks, *band, alpha=0.15, color=colour, linewidth=0)
    titles = itertools.product(protocols, ("seen", "unseen"))
    for axes, (protocol, kind) in zip(panels, titles, strict=True):
        axes.set(title=f"{protocol}, {kind} classes", xlabel="after task", ylabel="accuracy (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(legend.values(), legend, loc="outside right center", fontsize=8)
    return figure


def plot_tsne(result: Result) -> Figure:
    from sklearn.manifold import TSNE

    sample = result["sample"]
    perplexity = min(30, len(sample["points"]) / 4)
    points = TSNE(perplexity=perplexity, random_state=0).fit_transform(np.array(sample["points"]))
    classes = np.array(sample["classes"])
    domains = np.array(sample["domains"])
    figure, (axes,) = create_figure(format_title(result["config"]))
    markers = dict(zip(np.unique(domains), itertools.cycle("o^sXPD")))
    for i, name in enumerate(np.unique(classes)):
        axes.scatter([], [], color=f"C{i}", marker="s", label=f" {name}")  # a leading _ hides it
        for domain, marker in markers.items():
            selected = points[(classes == name) & (domains == domain)]
            axes.scatter(*selected.T, color=f"C{i}", marker=marker, s=22)
    for domain, marker in markers.items():
        axes.scatter([], [], color="grey", marker=marker, label=f" {domain}")
    axes.set(xticks=[], yticks=[])
    figure.legend(loc="outside right center", fontsize=8)
    return figure


def collect_sweep_lines(
    results: Sequence[Result], setting: str
) -> dict[tuple[str, str], dict[float, list[float]]]:
    """A line for each set of runs that differ only in this setting and their seeds."""
    lines: dict[tuple[str, str], dict[float, list[float]]] = {}
    for result in results:
        config = result["config"]
        if setting not in config["settings"]:
            continue
        scores = result["scores"][config["method"]]
        score = (
            scores["task_known"]["mH"] if "task_known" in scores else scores["per_class_accuracy"]
        )
        other_changes = {key: value for key, value in config["changes"].items() if key != setting}
        words = [
            config[key] for key in ("method", "target", "setting", "recipe", "precision", "code")
        ]
        variant = format_variant(config | {"changes": other_changes}, ["backbone"])
        if score is not None:
            label = " ".join(["", Path(config["data"]).name, *words, variant])
            line = lines.setdefault((label, config["images"]), {})
            line.setdefault(config["settings"][setting], []).append(score)
    return {key: line for key, line in lines.items() if len(line) > 1}


def plot_sweeps(results: Sequence[Result]) -> Iterator[tuple[str, Figure]]:
    """The name and the figure of each numeric setting that was varied."""
    changes = [pair for result in results for pair in result["config"]["changes"].items()]
    for setting in sorted({name for name, value in changes if type(value) in (int, float)}):
        if lines := collect_sweep_lines(results, setting):
            figure, (axes,) = create_figure(f"Accuracy against {format_flag(setting)}")
            for (label, _), line in lines.items():
                values = sorted(line)
                means = [np.mean(line[value]) for value in values]
                deviations = [np.std(line[value]) for value in values]
                axes.errorbar(values, means, deviations, marker="o", label=label)
            axes.set_xlabel(setting.replace("_", " "))
            axes.set_ylabel("task_known mH, or per-class accuracy (%)")
            if len(lines) <= MAX_LEGEND_ENTRIES:
                axes.legend(fontsize=8).set_in_layout(False)
            yield setting, figure
