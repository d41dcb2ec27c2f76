"""The tables of docs/results.md, from a directory of runs: python -m bench.tables RUNS [TARGET]"""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from din_cocoa.reporting import aggregation, report, tables
from din_cocoa.reporting.aggregation import Series

COLUMNS = {
    "Routed LS": ("task_routed", "LS"),
    "Routed mH": ("task_routed", "mH"),
    "Known LS": ("task_known", "LS"),
    "Known mU": ("task_known", "mU"),
    "Free LS": ("task_free", "LS"),
    "Free mU": ("task_free", "mU"),
    "Free mH": ("task_free", "mH"),
}


def format_mean(series_list: Sequence[Series], protocol: str, metric: str) -> str:
    selected = [series for series in series_list if series.protocol == protocol]
    values = aggregation.average_over_targets(selected, metric)
    return tables.format_markdown_cell(tables.Cell(*aggregation.compute_mean_and_deviation(values)))


def format_continual_table(series_list: Sequence[Series]) -> str:
    """A row per method, averaged over its targets."""
    rows = []
    for label, group in aggregation.group_series(series_list, lambda s: s.label).items():
        name = " ".join(filter(None, [label.method, label.variant]))
        counts = [
            len({series.target for series in group}),
            len(aggregation.list_common_runs(group)),
        ]
        means = [format_mean(group, *column) for column in COLUMNS.values()]
        rows.append([name, label.encoders, label.precision, *map(str, counts), *means])
    return tables.format_markdown_rows(
        ["Method", "Encoders", "Precision", "Targets", "Runs", *COLUMNS], rows
    )


def main(directory: str, target: str | None = None) -> None:
    series_list = aggregation.pool_results(report.load_results(Path(directory)).values())
    series_list = [series for series in series_list if target in (None, series.target)]
    if series_list[0].protocol.startswith("task"):
        print(format_continual_table(series_list))
    else:
        print(*map(tables.format_markdown, tables.create_tables(series_list)), sep="\n")
    for label, group in aggregation.group_series(series_list, lambda s: s.label).items():
        if seconds := [value for series in group for value in series.seconds]:
            print(f"{label.method} {label.variant}: {statistics.mean(seconds):.0f} s per run")


if __name__ == "__main__":
    main(*sys.argv[1:])
