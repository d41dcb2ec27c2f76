"""Finding the level of the class directories, from their names and with real CLIP weights."""

import zipfile

import pytest
import torch
from synthetic_data import ROOT, write_files

from din_cocoa.cache import Cache
from din_cocoa.class_level import read_labelled_directory
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.utils.errors import InputError

ANIMALS = ["camel", "elephant", "penguin"]


@pytest.fixture(scope="module")
def extractor(tmp_path_factory):
    backbone = Backbone("ViT-B/32", torch.device("cpu"), precision="int8")
    return FeatureExtractor(backbone, Cache(tmp_path_factory.mktemp("cache")))


def write_emoji(root, pattern, names=ANIMALS):
    """In `pattern`, {name} is the class, {site} is one of two sites, and {n} is its number."""
    with zipfile.ZipFile(ROOT / "demo/images.zip") as archive:
        for name, animal in zip(names, ANIMALS, strict=True):
            files = [f for f in archive.namelist() if f"/{animal}/" in f and "ink/" not in f]
            for i, file in enumerate(files[:6]):
                directory = pattern.format(name=name, site=["Ridge", "Hollow"][i % 2], n=i % 2 + 1)
                write_files(root, {f"{directory}/{i}.webp": archive.read(file)})


@pytest.mark.pretrained
@pytest.mark.parametrize("pattern", [
    "{name}", "{name}/images", "{name}/seq{n}", "{name}/DCIM/10{n}CANON", "{name}/2024-05-0{n}",
    "{name}/{site}", "{name}/{n}", "{site}/{name}", "Station{n}/Camera1/{name}", "survey/{name}",
    "{site}/upper/{name}/burst {n}", "train/{name}", "{n}/{name}",
])  # fmt: skip
def test_class_level_is_found(tmp_path, extractor, pattern):
    write_emoji(tmp_path, pattern)
    write_files(tmp_path, {"test/0.webp": ""} if "train" in pattern else {})
    names, records = read_labelled_directory(tmp_path, None, [], extractor)
    assert (names, len(records)) == (ANIMALS, 18)


@pytest.mark.pretrained
@pytest.mark.parametrize("pattern, layout", [("{site}/{name}", 2), ("{name}/{site}", 1)])
def test_ambiguous_layout_raises_input_error(tmp_path, extractor, pattern, layout):
    pets = ["Luna", "Milo", "Otto"]
    write_emoji(tmp_path, pattern, pets)
    with pytest.raises(InputError, match=f"--layout {layout} for Luna, Milo, Otto"):
        read_labelled_directory(tmp_path, None, [], extractor)
    assert read_labelled_directory(tmp_path, None, ["milo"], extractor)[0] == pets
    assert read_labelled_directory(tmp_path, layout, [], extractor)[0] == pets


@pytest.mark.parametrize("directories, classes", [
    (["bus", "car", "train"], ["bus", "car", "train"]),
    (["freight train", "toy train"], ["freight train", "toy train"]),
    (["0", "1"], ["0", "1"]),
    (["001.Wren", "002.Lark"], ["002.Lark", "001.Wren"]),
    (["site_a/Milo", "site_b/Otto"], ["Milo", "Otto"]),
    (["seg_train/Milo", "seg_test/Otto"], ["Milo", "Otto"]),
    (["Station1/Camera1/Milo", "Station2/Otto"], ["Milo", "Otto"]),
])  # fmt: skip
def test_names_alone_identify_the_classes(tmp_path, directories, classes):
    write_files(tmp_path, {f"{directory}/1.png": "" for directory in directories})
    assert read_labelled_directory(tmp_path, None, [], None)[0] == classes


@pytest.mark.parametrize("directories", [["StationA", "StationB"], ["train", "test"]])
def test_container_directories_alone_are_not_classes(tmp_path, directories):
    write_files(tmp_path, {f"{directory}/1.png": "" for directory in directories})
    with pytest.raises(InputError, match="--layout 1 for"):
        read_labelled_directory(tmp_path, None, [], None)
