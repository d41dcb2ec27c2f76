"""Whole runs, through the command line."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from synthetic_data import (
    CLASSES,
    QUICK_COCOA,
    QUICK_DIN,
    ROOT,
    encode_image,
    get_short_schedule_flags,
    write_files,
    write_photos,
)

from din_cocoa import din, methods
from din_cocoa.encoders import backbones
from din_cocoa.experiments import checkpoint, fingerprint
from din_cocoa.utils import serialization

QUICK_BASELINE = ("--min-steps", 2, "--tasks", 2)
WHOLE_COCOA = ("--recipe", "paper", "--encoder-epochs", 1, "--gan-epochs", 1, "--encoder-batch", 8)
METHOD_FLAGS = {
    "din": QUICK_DIN,
    "din whole": (*QUICK_DIN, "--recipe", "paper", "--epochs", 1),
    "cocoa": ("--method", "cocoa", *QUICK_COCOA),
    "cocoa whole": ("--method", "cocoa", *WHOLE_COCOA, *QUICK_COCOA),
    "fclswgan": ("--method", "fclswgan", *QUICK_COCOA),
} | {
    name: ("--method", name, *get_short_schedule_flags(name), "--tasks", 2)
    for name in ("ewc", "cumix", "cnzsl", "igczsl", "gda", "logistic", "prototypes")
}


def assert_same_weights(*results):
    files = (Path(result["directory"], "checkpoint.safetensors") for result in results)
    first, second = (serialization.load_tensors(file)[0] for file in files)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def load_results(directory, pattern="*"):
    return [serialization.load_result(file) for file in directory.glob(f"{pattern}/result.json")]


def create_raiser(error):
    def raise_error(*arguments, **options):
        raise error

    return raise_error


@pytest.fixture
def encoded_counts(monkeypatch):
    """The number of distinct images in each batch that is encoded. CUDA pads its batches."""
    counts = []
    encode_batch = backbones.Encoder.encode_batch

    def count_and_encode(encoder, pixels):
        counts.append(sum(bool(image.any()) for image in pixels.flatten(1).unique(dim=0)))
        return encode_batch(encoder, pixels)

    monkeypatch.setattr(backbones.Encoder, "encode_batch", count_and_encode)
    return counts


def test_result_file_records_the_run(photo_directory, run_experiment):
    run = run_experiment(photo_directory, "c", *QUICK_DIN, "--device", "cpu")
    assert (run["format"], run["classes"]) == (serialization.FORMAT, list(CLASSES))
    assert sorted(sum(run["tasks"], [])) == list(range(6))
    assert list(run["scores"]) == ["din", "din+", "frozen"]
    expected_keys = {"LS", "mS", "mU", "mH", "BWT", "matrix", "macro_f1"}
    assert run["scores"]["din"]["task_routed"].keys() == expected_keys
    assert run["scores"]["frozen"]["task_known"]["BWT"] == 0
    assert run["config"]["precision"] == "fp32"
    assert "recipe fast (the other is --recipe paper)" in run["out"].splitlines()[0]


@pytest.mark.parametrize("flags", METHOD_FLAGS.values(), ids=METHOD_FLAGS)
def test_resumed_run_equals_an_uninterrupted_one(
    photo_directory, run_command, run_experiment, monkeypatch, tmp_path, flags
):
    uninterrupted = run_experiment(
        photo_directory, "c", *flags, "--out", tmp_path / "uninterrupted"
    )
    save = checkpoint.Checkpoint.save

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.Checkpoint, "save", save_and_interrupt)
    codes = [run_command(photo_directory, "c", *flags)[0] for _ in range(3)]
    assert codes[:2] == [130, 130]
    resumed = run_experiment(photo_directory, "c", *flags)
    assert resumed["scores"] == uninterrupted["scores"]
    assert_same_weights(uninterrupted, resumed)


@pytest.mark.parametrize("name", ["din", "din whole", "cocoa", "cocoa whole", "igczsl"])
def test_no_target_image_or_label_reaches_training(photo_directory, run_experiment, name):
    first = run_experiment(photo_directory, "c", *METHOD_FLAGS[name])
    pairs = zip(CLASSES, CLASSES[::-1], strict=True)
    write_files(
        photo_directory,
        {f"c/{c}/{i}.png": encode_image(other, i) for c, other in pairs for i in range(2)},
    )
    second = run_experiment(photo_directory, "c", *METHOD_FLAGS[name])
    assert first["directory"] != second["directory"]
    assert_same_weights(first, second)


def test_no_unseen_class_reaches_training(photo_directory, run_experiment, tmp_path):
    first = run_experiment(photo_directory, "c", *METHOD_FLAGS["cocoa"])
    seen, unseen = first["tasks"]
    write_files(
        photo_directory, {f"a/{CLASSES[label]}/0.png": encode_image("other") for label in unseen}
    )
    second = run_experiment(
        photo_directory, "c", *METHOD_FLAGS["cocoa"], "--out", tmp_path / "again"
    )
    assert set(seen).isdisjoint(unseen)
    assert_same_weights(first, second)


def test_copied_directory_keeps_its_finished_run(photo_directory, run_experiment, tmp_path):
    copy = write_photos(
        tmp_path / "elsewhere/copy", "cba", CLASSES[::-1]
    )  # created in another order
    first, second = (
        run_experiment(root, "c", *METHOD_FLAGS["gda"]) for root in (photo_directory, copy)
    )
    assert first["directory"] == second["directory"]
    assert "trained" in first["err"] and "trained" not in second["err"]


def test_grid_encodes_once_and_skips_finished_runs(
    photo_directory, run_command, encoded_counts, tmp_path
):
    arguments = (photo_directory, "all", "--method", "frozen,finetune", *QUICK_BASELINE)
    assert run_command(*arguments)[0] == 0
    assert sum(encoded_counts) == 36
    times = {file: file.stat().st_mtime_ns for file in tmp_path.glob("runs/*/result.json")}
    assert run_command(*arguments, "--lr", f"{methods.CONTINUAL['finetune'].fast.lr},0.123")[0] == 0
    rates = [run["config"]["changes"].get("lr") for run in load_results(tmp_path / "runs")]
    assert (len(times), rates.count(None), rates.count(0.123)) == (6, 6, 3)
    assert all(file.stat().st_mtime_ns == time for file, time in times.items())


def test_runs_share_a_trained_encoder(photo_directory, run_command):
    flags = ("--method", "agg,cocoa,fclswgan", "--encoder", "agg", *QUICK_COCOA)
    code, _, err = run_command(photo_directory, "c", *flags)
    assert (code, err.count("encoder trained"), err.count("generator trained")) == (0, 1, 2)


def test_non_finite_loss_stops_one_run_and_not_the_grid(
    photo_directory, run_command, tmp_path, monkeypatch
):
    monkeypatch.setattr(din, "compute_disentangling_loss", lambda local, _: local.sum() * torch.nan)
    code, _, err = run_command(photo_directory, "c", *QUICK_DIN, "--local-nets", "yes,no")
    assert code == 1 and "Non-finite loss" in err and "1 of 2 runs failed" in err
    assert len(load_results(tmp_path / "runs")) == 1


def test_changed_image_or_backbone_is_encoded_again(
    photo_directory, run_experiment, encoded_counts, create_tiny_clip
):
    run_experiment(photo_directory, "c", "--method", "frozen")
    encoded_counts.clear()
    file = photo_directory / "a/owl/0.png"
    status = file.stat()
    file.write_bytes(encode_image("other"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    run_experiment(photo_directory, "c", "--method", "frozen")
    assert encoded_counts == [1]
    run_experiment(
        photo_directory, "c", "--method", "frozen", "--backbone", create_tiny_clip("vit")[1]
    )
    assert sum(encoded_counts) == 1 + 36


def test_damaged_cache_and_checkpoint_are_rebuilt(photo_directory, run_experiment, tmp_path):
    first = run_experiment(photo_directory, "c", *QUICK_DIN)
    directory = Path(first["directory"])
    (directory / "result.json").unlink()
    for file in (tmp_path / "cache/features.sqlite", directory / "checkpoint.safetensors"):
        file.write_bytes(file.read_bytes()[:-9000] + b"different" * 1000)
    assert run_experiment(photo_directory, "c", *QUICK_DIN)["scores"] == first["scores"]


@pytest.mark.parametrize("limit", [0, 40_000])
def test_cache_limit_does_not_change_the_result(photo_directory, run_experiment, tmp_path, limit):
    limited = run_experiment(photo_directory, "c", *METHOD_FLAGS["gda"], "--cache-gb", limit / 1e9)
    size = sum(file.stat().st_size for file in tmp_path.glob("cache/features*"))
    assert size <= max(limit, 16384)  # the size of an empty database
    unlimited = run_experiment(
        photo_directory, "c", *METHOD_FLAGS["gda"], "--out", tmp_path / "unlimited"
    )
    assert limited["scores"] == unlimited["scores"]


@pytest.mark.parametrize("name", ["din", "din whole", "cocoa whole"])
def test_unreadable_images_are_named_and_left_out(
    photo_directory, run_experiment, name, monkeypatch
):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4000)
    for c in CLASSES:
        write_files(
            photo_directory,
            {f"a/{c}/cut.jpg": encode_image(c, kind="JPEG")[:-200], f"c/{c}/empty.png": b""},
        )
        Image.new("L", (100, 100)).save(photo_directory / "b" / c / "huge.png")
    run = run_experiment(photo_directory, "c", *METHOD_FLAGS[name])
    assert {Path(path).name for path in run["left_out"]} == {"cut.jpg", "empty.png", "huge.png"}
    assert all(path in run["err"] for path in run["left_out"]) and "left out" in run["out"]


@pytest.mark.parametrize("method", methods.CONTINUAL)
def test_classes_may_be_missing_from_a_domain(tmp_path, run_experiment, method):
    root = write_photos(tmp_path / "sparse", "a", CLASSES[:3], count=1)
    write_photos(root, "b", CLASSES[1:4], count=1)
    run = run_experiment(
        root, "b", "--method", method, *get_short_schedule_flags(method), "--non-uniform"
    )
    last_row = run["scores"][method]["task_free"]["matrix"][-1]
    assert [accuracy is None for accuracy in last_row] == [task == [0] for task in run["tasks"]]
    assert run["images"] == {"train": 3, "test": 3, "also_in_target": 0}
    assert "1 of the tasks had no test image" in run["out"]


def test_failures_during_a_run_get_one_line(photo_directory, run_command, monkeypatch):
    def get_error(*arguments):
        code, _, err = run_command(photo_directory, "c", *arguments)
        assert (code, err.count("\n")) == (1, 1)
        return err

    assert "'gpu'" in get_error("--device", "gpu")
    assert "--tasks 9 exceeds the 6 classes" in get_error("--tasks", 9)
    assert "Not a directory" in get_error("--out", photo_directory / "a/owl/0.png/runs")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", create_raiser(OSError(28, "No space left on device")))
        assert "checkpoint.safetensors: No space left" in get_error(*QUICK_DIN)
    with monkeypatch.context() as patch:
        patch.setattr(din, "train_task", create_raiser(torch.OutOfMemoryError()))
        assert "out of memory: lower --micro-batch" in get_error(*QUICK_DIN)
    shutil.copytree(photo_directory / "a/owl", photo_directory / "a" / ("x " * 90 + "y"))
    assert "x x x y" in get_error()


# Each rank runs this. One run of each kind fails: separate (frozen) and joint (din without L_t).
TORCHRUN_SCRIPT = """
import sys
from din_cocoa.cli import main
from din_cocoa.experiments import runner

