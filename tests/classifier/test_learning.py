"""`learn`, `rename` and `undo`."""

import os
import shutil
from itertools import permutations
from pathlib import Path

import pytest
from classifier_fixtures import (
    ANIMAL,
    NO_CACHE,
    assert_same_model,
    count_photos,
    model_fixture,  # noqa: F401
    predict_labels,
    site_fixture,  # noqa: F401
    write_detections,
)
from PIL import Image, PngImagePlugin
from synthetic_data import CLASSES, encode_image, write_files, write_photos

import din_cocoa
from din_cocoa.classifier import model_file


def test_learning_in_steps_equals_learning_once(model, run_command, tmp_path):
    for domains, classes in [("abc", CLASSES[3:]), ("ab", CLASSES[:4]), ("c", CLASSES[:3])]:
        step = write_photos(tmp_path / "step", domains, classes)
        code, out, _ = run_command("learn", tmp_path / "steps", step)
        shutil.rmtree(step)
    assert code == 0 and "now knows 6 classes" in out
    assert_same_model(model, tmp_path / "steps")


@pytest.mark.parametrize("class_name, elk_count", [("owl", 2), ("elk", 3)])
def test_a_photo_in_two_directories_is_independent_of_order(
    run_command, tmp_path, class_name, elk_count
):
    first = write_photos(tmp_path / "first", "a", ["owl", "elk"])
    second = write_photos(tmp_path / "second", "b", ["hare"])
    write_files(second, {f"b/{class_name}/copy.png": encode_image("owl", "a", 0)})
    models = [tmp_path / "forward", tmp_path / "backward"]
    for model, order in zip(models, permutations([first, second]), strict=True):
        outputs = [run_command("learn", model, directory, "--layout", 2)[1] for directory in order]
        assert ("a copy in another class" in outputs[1]) == (class_name == "elk")
    assert_same_model(*models)
    assert count_photos(models[0]) == {"elk": elk_count, "hare": 2, "owl": 2}


def test_a_copy_counts_once_whatever_its_metadata(model, photo_directory, tmp_path, capsys):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Author", "someone")
    again = write_files(tmp_path / "again", {"Red Fox/copy.png": encode_image("red_fox", "a", 0)})
    Image.open(photo_directory / "a/red_fox/0.png").save(
        again / "Red Fox/tagged.png", pnginfo=metadata
    )
    summary = din_cocoa.learn(model, again, cache=tmp_path / "cache")
    assert (summary.new_images, summary.learned_classes) == (0, ["red_fox"])
    assert count_photos(model) == dict.fromkeys(CLASSES, 6) and not capsys.readouterr().out


def test_a_mislabelled_photo_is_reported_and_corrected_by_moving(
    model, photo_directory, run_command, tmp_path
):
    (photo_directory / "b/owl/1.png").rename(photo_directory / "b/elk/stray.png")
    assert (
        "my photos/b/elk/stray.png looks like owl"
        in run_command("learn", tmp_path / "m", photo_directory)[1]
    )
    (photo_directory / "b/elk/stray.png").rename(photo_directory / "b/owl/1.png")
    out = run_command("learn", tmp_path / "m", photo_directory)[1]
    assert "1 from elk to owl" in out and "mislabelled" not in out
    assert_same_model(model, tmp_path / "m")


@pytest.mark.parametrize("mistake", ["season", "class directory", "table"])
def test_emptying_a_class_needs_force(model, photo_directory, run_command, tmp_path, mistake):
    files = sorted(photo_directory.glob("*/owl/*"))
    if mistake == "season":
        copies = {
            f"{('Creek', 'Ridge')[i % 2]}/{i}.png": x.read_bytes() for i, x in enumerate(files)
        }
        source = write_files(tmp_path / "season", copies)
    elif mistake == "table":
        source = tmp_path / "labels.csv"
        source.write_text("path,class\n" + "".join(f"{file},Creek\n" for file in files))
    else:
        source = tmp_path / "owl"
        for index, file in enumerate(files):
            write_files(source, {f"{('Creek', 'Ridge')[index % 2]}/{index}.png": file.read_bytes()})
            file.unlink()
    original = model.read_bytes()
    code, _, err = run_command("learn", model, source)
    assert (code, model.read_bytes()) == (1, original)
    assert "every photo of owl as Creek" in err and "--force" in err
    assert run_command("learn", model, source, "--force")[0] == 0 and "owl" not in count_photos(
        model
    )
    din_cocoa.undo(model)
    assert model.read_bytes() == original


def test_undo_restores_the_last_change(model, site, run_command):
    original = model.read_bytes()
    assert "no change to undo" in run_command("undo", model)[2]
    model.chmod(0o600)
    for words in [("learn", site), ("forget", "owl"), ("rename", "owl", "hawk")]:
        assert run_command(words[0], model, *words[1:])[0] == 0
        changed = model.read_bytes()
        run_command(
            words[0], model, *words[1:]
        )  # a repetition changes nothing, and keeps the backup
        for expected in (original, changed, original):
            assert run_command("undo", model)[0] == 0 and model.read_bytes() == expected
    previous = model_file.get_previous_path(model)
    assert previous.stat().st_mode == model.stat().st_mode
    previous.write_bytes(changed[:-9])
    assert "damaged" in run_command("undo", model)[2] and model.read_bytes() == original


