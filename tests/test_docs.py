"""What the docs and docstrings tell people to run."""

import hashlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import synthetic_data
from synthetic_data import CLASSES, ROOT

from din_cocoa import datasets, methods
from din_cocoa.classifier import training
from din_cocoa.cli.experiment_commands import create_experiment_parser
from din_cocoa.cli.sweep_output import run_sweep
from din_cocoa.config import RuntimeConfig, get_setting_names
from din_cocoa.experiments import planning
from din_cocoa.sources import domainnet

SHORT_SCHEDULE = {"epochs": 1, "prompt_epochs": 4, "min_steps": 1, "classifier_epochs": 1}
SHORT_SCHEDULE |= {"encoder_epochs": 1, "epoch_steps": 1, "encoder_batch": 8}
SHORT_SCHEDULE |= {"gan_epochs": 1, "gan_width": 8, "gan_batch": 64}


def read_page(name):
    return (ROOT / name).read_text("utf-8")


def list_snippets(name):
    return re.findall(r"```python\n(.*?)```", read_page(name), re.S)


def run_python(*arguments, **options):
    argv = [sys.executable, *map(str, arguments)]
    process = subprocess.run(argv, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("reproduce")


@pytest.mark.parametrize(
    "line", re.findall(r"^bash run\.sh (?!report)(.*)", read_page("docs/reproduce.md"), re.M)
)
def test_reproduction_commands(
    line, server, create_tiny_clip, shared_directory, monkeypatch, capsys
):
    """Each method's last run, on synthetic data and a small CLIP, with a short schedule."""
    server.files |= synthetic_data.create_mirror_files()
    checksum = hashlib.sha256(server.files[domainnet.WORD2VEC.path]).hexdigest()
    monkeypatch.setattr(domainnet, "WORD2VEC", domainnet.WORD2VEC._replace(sha256=checksum))
    directories = shared_directory / "runs", shared_directory / "cache"
    runtime_config = RuntimeConfig(*directories, mirror=server.url, device="cpu")
    runs = planning.plan_runs(create_experiment_parser().parse_args(shlex.split(line)))
    for run in {run.method: run for run in runs}.values():
        names = get_setting_names(methods.get_method_class(run).fast)
        changes = run.changes | {
            name: SHORT_SCHEDULE[name] for name in SHORT_SCHEDULE.keys() & names
        }
        run_sweep(
            [replace(run, backbone=create_tiny_clip()[1], tasks=2, changes=changes)], runtime_config
        )
        assert re.search(rf"^\w+ +{run.method} +\d+\.\d", capsys.readouterr().out, re.M)


# One interpreter, since importing torch is slow. Each directory's modules are then unloaded.
DOCTEST_SCRIPT = """
import doctest, importlib, pathlib, sys
for directory in map(pathlib.Path, sys.argv[1:]):
    sys.path.insert(0, str(directory))
    names = [file.stem for file in directory.glob("*.py")]
    outcomes = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert any(o.attempted for o in outcomes) and not any(o.failed for o in outcomes), names
    assert "din_cocoa" not in sys.modules
    sys.path.pop(0)
    for name in names:
        del sys.modules[name]
"""


def test_each_module_runs_its_example_when_copied_alone(tmp_path):
    groups = ["din clip_model", "cocoa", "data", "metrics", "prototypes"]
    for group in groups:
        files = {f"{name}.py": read_page(f"{name}.py") for name in group.split()}
        synthetic_data.write_files(tmp_path / group, files)
    run_python("-Ec", DOCTEST_SCRIPT, *(tmp_path / group for group in groups), cwd=tmp_path)


def test_adding_a_method_and_a_data_set(photo_directory, run_experiment, monkeypatch):
    """Each example runs as if it stood at the end of its file."""
    monkeypatch.setattr(methods, "CONTINUAL", dict(methods.CONTINUAL))
    monkeypatch.setattr(datasets, "DATA", dict(datasets.DATA))
    for module, snippet in zip(
        (methods, datasets), list_snippets("docs/extending.md"), strict=True
    ):
        exec(snippet, dict(vars(module)))
    for domain, style in zip("abc", ("photo", "cartoon", "sketch"), strict=True):
        (photo_directory / domain).rename(photo_directory / style)
    run = run_experiment(
        "my-animals", "sketch", "--data", photo_directory, "--method", "nearest", "--pace", 0.99
    )
    assert (len(run["tasks"]), run["config"]["settings"]["pace"]) == (3, 0.99)
    assert (
        run["scores"]["nearest"]["task_free"]["LS"]
        > 80
        > run["scores"]["frozen"]["task_free"]["LS"]
    )


def test_wheel_runs_the_readme_example_beside_user_modules(tmp_path, create_tiny_clip):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"din_cocoa"}
        assert "din_cocoa/demo/images.zip" in wheel.namelist()
    user_modules = dict.fromkeys(
        ["data.py", "metrics.py", "din.py", "clip_model.py"], "raise SystemExit(9)"
    )
    home = synthetic_data.write_files(tmp_path / "home", user_modules)
    synthetic_data.write_photos(home, ["photos"], ["deer", "owl"], count=9)
    synthetic_data.write_files(home, {"new_site/owl.png": synthetic_data.encode_image("owl")})
    preamble = (
        f"import din_cocoa\ndin_cocoa.classifier.training.BACKBONE = {create_tiny_clip()[1]!r}\n"
    )
    preamble += "print(din_cocoa.din.__file__)\n"
    hub = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}
    paths = {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(home)}
    out = run_python(
        "-c", preamble + list_snippets("README.md")[0], cwd=home, env=os.environ | hub | paths
    )
    assert out.startswith(str(tmp_path / "site/din_cocoa/din.py")) and "new_site/owl.png" in out


