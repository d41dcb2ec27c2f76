import io
import os
import shutil
from pathlib import Path

import pytest
from classifier_fixtures import (
    ANIMAL,
    NO_CACHE,
    model_fixture,  # noqa: F401
    predict_confidences,
    predict_labels,
    site_fixture,  # noqa: F401
    write_detections,
)
from PIL import ExifTags, Image
from synthetic_data import CLASSES, QUICK_DIN, encode_image, write_files

import din_cocoa
from din_cocoa.classifier import model_file
from din_cocoa.config import RuntimeConfig
from din_cocoa.encoders import backbones, feature_extraction
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError


def create_wide_frame(name, *details):
    """The animal fills the right quarter."""
    image = Image.new("RGB", (128, 32), "grey")
    image.paste(Image.open(io.BytesIO(encode_image(name, "trap", *details))), (96, 0))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_new_site_is_labelled(model, site):
    expected = [name for name in CLASSES for _ in "01"]
    assert predict_labels(model, site) == predict_labels(model, site, adapt=True) == expected
    assert predict_labels(model, site / "owl" / "1.png") == ["owl"]


def test_a_classifier_loads_once_and_takes_pil_images(model, site, tmp_path):
    classifier = din_cocoa.Classifier(model, cache=str(tmp_path / "other cache"))
    file = site / "owl/0.png"
    assert predict_labels(model, Image.open(file).convert("RGBA")) == ["owl"]
    model.unlink()
    rotated = Image.open(file).rotate(90)
    rotated.getexif()[ExifTags.Base.Orientation] = 6
    expected, *others = classifier.predict([file, Image.open(file), rotated])
    assert (expected.path, expected.classes[0]) == (file, "owl")
    assert len(others) == 2
    for path, classes, confidences in others + classifier.predict(rotated):
        assert (path, classes) == (None, expected.classes)
        assert confidences == pytest.approx(expected.confidences, abs=1e-3)
    assert classifier.predict([]) == [] and any((tmp_path / "other cache").iterdir())
    with pytest.raises(InputError, match="got bytes"):
        classifier.predict([b"owl"])


def test_a_string_is_never_read_as_its_letters(model, site, photo_directory):
    assert len(list(din_cocoa.predict(model, str(site), cache=NO_CACHE))) == 12
    with pytest.raises(InputError, match="list of names"):
        predict_labels(model, site, classes="classes.txt")
    with pytest.raises(InputError, match="layout 'domains'"):
        din_cocoa.learn(model, photo_directory, layout="domains", cache=NO_CACHE)


def test_boxes_crop_animals_and_label_other_frames(model, run_command, tmp_path):
    box = ANIMAL | {"bbox": [0.75, 0, 0.25, 1]}
    detections = {
        "elk/1.png": [box],
        "owl/1.png": [ANIMAL | {"conf": 0.3}, box],
        "owl/2.png": [box | {"conf": 0.1}],
        "owl/3.png": None,
        "person/4.png": [box | {"category": "2"}],
    }
    names = [*detections, "elk/2.png"]
    directory = write_files(tmp_path / "trap", {x: create_wide_frame(x[:3], x) for x in names})
    entries = {"D:\\cards\\" + name.replace("/", "\\"): x for name, x in detections.items()}
    boxes = write_detections(tmp_path / "boxes.json", entries)

    _, out, err = run_command("predict", model, directory, "--boxes", boxes, "--top", 1)
    labels = [line.split("  ")[1] for line in out.splitlines()]
    assert [label.split()[0] for label in labels[:2]] == ["elk", "owl"]
    assert labels[2:] == ["empty 90%", "person 90%"] and err.count("no result") == 2
    scores = din_cocoa.evaluate(model, directory, boxes=boxes, cache=NO_CACHE)
    assert (scores.images, scores.accuracy, scores.without_box) == (3, 1, 1)
    out = run_command("learn", model, directory, "--boxes", boxes)[1]
    assert "learned 2 new images" in out and "2 frames have no animal box" in out
    assert "now knows 6 classes" in out

    for action in ("learn", "predict", "evaluate"):
        code, _, err = run_command(action, model, directory)
        assert code == 1 and "add --boxes" in err
    image = Image.open(directory / "elk/2.png")
    assert predict_labels(model, image, boxes=[(0.75, 0, 0.25, 1)]) == ["elk"]
    other_site = write_files(tmp_path / "Ridge", {"1.png": encode_image("owl")})
    assert "no result for any" in run_command("predict", model, other_site, "--boxes", boxes)[2]


def test_a_model_of_center_crops_applies_them(model, tmp_path):
    frame = Image.new("RGB", (160, 32), "white")
    frame.paste(center := Image.open(io.BytesIO(encode_image("owl", "d"))), (64, 0))
    state = model_file.load_model(model)
    state.preprocessing = "center"
    state.save(tmp_path / "center")
    expected = predict_confidences(model, center)[None]["owl"]
    assert predict_confidences(tmp_path / "center", frame)[None]["owl"] == pytest.approx(
        expected, abs=0.03
    )
    assert predict_confidences(model, frame)[None]["owl"] < expected - 0.2


def test_an_interrupted_predict_resumes(model, site, run_command, monkeypatch):
    batch_count, encode_batch = 0, backbones.Encoder.encode_batch

    def interrupt_second_batch(self, pixels):
        nonlocal batch_count
        batch_count += 1
        if batch_count == 2:
            raise KeyboardInterrupt
        return encode_batch(self, pixels)

    monkeypatch.setattr(backbones.Encoder, "encode_batch", interrupt_second_batch)
    monkeypatch.setattr(feature_extraction, "count_workers", lambda device: 1)
    monkeypatch.setitem(feature_extraction.CHUNK_RECORDS_PER_WORKER, "cpu", 4)
    assert [run_command("predict", model, site, "--device", "cpu")[0] for _ in range(3)] == [
        130,
        0,
        0,
    ]
    assert batch_count == 3 + 1


