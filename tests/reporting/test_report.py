"""Tables and plots."""

import csv
import json
import shutil

import pytest
from synthetic_data import QUICK_COCOA, QUICK_DIN, ROOT, encode_image, write_files

from din_cocoa.reporting import aggregation, plots, report, results, tables


@pytest.fixture
def skip_plots(monkeypatch):
    monkeypatch.setattr(report, "create_figures", lambda results: [])


@pytest.fixture
def runs(photo_directory, run_command, tmp_path):
    """Task-known LS is set to 60, plus 20 on target c, 10 for the class order and 1 for gda."""
    root = photo_directory.rename(tmp_path / "=50%_a|b$")
    run_command(root, "b,c", "--method", "gda,prototypes", "--class-seed", "0,1", "--tasks", 2)
    for file in tmp_path.glob("runs/*/result.json"):
        result = json.loads(file.read_text())
        config = result["config"]
        value = 60 + {"b": 0, "c": 20}[config["target"]] + 10 * config["class_seed"]
        result["scores"]["frozen"]["task_known"]["LS"] = 5
        result["scores"][config["method"]]["task_known"]["LS"] = value + (config["method"] == "gda")
        file.write_text(json.dumps(result))
    return tmp_path / "runs"


def parse_table(markdown, protocol, *columns):
    section = next(text for text in markdown.split("### ") if f", {protocol}\n" in text)
    lines = [line for line in section.splitlines() if line.startswith("|")]
    header, _, *rows = (line[2:-2].split(" | ") for line in lines)
    return [[row[header.index(column)] for column in columns] for row in rows]


def read_csv(runs):
    return list(csv.DictReader((runs / "report/table.csv").read_text().splitlines()))


def test_tables_pool_class_orders(runs, run_command, skip_plots):
    code, out, _ = run_command("report", runs)
    assert code == 0 and r"=50%\_a\|b\$, task_routed" in out
    assert parse_table(out, "task_known", "Method", "Runs", "b LS", "Average LS") == [
        ["frozen tasks=2", "2", "5.0 ± 0.0", "5.0 ± 0.0"],
        ["gda tasks=2", "2", "**66.0** ± 7.1", "**76.0** ± 7.1"],
        ["prototypes tasks=2", "2", "65.0 ± 7.1", "75.0 ± 7.1"],
    ]
    latex = (runs / "report/table.tex").read_text()
    assert r"=50\%\_a\textbar{}b\$" in latex and r"\textbf{76.0}{\tiny$\pm$7.1}" in latex
    assert latex.count(r"\multicolumn{5}{c}{Average}") == 3
    row = [row for row in read_csv(runs) if row["protocol"] == "task_known"][-1]
    assert (row["data"], row["LS"], row["runs"]) == ("'=50%_a|b$", "85", "2")
    assert 0 < float(row["macro_f1"]) <= 100


def test_damaged_result_is_named_and_the_others_are_reported(runs, run_command, skip_plots):
    first, second = sorted(runs.glob("*-b-gda-*/result.json"))
    first.write_text(first.read_text()[:99])
    second.write_text(second.read_text().replace('"mU"', '"mV"'))
    code, out, err = run_command("report", runs)
    assert (code, err.count("is damaged")) == (0, 2) and "**86.0** ± 7.1" in out


def test_old_and_new_images_never_share_a_row(photo_directory, run_command, tmp_path, skip_plots):
    run_command(photo_directory, "b", "--method", "frozen")
    write_files(photo_directory, {"c/owl/0.png": encode_image("other")})
    run_command(photo_directory, "b,c", "--method", "frozen")
    rows = parse_table(
        run_command("report", tmp_path / "runs")[1], "task_free", "c LS", "Average LS"
    )
    assert sorted([cell == "-" for cell in row] for row in rows) == [[False, False], [True, True]]


def test_comparison_has_a_line_and_a_band_for_each_method(runs):
    series_list = aggregation.pool_results(report.load_results(runs).values())
    for series in series_list:
        for (class_seed, _), metrics in series.runs.items():
            metrics["matrix"] = [[80 + 10 * class_seed, 30], [60, 40]]
    seen, unseen = plots.plot_comparison(series_list).axes[:2]
    assert [line.get_ydata().tolist() for line in seen.lines] == [[85, 50]] * 3
    assert len(seen.collections) == 3 and unseen.lines[0].get_ydata()[0] == 30


