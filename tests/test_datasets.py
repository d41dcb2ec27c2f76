"""The named data sets, as synthetic files on a loopback mirror."""

import shutil
from dataclasses import fields

import pytest
import synthetic_data
from synthetic_data import QUICK_DIN

from din_cocoa import datasets, methods
from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.experiments import preflight, run_data
from din_cocoa.sources import cub, domainnet
from din_cocoa.utils.errors import InputError


@pytest.fixture
def load_split(server, tmp_path):
    server.files |= synthetic_data.create_mirror_files()
    runtime_config = RuntimeConfig(cache=tmp_path / "cache", mirror=server.url)
    return lambda *args, **options: run_data.load_split(Run(*args, **options), runtime_config)[0]


def list_domains(records):
    return sorted({record.domain for record in records})


def collect_paths(records):
    return {record.path for record in records}


def test_domainnet_runs_from_download_to_result(load_split, server, run_experiment, tmp_path):
    first = run_experiment("domainnet", "sketch", "--mirror", server.url, *QUICK_DIN)
    plan = first["out"].splitlines()[0]
    assert "recipe fast" in plan and "13.6 GB" in plan and "23 GB of disk" in plan
    assert first["classes"] == list(synthetic_data.DOMAINNET[:-1])
    assert first["images"] == {"train": 18, "test": 6, "also_in_target": 0}
    copy = (tmp_path / "cache/data/domainnet").rename(tmp_path / "copy")
    server.requests.clear()
    second = run_experiment(
        "domainnet", "sketch", "--mirror", server.url, "--data", copy, *QUICK_DIN
    )
    assert (second["directory"], server.requests) == (first["directory"], [])


def test_domainnet_zero_shot_splits(load_split):
    split = load_split("domainnet", "sketch", setting="zsldg")
    assert (split.unseen, len(split.test), len(list_domains(split.train))) == ([0, 1], 4, 5)
    assert {record.label for record in split.train} == {2, 3, 4, 5, 6}
    assert [record.path.name for record in split.seen_test] == ["test.jpg"] * 5
    assert split.train[0].whole and not load_split("domainnet", "sketch").train[0].whole
    limited = load_split("domainnet-ls", "quickdraw", setting="zsldg")
    assert list_domains(limited.train) == ["painting", "real"]
    assert load_split("domainnet126", "real").classes == list(synthetic_data.DOMAINNET[:4])
    assert (len(set(domainnet.UNSEEN_CLASSES)), len(set(cub.UNSEEN_CLASSES))) == (45, 50)


@pytest.mark.parametrize("data, target, expected", [
    ("pacs", "sketch", {"feature_mix": 3, "mix_beta": 0.6, "encoder_batch": 96}),
    ("domainnet", "sketch", {"feature_mix": 2, "mix_beta": 1, "epoch_steps": 1213}),
    ("domainnet", "clipart", {"feature_mix": 0.5, "mix_beta": 2, "epoch_steps": 1320}),
    ("domainnet", "painting", {"feature_mix": 1, "mix_beta": 2, "synthetic": 2000}),
])  # fmt: skip
def test_paper_recipe_changes_are_settings_of_cocoa(data, target, expected):
    changes = datasets.DATA[data].changes(Run(data, target, setting="dg", recipe="paper"))
    assert changes.keys() <= {field.name for field in fields(methods.STAGED["cocoa"].fast)}
    assert expected.items() <= changes.items()


def test_absent_files_are_counted_up_to_a_tenth(load_split, caplog):
    first, *others = load_split("domainnet", "sketch").train
    first.path.unlink()
    assert load_split("domainnet", "sketch").train == others
    assert f"1 of the 24 listed files are absent, such as {first.path}" in caplog.text
    others[0].path.unlink()
    with pytest.raises(InputError, match="2 of the 24 listed files are absent.*groundtruth/"):
        load_split("domainnet", "sketch")


def test_pickle_with_another_checksum_is_not_opened(load_split, server, tmp_path):
    with pytest.raises(InputError, match="not unpickled"):
        domainnet.load_word2vec(["axe"], RuntimeConfig(cache=tmp_path, mirror=server.url))