def test_a_tilde_is_the_home_directory(
    photo_directory, run_command, create_tiny_clip, tmp_path, monkeypatch
):
    assert RuntimeConfig().cache == Path.home() / ".cache" / "din-cocoa"
    shutil.copytree(Path(create_tiny_clip()[1]).parent, tmp_path / "weights")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(write_files(tmp_path / "work", {"~draft.png": encode_image("owl", "d")}))
    din_cocoa.learn("~/model", "~/my photos", "~/weights", cache="~/features")
    assert predict_labels("~/model", "~/my photos/a/owl/0.png") == ["owl"]
    assert run_command("learn", "~/model", "~/my photos", "--backbone=~/weights")[0] == 0
    words = ("~/my photos", "c", "--method=frozen", "--backbone=~/weights", "--out=~/runs")
    assert run_command(*words)[0] == 0
    assert run_command("predict", "~/model", "~draft.png")[1].startswith("~draft.png  owl")
    assert os.listdir() == ["~draft.png"]


@pytest.mark.parametrize("whole_nets", ["no", "yes"])
def test_a_run_predicts_as_it_scored(
    photo_directory, run_experiment, run_command, tmp_path, whole_nets
):
    scores = run_experiment(
        photo_directory, "c", *QUICK_DIN, "--lr", 0.01, "--whole-nets", whole_nets
    )
    run = Path(scores["directory"])
    classifier = din_cocoa.Classifier(run, device="cpu", cache=NO_CACHE)
    assert classifier.extractor.backbone.precision == "fp32"
    correct = [
        x.classes[0] == x.path.parent.name for x in classifier.predict(photo_directory / "c")
    ]
    assert 100 * sum(correct) / 12 == pytest.approx(scores["scores"]["din+"]["task_free"]["LS"])
    without_din = predict_confidences(run / "model.safetensors", photo_directory / "c")
    assert predict_confidences(run, photo_directory / "c") != without_din
    more = write_files(tmp_path / "more", {"aardvark/0.png": encode_image("aardvark", "d")})
    assert run_command("learn", run / "model.safetensors", more)[0] == 0
    assert predict_labels(run, Image.open(photo_directory / "c/owl/0.png"), more) == [
        "owl",
        "aardvark",
    ]


def test_a_damaged_model_gets_one_line_and_is_not_overwritten(
    model, site, run_command, create_tiny_clip
):
    intact = model.read_bytes()
    assert (
        "was made with"
        in run_command("learn", model, site, "--backbone", create_tiny_clip("vit")[1])[2]
    )
    edits = [(b'format\\": 3', b'format\\": %d' % version) for version in (1, 4)]
    edits += [(b"badger", b"cadger"), (b"widths", b"wideth")]
    damaged = [intact[:999], intact[:-4] + bytes(4), b"notes"]
    for content in damaged + [intact.replace(*edit, 1) for edit in edits]:
        model.write_bytes(content)
        for action in ("learn", "predict"):
            code, _, err = run_command(action, model, site)
            assert (code, err.count("\n"), model.read_bytes()) == (1, 1, content)
            assert str(model) in err


def test_weights_may_move_but_not_change(
    photo_directory, site, run_command, create_tiny_clip, tmp_path
):
    weights = shutil.copytree(Path(create_tiny_clip()[1]).parent, tmp_path / "project/weights")
    run_command("learn", tmp_path / "project/model", photo_directory, "--backbone", weights)
    expected = predict_confidences(tmp_path / "project/model", site)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert predict_confidences(moved / "model", site) == expected
    elsewhere = (moved / "weights").rename(tmp_path / "elsewhere")
    assert "changed or moved" in run_command("predict", moved / "model", site)[2]
    assert predict_confidences(moved / "model", site, backbone=str(elsewhere)) == expected
    shutil.copy(create_tiny_clip("vit")[1], elsewhere)
    assert (
        "not those at" in run_command("predict", moved / "model", site, "--backbone", elsewhere)[2]
    )


def test_a_model_keeps_its_hub_revision(
    photo_directory, site, run_command, create_tiny_clip, tmp_path, monkeypatch
):
    commits = {"a" * 40: create_tiny_clip()[1], "b" * 40: create_tiny_clip("vit")[1]}
    for commit, file in commits.items():
        shutil.copytree(Path(file).parent, tmp_path / commit)
    head, download_file = "a" * 40, din_cocoa.clip_model.download_file

    def download_from_stub(repository, revision, name):
        if repository != "org/name":
            return download_file(repository, revision, name)
        return tmp_path / (revision or head) / name

    monkeypatch.setattr(din_cocoa.clip_model, "download_file", download_from_stub)
    din_cocoa.learn(tmp_path / "model", photo_directory, "hf-hub:org/name", cache=NO_CACHE)
    head = "b" * 40
    assert predict_labels(tmp_path / "model", site / "owl") == ["owl", "owl"]

    state = model_file.load_model(tmp_path / "model")
    state.backbone = "hf-hub:org/name"  # as format 2 stored it
    state.save(tmp_path / "model")
    assert "@REVISION" in run_command("predict", tmp_path / "model", site)[2]
    run_command("learn", tmp_path / "model", site, "--backbone", f"hf-hub:org/name@{'a' * 40}")
    assert predict_labels(tmp_path / "model", site / "owl") == ["owl", "owl"]


def test_a_photo_costs_one_byte_for_each_feature(model):
    assert serialization.load_tensors(model)[0]["vectors"].numpy().nbytes == 36 * (32 + 128 + 64)