def test_every_plot_is_drawn_and_stale_ones_are_deleted(
    photo_directory, run_command, tmp_path, monkeypatch
):
    monkeypatch.setitem(report.PLOT_STYLE, "savefig.dpi", 20)
    (photo_directory / "c").rename(photo_directory / "$5_to_$10")
    run_command(photo_directory, "$5_to_$10", "--method", "cocoa", *QUICK_COCOA)
    run_command(photo_directory, "$5_to_$10", "--method", "frozen", "--tasks", 2)
    runs = tmp_path / "runs"
    out = run_command("report", runs)[1]
    kinds = {file.stem.split("-")[-1] for file in runs.glob("report/*.png")}
    assert kinds == {"my_photos", "curves", "matrix", "losses", "tsne"}
    assert (runs / "report/compare-my_photos.pdf").read_bytes().startswith(b"%PDF")
    assert len(parse_table(out, "zsldg", r"\$5_to\_\$10 harmonic_mean")) == 3

    write_files(runs, {"report/my-curves.png": "the user's own file"})
    monkeypatch.setattr(report, "create_figures", lambda results: [])
    run_command("report", runs)
    assert [file.name for file in runs.glob("report/*.p[dn][fg]")] == ["my-curves.png"]


def test_sweep_plot_has_a_point_for_each_value(photo_directory, run_command, tmp_path):
    run_command(photo_directory, "c", *QUICK_DIN, "--shots", "1,2")
    runs = sorted(
        report.load_results(tmp_path / "runs").values(),
        key=lambda run: str(run["config"]["changes"]),
    )
    figure = dict(plots.plot_sweeps(runs))["shots"]
    expected = [[i, run["scores"]["din"]["task_known"]["mH"]] for i, run in enumerate(runs, 1)]
    assert figure.axes[0].lines[0].get_xydata().tolist() == expected


def test_training_log_plot_keeps_the_last_of_repeated_steps(tmp_path):
    steps = [("task 1", 10, 5), ("task 2", 10, 9), ("task 2", 10, 4), ("task 2", 20, 3)]
    entries = [
        {"stage": stage, "phase": "networks", "step": step, "lr": loss / 10}
        | {"images_per_second": 100 * loss, "losses": {"contrastive": loss, "adversarial": -loss}}
        for stage, step, loss in steps
    ]
    write_files(tmp_path, {"log.jsonl": "\n".join(map(json.dumps, entries)) + '\n{"stage": "ta'})
    result = results.load_result(ROOT / "tests/format2/result.json")
    figure = plots.plot_training_log(result, results.read_training_log(tmp_path / "log.jsonl"))
    losses, rate, throughput = figure.axes
    assert losses.lines[0].get_xydata().tolist() == [[10, 5], [20, 4], [30, 3]]
    assert [line.get_label() for line in losses.lines[:2]] == ["contrastive", "adversarial"]
    assert (rate.lines[0].get_ydata()[0], throughput.lines[0].get_ydata()[0]) == (0.5, 500)


def test_skewed_data_shows_macro_f1():
    result = results.load_result(ROOT / "tests/format2/din/result.json")
    result["config"]["data"] = "iwildcam"
    result["scores"]["din"]["task_free"]["macro_f1"] = 12.34
    markdown = "".join(
        map(tables.format_markdown, tables.create_tables(aggregation.pool_results([result])))
    )
    column = f"{result['config']['target']} macro_f1"
    assert parse_table(markdown, "task_free", column)[0] == ["**12.3**"]


@pytest.mark.parametrize("name", ["format1", "format1/din", "format2", "format2/din"])
def test_results_of_earlier_formats_are_reported(name, tmp_path):
    file = shutil.copy(ROOT / "tests" / name / "result.json", tmp_path)
    with open(file) as text:
        stored = json.load(text)
    loaded = report.load_results(tmp_path)
    report.write_tables(loaded, tmp_path / "report")
    rows = read_csv(tmp_path)
    assert len({row["method"] for row in rows}) == len(stored["scores"])
    for row in rows:
        scores = stored["scores"][row["method"].split()[0]]
        if stored["config"]["setting"] == "continual":
            assert float(row["LS"]) == scores[row["protocol"]]["LS"] and not row["macro_f1"]
            assert plots.list_protocols(loaded[tmp_path]) == ["task_known", "task_free"]
        else:
            assert float(row["accuracy"]) == scores["accuracy"] and not row["harmonic_mean"]