def run_or_fail(run, *arguments, run_experiment=runner.run_experiment):
    if run.method == "frozen" or run.changes.get("local_nets") is False:
        raise FloatingPointError("injected")
    return run_experiment(run, *arguments)

runner.run_experiment = run_or_fail
sys.exit(main.main())
"""


def test_torchrun_finishes_the_other_runs_after_a_failure(
    photo_directory, create_tiny_clip, run_experiment, tmp_path
):
    flags = [*METHOD_FLAGS["din whole"], "--backbone", create_tiny_clip()[1], "--device", "cpu"]
    arguments = [
        photo_directory,
        "c",
        *flags,
        "--method",
        "frozen,finetune,gda,din",
        "--local-nets",
        "no,yes",
    ]
    arguments += ["--out", tmp_path / "ranks", "--cache", tmp_path / "cache"]
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    script = write_files(tmp_path, {"rank.py": TORCHRUN_SCRIPT}) / "rank.py"
    process = subprocess.run(
        [sys.executable, *launcher.split(), script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode != 0 and "failed: injected" in process.stderr
    finished = {run["config"]["method"]: run for run in load_results(tmp_path / "ranks")}
    assert finished.keys() == {"finetune", "gda", "din"}, process.stderr
    alone = run_experiment(photo_directory, "c", *METHOD_FLAGS["gda"], "--device", "cpu")
    assert finished["gda"]["scores"] == alone["scores"]


def test_micro_batch_is_not_part_of_the_identity(photo_directory, run_experiment):
    first = run_experiment(photo_directory, "c", *METHOD_FLAGS["din whole"])
    second = run_experiment(photo_directory, "c", *METHOD_FLAGS["din whole"], "--micro-batch", 3)
    assert second["directory"] == first["directory"] and "trained" not in second["err"]


def test_whole_networks_encode_only_the_target(photo_directory, run_experiment, encoded_counts):
    run_experiment(
        photo_directory, "c", "--method", "finetune", "--whole-nets", "yes", *QUICK_BASELINE
    )
    assert sum(encoded_counts) == 12  # for frozen CLIP's row


def test_seconds_exclude_encoding(photo_directory, run_experiment, monkeypatch):
    clock = [0.0]
    encode_batch = backbones.Encoder.encode_batch

    def encode_slowly(encoder, pixels):
        clock[0] += 100
        return encode_batch(encoder, pixels)

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(backbones.Encoder, "encode_batch", encode_slowly)
    assert run_experiment(photo_directory, "c", "--method", "gda")["seconds"] == 0 < clock[0]


def test_image_that_the_target_has_is_not_trained_on(photo_directory, run_experiment):
    shutil.copy(photo_directory / "c/owl/0.png", photo_directory / "a/owl/copy.png")
    Image.open(photo_directory / "c/elk/1.png").save(photo_directory / "b/elk/resaved.bmp")
    run = run_experiment(photo_directory, "c", "--method", "prototypes")
    assert run["images"] == {"train": 24, "test": 12, "also_in_target": 2}
    assert "2 training images are also in the target" in run["out"]


@pytest.mark.pretrained
def test_second_encoder_serves_the_methods_that_read_features(
    tmp_path, run_command, create_tiny_clip
):
    both = f"{create_tiny_clip()[1]}+dinov2-small"
    arguments = (
        write_photos(tmp_path / "few", "ab", CLASSES[:4], count=1),
        "b",
        "--backbone",
        both,
    )
    assert run_command(*arguments, "--method", "din,gda,cnzsl", *QUICK_DIN)[0] == 0
    assert run_command(*arguments, *METHOD_FLAGS["cocoa"], "--encoder", "agg")[0] == 0
    encoders = {}
    for run in load_results(tmp_path / "runs"):
        encoders |= run["encoders"]
    assert {name for name in encoders if encoders[name] != both} == {"din", "frozen"}
    assert len(encoders) == 7
    (file,) = tmp_path.glob("runs/*-gda-*/checkpoint.safetensors")
    assert serialization.load_tensors(file)[0]["moments.sums"].shape == (4, 32 + 384 + 384)


def test_edited_method_runs_again_and_is_never_pooled(
    photo_directory, run_experiment, run_command, monkeypatch
):
    old = run_experiment(photo_directory, "c", "--method", "gda")
    edited_code = old["config"]["code"].split("-")[0] + "-edited"
    monkeypatch.setattr(fingerprint, "compute_fingerprint", lambda method: edited_code)
    new = run_experiment(photo_directory, "c", "--method", "gda")
    assert old["directory"] != new["directory"] and "trained" in new["err"]
    monkeypatch.setattr("din_cocoa.reporting.report.create_figures", lambda results: [])
    out = run_command("report", Path(new["directory"]).parent)[1]
    assert out.count("| gda code=") == 6 and out.count("| frozen |") == 3 and "±" not in out