def test_iwildcam_has_english_names_and_skewed_metrics(load_split, server, run_experiment):
    split = load_split("iwildcam", "test")
    assert split.classes == ["empty", "brocket (mazama a)", "brocket (mazama b)", "puma"]
    assert (list_domains(split.train), list_domains(split.test)) == (["3", "7"], ["11", "9"])
    assert split.test[0].whole
    out = run_experiment("iwildcam", "--mirror", server.url, "--method", "gda", "--tasks", 4)["out"]
    assert "task_free_per_class" in out and "macro_f1" in out
    assert "2 of the tasks had no test image" in out and "2 of the classes had no test image" in out


@pytest.mark.parametrize("setting", ["continual", "zsldg", "dg"])
@pytest.mark.parametrize("validate", [False, True])
def test_no_cub_photo_is_both_trained_on_and_scored(load_split, setting, validate):
    split = load_split("cub-c", "fog", setting=setting, validate=validate)
    target_paths = collect_paths(load_split("cub-c", "fog", setting=setting).test)
    assert collect_paths(split.train).isdisjoint(collect_paths(split.test) | target_paths)
    assert list_domains(split.test) == ["motion_blur" if validate else "fog"]
    assert "fog" not in list_domains(split.train) and not split.seen_test
    assert collect_paths(split.test).isdisjoint(target_paths) == validate


def test_cub_has_unseen_classes_and_attributes(load_split):
    split = load_split("cub-c", "snow", setting="zsldg")
    assert (split.unseen, split.attributes[3].tolist()) == ([3, 4], [3, 9, 50])
    assert {(r.domain == "real", r.severity) for r in split.train} == {(True, 0), (False, 5)}


def test_pacs_validates_on_the_source_crossval_lists(load_split):
    split = load_split("pacs", "photo", setting="dg")
    labels = [(record.label, record.path.parent.name) for record in split.test]
    assert labels == [(0, "dog"), (1, "elephant"), (2, "giraffe")]
    assert {record.path.name for record in split.validation} == {"crossval.jpg"}
    assert list_domains(split.validation) == ["art_painting", "cartoon", "sketch"]
    validated = load_split("pacs", "photo", setting="dg", validate=True)
    assert (validated.test, validated.validation) == (split.validation, [])


@pytest.mark.parametrize("name, classes", [("awa2", "edcba"), ("flo", "12345")])
def test_mat_files_count_from_one(load_split, name, classes):
    split = load_split(name, "unseen", setting="zsl")
    assert (split.classes, split.unseen, split.attributes.shape) == (list(classes), [0, 3], (5, 6))
    rows = [(int(split.features[int(r.path.name), 0]), r.label) for r in split.test[:3]]
    assert rows == [(1, 0), (3, 3), (6, 0)]
    assert [(r.path.name, r.label) for r in split.seen_test] == [("15", 2), ("17", 1), ("19", 4)]


def test_too_little_disk_is_refused_before_any_download(server, run_command, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=15 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    code, _, err = run_command("domainnet", "sketch", "--mirror", server.url)
    assert (code, server.requests) == (1, []) and "has 15.0 free" in err


@pytest.mark.parametrize("setting, pixel_gb", [("continual", 15), ("zsldg", 34.5)])
def test_disk_estimate_includes_decoded_pixels(tmp_path, setting, pixel_gb):
    runs = [Run("domainnet", "sketch", setting=setting, recipe="paper")]
    estimate = preflight.estimate_disk(runs, runs, RuntimeConfig(cache=tmp_path, cache_gb=30))
    assert dict(estimate.required_bytes)[tmp_path] == pytest.approx((2.76 + pixel_gb) * 1e9)


def test_backbone_is_fetched_before_the_data(server, run_command, monkeypatch):
    def fail_download(name):
        raise OSError("cannot download the weights")

    monkeypatch.setattr("din_cocoa.encoders.weights.fetch_backbone_files", fail_download)
    code, _, err = run_command("domainnet", "sketch", "--mirror", server.url)
    assert (code, server.requests, err) == (1, [], "error: cannot download the weights\n")