def test_an_interrupted_update_leaves_the_old_model(model, site, run_command, monkeypatch):
    def interrupt(file):
        raise KeyboardInterrupt

    original = model.read_bytes()
    write_files(model.parent, {f".{model.name}.killed.part/new": "partial"})
    monkeypatch.setattr(os, "fsync", interrupt)
    assert run_command("learn", model, site)[0] == 130
    assert model.read_bytes() == original and not list(model.parent.glob(".*.part"))


@pytest.mark.parametrize(
    "names, expected",
    [
        (["01_cent", "02_cent"], ["01_cent", "02_cent"]),
        (["A+", "A", "A-"], ["A", "A+", "A-"]),
        (["cent", "01_cent", "02_cent"], ["02_cent", "cent"]),
    ],
)
def test_similar_names_stay_different_classes(run_command, tmp_path, names, expected):
    for index, name in enumerate(names):
        directory = write_files(tmp_path / str(index), {f"{name}/0.png": encode_image(name)})
        assert run_command("learn", tmp_path / "model", directory, "--layout", 1)[0] == 0
    assert list(count_photos(tmp_path / "model")) == expected


def test_renaming_and_merging_equal_learning_under_those_names(
    model, photo_directory, run_command, tmp_path
):
    assert "renamed owl to barn owl" in run_command("rename", model, "Owl", "barn owl")[1]
    assert "merged elk into deer" in run_command("rename", model, "elk", "DEER")[1]
    for domain in photo_directory.iterdir():
        (domain / "owl").rename(domain / "barn owl")
        (domain / "elk").rename(domain / "Deer")  # the same class as deer
    run_command("learn", tmp_path / "other", photo_directory)
    run_command("rename", tmp_path / "other", "deer", "deer")
    assert_same_model(model, tmp_path / "other", atol=1e-4)
    assert "deer      12 photos in 3 directories" in run_command("info", model)[1]


def test_renames_hold_when_the_directory_is_learned_again(
    model, photo_directory, site, run_command
):
    for old, new in [
        ("owl", "bird"),
        ("bird", "hawk"),
        ("elk", "x"),
        ("hare", "elk"),
        ("x", "hare"),
    ]:
        run_command("rename", model, old, new)
    renamed = model.read_bytes()
    assert (
        "moved" not in run_command("learn", model, photo_directory)[1]
        and model.read_bytes() == renamed
    )
    assert din_cocoa.evaluate(model, site, cache=NO_CACHE).accuracy == 1
    assert predict_labels(model, site / "owl", classes=["owl", "elk"]) == ["hawk", "hawk"]


@pytest.mark.parametrize(
    "old, new, message", [("wolf", "dog", "no class wolf"), ("owl", " ", "empty")]
)
def test_an_invalid_rename_changes_nothing(model, run_command, old, new, message):
    original = model.read_bytes()
    code, _, err = run_command("rename", model, old, new)
    assert (code, model.read_bytes()) == (1, original) and message in err


def test_a_corrected_csv_is_learned(model, photo_directory, run_command, tmp_path, monkeypatch):
    season = {"Creek/1.png": encode_image("owl", 1), "Creek/2.png": encode_image("wolf", 2)}
    write_files(
        tmp_path / "season",
        season | {"Ridge/1.png": (photo_directory / "a/elk/0.png").read_bytes()},
    )
    monkeypatch.chdir(tmp_path)
    run_command("predict", model, "season", "--csv", "out/labels.csv")
    rows = [line.split(",") for line in Path("out/labels.csv").read_text().splitlines()]
    rows[2][1], rows[3][1] = "Wolf", "Deer"
    Path("out/labels.csv").write_text("".join(";".join(row) + "\r\n" for row in rows))
    summary = din_cocoa.learn(model, "out/labels.csv", cache=NO_CACHE)
    assert (summary.new_images, summary.moved) == (2, {("elk", "deer"): 1})
    changes = {"Wolf": 1, "owl": 7, "deer": 7, "elk": 5}
    assert count_photos(model) == dict.fromkeys(CLASSES, 6) | changes
    assert model_file.load_model(model).photos[0][:3] == ("Wolf", "season/Creek", "2.png")


@pytest.mark.parametrize("new_path", ["a/elk/0.png", "sorted/elk/renamed.png"])
def test_a_photo_that_moved_after_detection_is_relabelled(run_command, tmp_path, new_path):
    directory = write_photos(tmp_path / "photos", "ab", ["owl", "elk"])
    (directory / "a/elk/0.png").unlink()
    detections = {file.relative_to(directory): [ANIMAL] for file in directory.glob("*/*/*")}
    flags = ("--boxes", write_detections(tmp_path / "boxes.json", detections), "--layout", 2)
    run_command("learn", tmp_path / "model", directory, *flags)
    write_files(directory, {new_path: (directory / "a/owl/0.png").read_bytes()})
    (directory / "a/owl/0.png").unlink()
    _, out, err = run_command("learn", tmp_path / "model", directory, *flags)
    assert "1 from owl to elk" in out and "left out" not in err
    assert count_photos(tmp_path / "model") == {"elk": 4, "owl": 3}


@pytest.mark.parametrize("classes, count", [(CLASSES, 1), (CLASSES[:1], 20)])
def test_too_few_photos_give_no_estimate(run_command, tmp_path, classes, count):
    directory = write_photos(tmp_path / "few", "a", classes, count)
    assert "too little to tell" in run_command("learn", tmp_path / "model", directory)[1]
