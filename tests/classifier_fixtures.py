"""Fixtures and helpers that the tests of the photo classifier share."""

import io
import json
import os
import zipfile

import pytest
import torch
from PIL import ExifTags, Image
from synthetic_data import ROOT, encode_image, write_files, write_photos

import din_cocoa
from din_cocoa.cache import Cache
from din_cocoa.classifier import model_file

NO_CACHE = Cache(os.devnull)
ANIMAL = {"category": "1", "conf": 0.9, "bbox": [0, 0, 1, 1]}


@pytest.fixture(name="model")
def model_fixture(photo_directory, run_command, tmp_path, request):
    """A model of `folder`. It stores relative paths, so one file serves every test."""
    if not hasattr(request.session, "model_content"):
        assert run_command("learn", tmp_path / "model.safetensors", photo_directory)[0] == 0
        request.session.model_content = (tmp_path / "model.safetensors").read_bytes()
    return (
        write_files(tmp_path, {"model.safetensors": request.session.model_content})
        / "model.safetensors"
    )


@pytest.fixture(name="site")
def site_fixture(tmp_path):
    return write_photos(tmp_path / "new", "d") / "d"


def predict_confidences(model, *paths, **options):
    predictions = din_cocoa.predict(model, paths, top=9, cache=NO_CACHE, **options)
    return {x.path: dict(zip(x.classes, x.confidences, strict=True)) for x in predictions}


def predict_labels(model, *paths, **options):
    return [x.classes[0] for x in din_cocoa.predict(model, paths, cache=NO_CACHE, **options)]


def count_photos(model):
    return model_file.load_model(model).count_photos()


def assert_same_model(*files, atol=0):
    """Apart from the directories that were learned."""
    first, second = (model_file.load_model(file) for file in files)
    assert first.classes == second.classes
    first_photos, second_photos = (
        [x[:4] for x in m.get_distinct_photos()] for m in (first, second)
    )
    assert first_photos == second_photos
    first_state, second_state = first.fitted.state_dict(), second.fitted.state_dict()
    torch.testing.assert_close(first_state, second_state, atol=atol, rtol=0)


def create_frame(name, time, *details):
    """A JPEG of a class, with a capture time such as "01 12:00:00" (the day, then the time)."""
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2026:05:{time}"
    image = Image.open(io.BytesIO(encode_image(name, time, *details)))
    image.save(file := io.BytesIO(), "JPEG", exif=exif, quality=95)
    return file.getvalue()


def write_detections(file, detections, **fields):
    images = [{"file": str(path), "detections": entries} for path, entries in detections.items()]
    write_files(file.parent, {file.name: json.dumps({"images": images, **fields})})
    return file


def read_emoji(name, count=6):
    with zipfile.ZipFile(ROOT / "demo" / "images.zip") as archive:
        files = [file for file in archive.namelist() if f"/{name}/" in file and "ink/" not in file]
        return [archive.read(file) for file in files[:count]]
