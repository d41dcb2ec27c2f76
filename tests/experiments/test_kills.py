"""Processes killed at random times, and concurrent ones, give the uninterrupted result."""

import multiprocessing
import random
import shutil
import time

import pytest
import synthetic_data
import torch
from synthetic_data import CLASSES, QUICK_COCOA, QUICK_DIN

from din_cocoa.cli import main as cli
from din_cocoa.utils import serialization

CONTEXT = multiprocessing.get_context("forkserver")  # children start with torch imported
CONTEXT.set_forkserver_preload(
    ["din_cocoa.cli.main", "torch._dynamo", "open_clip", "pytest", "scipy.io"]
)
METHOD_FLAGS = {
    "din whole": (*QUICK_DIN, "--whole-nets", "yes", "--epochs", 1),
    "cocoa": ("--method", "cocoa", *QUICK_COCOA),
}


def run_main(arguments):
    usage = shutil.disk_usage(".")._replace(free=10**12)
    shutil.disk_usage = lambda path: usage  # synthetic archives declare real sizes
    raise SystemExit(cli.main(list(map(str, arguments))))


def start_process(arguments):
    process = CONTEXT.Process(target=run_main, args=(arguments,))
    process.start()
    return process


def run_with_timeout(arguments, timeout=None):
    """Whether the command finished before it was killed."""
    process = start_process(arguments)
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    return process.exitcode == 0


def assert_survives_kills(arguments, reset, load_output, kill_count=3, check_after_kill=lambda: 0):
    timeouts = random.Random(0)
    reset()
    start_time = time.monotonic()
    run_with_timeout(arguments)
    max_timeout = time.monotonic() - start_time
    expected = load_output()
    reset()
    while True:
        if not run_with_timeout(
            arguments, timeouts.uniform(0, max_timeout) if kill_count else None
        ):
            kill_count -= 1
            check_after_kill()
            continue
        torch.testing.assert_close(load_output(), expected, atol=0, rtol=0)
        if not kill_count:
            return
        max_timeout *= 0.5
        reset()


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "work"


@pytest.fixture
def flags(directory, create_tiny_clip):
    return "--cache", directory, "--backbone", create_tiny_clip()[1], "--device", "cpu"


def load_run(directory, pattern="*"):
    """A finished run's weights and accuracies."""
    (file,) = directory.glob(f"{pattern}/result.json")
    rows = serialization.load_result(file)["scores"].values()
    accuracies = [row["task_free"]["matrix"] if "task_free" in row else row for row in rows]
    return serialization.load_tensors(file.with_name("checkpoint.safetensors"))[0], accuracies


def assert_run_survives_kills(arguments, directory):
    assert_survives_kills(
        (*arguments, "--out", directory),
        reset=lambda: shutil.rmtree(directory, ignore_errors=True),
        load_output=lambda: load_run(directory),
    )


@pytest.mark.parametrize("method_flags", METHOD_FLAGS.values(), ids=METHOD_FLAGS)
def test_killed_training(photo_directory, directory, flags, method_flags):
    assert_run_survives_kills((photo_directory, "c", *method_flags, *flags), directory)


def test_killed_download_and_encoding(server, directory, flags):
    server.files |= synthetic_data.create_mirror_files()
    server.delay = 0.05
    arguments = ("domainnet", "sketch", "--method", "prototypes", "--tasks", 2)
    assert_run_survives_kills((*arguments, "--mirror", server.url, *flags), directory)


def test_killed_model_update(photo_directory, directory, flags, run_command, tmp_path):
    old_model, model = tmp_path / "old", tmp_path / "new"
    run_command(
        "learn", old_model, synthetic_data.write_photos(tmp_path / "first", "z", CLASSES[:2])
    )

    def reset():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copy(old_model, model)

    def load_model():
        return serialization.load_tensors(model)[0]

    def assert_old_or_new():
        assert len(load_model()["vectors"]) in (4, 4 + 36)

    assert_survives_kills(
        ("learn", model, photo_directory, *flags), reset, load_model, 3, assert_old_or_new
    )


def test_concurrent_commands_share_a_cache_that_is_too_small(
    photo_directory, directory, flags, tmp_path
):
    arguments = (photo_directory, "--method", "gda", *flags)
    shared_flags = ("--cache-gb", 35e-6, "--out", directory)
    processes = [start_process((*arguments, *shared_flags, target)) for target in "bc"]
    assert [process.join() or process.exitcode for process in processes] == [0, 0]
    run_with_timeout((*arguments, "b,c", "--out", tmp_path / "serial"))
    for pattern in ("*-b-*", "*-c-*"):
        expected = load_run(tmp_path / "serial", pattern)
        torch.testing.assert_close(load_run(directory, pattern), expected, atol=0, rtol=0)