def test_run_sh_works_from_a_directory_with_spaces_and_its_own_modules(tmp_path):
    user_modules = dict.fromkeys(["data.py", "din_cocoa.py"], "1 / 0")
    directory = synthetic_data.write_files(tmp_path / "my work", user_modules)
    argv = ["env", f"PYTHON={sys.executable}", "COLUMNS=200", "bash", ROOT / "run.sh", "--help"]
    process = subprocess.run(argv, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0 and "--adversarial-weight" in process.stdout


def run_bench(name, *arguments):
    """Runs a script of bench/ in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr("din_cocoa.cache.Cache.__init__.__defaults__", (os.devnull, 0))
        runpy.run_path(str(ROOT / "bench" / f"{name}.py"), run_name="__main__")


def test_bench_tables(photo_directory, run_command, create_tiny_clip, tmp_path, capsys):
    assert run_command(photo_directory, "b,c", "--method", "prototypes", "--tasks", 2)[0] == 0
    scores = [
        json.loads(file.read_text())["scores"] for file in tmp_path.glob("runs/*/result.json")
    ]
    mean = sum(row["prototypes"]["task_free"]["LS"] for row in scores) / 2
    run_bench("tables", tmp_path / "runs")
    assert re.search(rf"prototypes.* \| {mean:.1f} \|", capsys.readouterr().out)
    run_bench("stress", create_tiny_clip()[1], photo_directory)
    assert len(re.findall(r"[+-]\d+\.\d \(", capsys.readouterr().out)) == 2


def test_bench_camera_traps(create_tiny_clip, tmp_path, capsys):
    frames = {
        f"{name}/seq{i}/{name}{i}.jpg": synthetic_data.encode_image(name, i, kind="JPEG")
        for name in CLASSES
        for i in range(4)
    }
    box = [{"category": "1", "conf": 1, "bbox": [0, 0, 1, 1]}]
    boxes = json.dumps({"images": [{"file": name, "detections": box} for name in frames]})
    synthetic_data.write_files(tmp_path, {"boxes.json": boxes})
    photos = synthetic_data.write_files(tmp_path / "photos", frames)
    run_bench("traps", photos, tmp_path / "boxes.json", photos / "owl", create_tiny_clip()[1])
    assert capsys.readouterr().out.count("| 100.0 ± 0.0 | 100.0 ± 0.0 |") == 2


def test_bench_scale(create_tiny_clip, monkeypatch, capsys):
    monkeypatch.setattr(training, "BACKBONE", create_tiny_clip()[1])
    run_bench("scale", "model", 0.01)
    assert re.search(r"\| `forget` a class \| \d", capsys.readouterr().out)
