"""Tables as text. Markdown and LaTeX have the papers' shape; CSV has a row for each series."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from din_cocoa.reporting import aggregation, results
from din_cocoa.reporting.aggregation import Label, Series, group_series
from din_cocoa.reporting.results import Result

MAX_FULL_TARGETS = 3  # with more, each target gets only MAIN_METRICS
MAIN_METRICS = ("LS", "mU", "mH")
AVERAGE = "Average"
LATEX_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "|": "bar", "<": "less"}
LATEX_ESCAPES = str.maketrans(
    {character: f"\\text{word}{{}}" for character, word in (LATEX_WORDS | {">": "greater"}).items()}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {"[": "{[}", "*": "{*}"}  # else they parse as arguments of a preceding line break
)


class Cell(NamedTuple):
    mean: float | None
    deviation: float | None
    is_best: bool = False


class Row(NamedTuple):
    method: str
    encoders: str
    runs: str
    cells: list[Cell]


class Table(NamedTuple):
    caption: str
    groups: list[str]  # of columns: the targets, and their average
    metrics: Sequence[str]  # in each group
    rows: list[Row]


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{round(value, 1) + 0:.1f}"  # adding 0 turns -0.0 into 0.0


def format_run_summary(result: Result) -> str:
    """One run's scores, for a terminal."""
    scores = list(results.iterate_scores(result))
    protocols = list(dict.fromkeys(protocol for _, protocol, _ in scores))
    optional = [
        n for n in results.OPTIONAL_METRICS if any(row[n] is not None for *_, row in scores)
    ]
    columns = [*results.get_required_metrics(protocols[0]), *optional]
    rows = [["protocol", "method", *columns]]
    for name, protocol, metrics in sorted(scores, key=lambda row: protocols.index(row[1])):
        rows.append([protocol, name, *(format_number(metrics[column]) for column in columns)])
    widths = [max(5, *map(len, column)) for column in zip(*rows, strict=True)]
    template = "  ".join(f"{{:{'<' if i < 2 else '>'}{width}}}" for i, width in enumerate(widths))
    lines = [template.format(*row) for row in rows]

    counts = [
        ((scores[0][2]["matrix"] or [[]])[0].count(None), "of the tasks had no test image"),
        (result["classes_without_test_images"], "of the classes had no test image"),
    ]
    counts = [(count, f"{note}, and the means skip them") for count, note in counts]
    counts += [
        (result["images"]["also_in_target"], "training images are also in the target: skipped"),
        (len(result["left_out"]), "images were left out, and the result file names them"),
    ]
    return "\n".join(lines + [f"{count} {note}" for count, note in counts if count])


def shorten_encoders(encoders: str) -> str:
    return Path(encoders).name if Path(encoders).is_absolute() else encoders


def format_labels(labels: Sequence[Label]) -> dict[Label, str]:
    """The recipe, the precision and the code are named only where they tell rows apart."""
    has_recipes = len({label.recipe for label in labels} - {""}) > 1
    has_precisions = len({label.precision for label in labels}) > 1
    code_counts = Counter(label._replace(code="") for label in labels)
    names = {}
    for label in labels:
        words = [label.method, label.recipe * has_recipes, label.precision * has_precisions]
        code = f"code={label.code}" if code_counts[label._replace(code="")] > 1 else ""
        names[label] = " ".join(filter(None, [*words, label.variant, code]))
    return names


def select_metrics(series_list: Sequence[Series], target_count: int) -> list[str]:
    """The columns for each target, in one table."""
    protocol = series_list[0].protocol
    metrics = list(MAIN_METRICS if target_count > MAX_FULL_TARGETS else results.CONTINUAL_METRICS)
    if not protocol.startswith("task"):
        metrics = ["accuracy" if protocol == "dg" else "per_class_accuracy"]
    optional = results.OPTIONAL_METRICS if series_list[0].is_skewed else results.GENERALIZED_METRICS
    return metrics + [name for name in optional if any(s.values(name) for s in series_list)]


def create_row(
    name: str, series_list: Sequence[Series], targets: Sequence[str], metrics: Sequence[str]
) -> Row:
    """It has an average only if it has every target."""
    by_target = {series.target: series for series in series_list}
    samples = [by_target[t].values(m) if t in by_target else [] for t in targets for m in metrics]
    if len(targets) > 1:
        is_complete = len(series_list) == len(targets)
        samples += [
            aggregation.average_over_targets(series_list, m) if is_complete else [] for m in metrics
        ]
    counts = sorted({len(series.runs) for series in series_list})
    runs = str(counts[0]) if len(counts) == 1 else f"{counts[0]}-{counts[-1]}"
    cells = [Cell(*aggregation.compute_mean_and_deviation(sample)) for sample in samples]
    return Row(name, shorten_encoders(series_list[0].label.encoders), runs, cells)


