"""Files that earlier versions stored: commit 954e451 wrote format1/, and a97a200 wrote format2/.

`learned.safetensors` learned `photos(directory)`, and `din` is a run on it with target c. Format
2's `with_sums.safetensors` is format 1's model with a class added. All use `fixed_weights`.
`expected.json` holds that code's outputs for the images of domain d.
"""

import json
import shutil
import zlib

import pytest
import torch
from classifier_fixtures import (
    NO_CACHE,
    count_photos,
    predict_labels,
    site_fixture,  # noqa: F401
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from synthetic_data import (
    CLASSES,
    ROOT,
    encode_image,
    write_files,
    write_fixed_weights,
    write_photos,
)

import din_cocoa
from din_cocoa import prototypes
from din_cocoa.classifier import migration, model_file, open_set
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.inputs.records import Record
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

EXPECTED = {n: json.loads((ROOT / f"tests/format{n}/expected.json").read_text()) for n in (1, 2)}
SITE_LABELS = [name for name in CLASSES for _ in "01"]


def rewrite_file(file, change):
    """Apply `change` to the tensors and header, and keep the format and a valid checksum."""
    with safe_open(file, "pt") as opened:
        header = json.loads(opened.metadata()["din-cocoa"])
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors, header)
    del header["crc32"]
    checksum = serialization.compute_checksum(tensors, header if header["format"] > 1 else None)
    save_file(tensors, file, {"din-cocoa": json.dumps(header | {"crc32": checksum})})


@pytest.fixture
def stored(tmp_path):
    """Copies of both formats, whose headers point to weights that exist here."""
    weights = write_fixed_weights(tmp_path / "weights", {"layers": (1, 1, 1, 1), "width": 4})
    checksum = zlib.crc32(weights.read_bytes())

    def relocate_weights(tensors, header):
        identity = checksum if header["format"] == 1 else header["weights"] | {"crc32": checksum}
        header |= {"backbone": str(weights), "weights": identity}

    copies = {n: shutil.copytree(ROOT / f"tests/format{n}", tmp_path / str(n)) for n in (1, 2)}
    for directory in copies.values():
        for file in [*directory.glob("[lw]*.safetensors"), directory / "din/model.safetensors"]:
            rewrite_file(file, relocate_weights)
    return copies


def test_synthetic_features_have_the_stored_moments():
    labels = torch.tensor([0, 0, 0, 2, 2, 3])
    for width in (2, 9):
        expected, actual = prototypes.Moments(4, width), prototypes.Moments(4, width)
        expected.add(torch.randn(6, width), labels, torch.ones(6))
        actual.add(migration.synthesize_features(expected, labels), labels, torch.ones(6))
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_format_1_keeps_its_classes_and_digests():
    model = model_file.load_model(ROOT / "tests/format1/model.safetensors")
    digests = {photo.file_digest: photo.class_name for photo in model.photos}
    assert digests == {"00" * 16: "fox", bytes(range(16)).hex(): "owl"}
    assert model.fitted.logits([torch.eye(4)[[3, 2]]], model.text).argmax(1).tolist() == [1, 0]


@pytest.mark.parametrize("name", ["learned.safetensors", "with_sums.safetensors", "din"])
def test_format_2_predicts_as_it_did(stored, site, name):
    classifier = din_cocoa.Classifier(stored[2] / name, None, "cpu", None, NO_CACHE, "fp32")
    assert [x.classes[0] for x in classifier.predict(site)] == EXPECTED[2][name]["classes"]
    classifier.model.calibration = open_set.Calibration()  # format 2 had none
    confidences = [x.confidences[0] for x in classifier.predict(site)]
    tolerance = 0.1 if "sums" in name else 0.01  # aliases now come from synthetic vectors
    assert confidences == pytest.approx(EXPECTED[2][name]["confidences"], abs=tolerance)


@pytest.mark.parametrize("version, name", [(1, "learned"), (2, "learned"), (2, "with_sums")])
def test_an_old_model_keeps_learning(
    stored, site, photo_directory, run_command, tmp_path, version, name
):
    model = stored[version] / f"{name}.safetensors"
    original, counts = model.read_bytes(), count_photos(model)
    assert predict_labels(model, site) == SITE_LABELS == EXPECTED[1]["labels"]
    run_command("learn", model, write_photos(tmp_path / "more", "a", ["yak"], 6))
    assert count_photos(model) == counts | {"yak": 6}
    assert serialization.load_tensors(model)[1]["format"] == 3
    write_files(site, {"yak/0.png": encode_image("yak", "d")})
    assert predict_labels(model, site) == [*SITE_LABELS, "yak"]
    din_cocoa.undo(model)
    assert model.read_bytes() == original

    run_command("rename", model, "hare", "rabbit")
    (photo_directory / "a/owl/0.png").rename(photo_directory / "a/elk/owl.png")
    out = run_command("learn", model, photo_directory)[1]
    assert "learned 0 new images" in out and "1 from owl to elk" in out
    assert count_photos(model).items() >= {"elk": 7, "owl": 5, "rabbit": 6}.items()
    assert "forgot 1 photos" in run_command("forget", model, photo_directory / "a/elk/owl.png")[1]


def test_format_1_forgets_a_class_but_not_one_of_its_photos(
    stored, site, photo_directory, run_command
):
    model = stored[1] / "learned.safetensors"
    assert "class's statistics" in run_command("forget", model, photo_directory / "a/owl/0.png")[2]
    assert "forgot 6 photos" in run_command("forget", model, "red fox")[1]
    assert predict_labels(model, site)[:10] == SITE_LABELS[:10]


@pytest.mark.parametrize("version, key", [(1, "din"), (2, "din_logits")])
def test_a_din_run_gives_its_old_logits(stored, site, version, key):
    classifier = din_cocoa.Classifier(stored[version] / "din", device="cpu", cache=NO_CACHE)
    encoded = classifier.extractor.extract([Record(x) for x in sorted(site.glob("*/0.png"))])
    logits = classifier.compute_din_logits(ImageSet(encoded, classifier.extractor))
    torch.testing.assert_close(logits, torch.tensor(EXPECTED[version][key]), atol=0.02, rtol=0)
    assert [x.classes[0] for x in classifier.predict(site)] == SITE_LABELS


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("fault", ["missing", "unexpected"])
def test_a_din_run_with_other_keys_is_refused(stored, version, fault):
    def change_keys(tensors, header):
        key = next(key for key in tensors if "local_nets" in key)
        tensors |= {f"{key}_renamed": tensors[key].clone()} if fault == "unexpected" else {}
        tensors.pop(key if fault == "missing" else "", None)

    rewrite_file(stored[version] / "din/checkpoint.safetensors", change_keys)
    with pytest.raises(InputError, match="checkpoint.safetensors is damaged"):
        din_cocoa.Classifier(stored[version] / "din", cache=NO_CACHE)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_on_published_data_implies_center_crops(stored, version):
    run = stored[version] / "din"
    for name, expected in [("pacs", "center"), ("iwildcam", "whole"), ("/photos", "whole")]:
        result = json.loads((run / "result.json").read_text())
        result["config"]["data"] = name
        (run / "result.json").write_text(json.dumps(result))
        assert model_file.load_model(run / "model.safetensors").preprocessing == expected
