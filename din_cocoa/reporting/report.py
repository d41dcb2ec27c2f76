"""Write the tables and plots of a directory of runs."""

import logging
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from din_cocoa.reporting import aggregation, plots, tables
from din_cocoa.reporting.results import Result, load_result, read_training_log
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
MIN_TSNE_POINTS = 5
PLOT_STYLE: dict = {"text.parse_math": False, "savefig.dpi": 120, "pdf.fonttype": 42}


def load_results(runs_directory: Path) -> dict[Path, Result]:
    """The results, by their directories. A damaged one is named and skipped."""
    results = {}
    for file in sorted(runs_directory.rglob("result.json")):
        try:
            result = load_result(file)
            with serialization.translate_read_errors(file):
                tables.format_csv(aggregation.pool_results([result]))
            results[file.parent] = result
        except (InputError, OSError) as error:
            logger.warning("skipped: %s", error)
    if not results:
        raise InputError(f"no finished run under {runs_directory}")
    return results


def write_tables(results: dict[Path, Result], directory: Path) -> str:
    """Returns the Markdown."""
    series_list = aggregation.pool_results(results.values())
    table_list = list(tables.create_tables(series_list))
    texts = {
        "md": "\n".join(map(tables.format_markdown, table_list)),
        "tex": "\n".join(
            [r"% \usepackage{booktabs,graphicx}", *map(tables.format_latex, table_list)]
        ),
        "csv": tables.format_csv(series_list),
    }
    for extension, text in texts.items():
        with serialization.write_atomically(directory / f"table.{extension}") as temporary:
            temporary.write_text(text, "utf-8", errors="replace")
    return texts["md"]


def create_figures(results: dict[Path, Result]) -> Iterator[tuple[str, Figure]]:
    """Each figure, with its file name."""
    continual = [
        s for s in aggregation.pool_results(results.values()) if s.protocol.startswith("task")
    ]
    for data, members in aggregation.group_series(continual, lambda series: series.data).items():
        figure = plots.plot_comparison(members)
        name = re.sub(r"[^\w.-]+", "_", data)
        yield from ((f"compare-{name}.{extension}", figure) for extension in ("pdf", "png"))
    for setting, figure in plots.plot_sweeps(list(results.values())):
        yield f"sweep-{setting}.png", figure

    if not (has_tsne := find_spec("sklearn")):
        logger.warning("t-SNE plots need scikit-learn: pip install scikit-learn")
    plotted = set()
    for directory, result in results.items():
        config = result["config"]
        label = aggregation.create_label(result, config["method"])
        if (
            key := (label, config["setting"], config["target"], config["images"])
        ) in plotted:  # only the first seed is plotted
            continue
        plotted.add(key)
        if config["setting"] == "continual":
            yield f"{directory.name}-matrix.png", plots.plot_accuracy_matrices(result)
            yield f"{directory.name}-curves.png", plots.plot_accuracy_curves(result)
        if entries := read_training_log(directory / "log.jsonl"):
            yield f"{directory.name}-losses.png", plots.plot_training_log(result, entries)
        if has_tsne and len(result.get("sample", {}).get("points", [])) >= MIN_TSNE_POINTS:
            yield f"{directory.name}-tsne.png", plots.plot_tsne(result)


def write_plots(results: dict[Path, Result], directory: Path) -> None:
    """Delete the plots that an earlier report listed and this one lacks; keep any other file."""
    manifest = directory / ".plots"
    old_names = set(manifest.read_text("utf-8").split("\n")) if manifest.exists() else set()
    names = set()
    with matplotlib.rc_context(PLOT_STYLE), manifest.open("a", encoding="utf-8") as listing:
        for name, figure in create_figures(results):
            listing.write(f"{name}\n")  # first, in case the report is interrupted
            with serialization.write_atomically(directory / name) as temporary:
                figure.savefig(temporary)
            names.add(name)
    for file in list(directory.iterdir()):
        if file.name in old_names and file.name not in names:
            file.unlink()
    manifest.write_text("".join(f"{name}\n" for name in sorted(names)), "utf-8")