def mark_best_cells(rows: list[Row]) -> None:
    for column in range(len(rows[0].cells) if len(rows) > 1 else 0):
        means = [row.cells[column].mean for row in rows]
        best = max((round(mean, 1) for mean in means if mean is not None), default=None)
        for row, mean in zip(rows, means, strict=True):
            if mean is not None and round(mean, 1) == best:
                row.cells[column] = row.cells[column]._replace(is_best=True)


def create_tables(series_list: Sequence[Series]) -> Iterator[Table]:
    """A table for each data set and protocol."""
    for (data, protocol), members in group_series(series_list, lambda s: s[:2]).items():
        targets = sorted({series.target for series in members})
        metrics = select_metrics(members, len(targets))
        caption = f"{data}, {protocol}"
        if len(metrics) == 1:
            caption += f": {metrics[0].replace('_', ' ')}"
        by_label = group_series(members, lambda series: series.label)
        names = format_labels(list(by_label))
        rows = [create_row(names[label], by_label[label], targets, metrics) for label in by_label]
        mark_best_cells(rows)
        yield Table(caption, [*targets, AVERAGE] if len(targets) > 1 else targets, metrics, rows)


def escape_markdown(text: str) -> str:
    special = r"[\\|<>*`\[\]&$~]|(?<![^\W_])_|_(?![^\W_])"  # _ inside a word is literal
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


def format_markdown_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_markdown_cell(cell: Cell) -> str:
    mean = f"**{format_number(cell.mean)}**" if cell.is_best else format_number(cell.mean)
    return mean if cell.deviation is None else f"{mean} ± {format_number(cell.deviation)}"


def format_markdown(table: Table) -> str:
    columns = table.groups
    if len(table.metrics) > 1:
        columns = [f"{group} {metric}" for group in table.groups for metric in table.metrics]
    header = ["Method", "Encoders", "Runs", *map(escape_markdown, columns)]
    rows = [
        [*map(escape_markdown, row[:3]), *map(format_markdown_cell, row.cells)]
        for row in table.rows
    ]
    return f"### {escape_markdown(table.caption)}\n\n{format_markdown_rows(header, rows)}"


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(LATEX_ESCAPES)


def format_latex_cell(cell: Cell) -> str:
    mean = "--" if cell.mean is None else format_number(cell.mean).replace("-", "$-$")
    mean = rf"\textbf{{{mean}}}" if cell.is_best else mean
    return (
        mean if cell.deviation is None else rf"{mean}{{\tiny$\pm${format_number(cell.deviation)}}}"
    )


def format_latex(table: Table) -> str:
    """It needs the booktabs and graphicx packages."""

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    span = len(table.metrics)
    groups = [escape_latex(group) for group in table.groups]
    header = [format_row(["Method", "Encoders", "Runs", *groups])]
    if span > 1:
        starts = range(4, 4 + span * len(groups), span)
        header = [
            format_row(
                ["", "", "", *(rf"\multicolumn{{{span}}}{{c}}{{{group}}}" for group in groups)]
            ),
            " ".join(rf"\cmidrule(lr){{{start}-{start + span - 1}}}" for start in starts),
            format_row(
                [
                    "Method",
                    "Encoders",
                    "Runs",
                    *list(map(escape_latex, table.metrics)) * len(groups),
                ]
            ),
        ]
    lines = [
        r"\begin{table*}\centering",
        rf"\caption{{{escape_latex(table.caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{llc{'c' * span * len(groups)}}}",
        r"\toprule",
        *header,
        r"\midrule",
        *(
            format_row([*map(escape_latex, row[:3]), *map(format_latex_cell, row.cells)])
            for row in table.rows
        ),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def escape_csv_formula(cell: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def create_csv_row(series: Series) -> dict[str, Any]:
    def summarize_metrics(names: Sequence[str]) -> dict[str, float | None]:
        columns = {}
        for name in names:
            columns[name], columns[f"{name}_std"] = aggregation.compute_mean_and_deviation(
                series.values(name)
            )
        return columns

    label = series.label
    return {
        "data": series.data,
        "target": series.target,
        "protocol": series.protocol,
        "method": label.method,
        "recipe": label.recipe,
        "variant": label.variant,
        **summarize_metrics(results.get_required_metrics(series.protocol)),
        "runs": len(series.runs),
        "seconds": round(statistics.mean(series.seconds)) if series.seconds else None,
        "encoders": label.encoders,
        "code": label.code,
        "precision": label.precision,
        **summarize_metrics(results.OPTIONAL_METRICS),
    }


def format_csv(series_list: Sequence[Series]) -> str:
    rows = list(map(create_csv_row, series_list))
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = ([escape_csv_formula(row.get(column)) for column in columns] for row in rows)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([columns, *cells])
    return text.getvalue()
