"""Listing and labelling the files of a directory."""

import os

import pytest
from synthetic_data import write_files

from din_cocoa import class_level, data
from din_cocoa.inputs import image_directory
from din_cocoa.sources import folders


def test_spellings_match_across_domains_and_system_files_are_ignored(tmp_path):
    images = ["a/Red_Fox/1.JPG", "a/Red_Fox/deep/2.png", "b/red fox/3.webp", "c/cafe owl/6.mpo"]
    images += ["a/001.Caf\u00e9_owl/4.bmp", "b/cafe\u0301-owl/5.TIFF"]
    ignored = [".DS_Store", "a/Red_Fox/._1.JPG", "__MACOSX/a/7.jpg", "a/.ipynb_checkpoints/8.jpg"]
    ignored += ["b/red fox/Thumbs.db", "a/notes/a.txt", "a/map.jpg", "@eaDir/owl/9.jpg"]
    classes, records = folders.read_domains(
        write_files(tmp_path, dict.fromkeys(images + ignored, ""))
    )
    assert [data.readable(name) for name in classes] == ["Café owl", "Red Fox"]
    locations = sorted(f"{record.path.stem}{record.domain}{record.label}" for record in records)
    assert locations == ["1a1", "2a1", "3b1", "4a0", "5b0", "6c0"]


def test_loops_and_special_files_are_named_and_skipped(tmp_path, caplog):
    root = write_files(tmp_path, {"root/a/1.png": "", "outside/2.png": ""}) / "root"
    links = {"self.png": "self.png", "x": "y", "y": "x", "up": "..", "top": "../..", "gone": "none"}
    for name, target in (links | {"valid": "../../outside"}).items():
        (root / "a" / name).symlink_to(target)
    os.mkfifo(root / "a/pipe.png")
    assert image_directory.find_images([root]) == [root / "a/1.png", root / "a/valid/2.png"]
    assert all(f"skipped {root / 'a' / name}:" in caplog.text for name in [*links, "pipe.png"])


@pytest.mark.parametrize("name", ["_unlabeled", "DeletedFiles", "Unlabelled", "owl/DeletedFiles"])
def test_unlabelled_directories_are_counted_and_are_no_class(tmp_path, caplog, name):
    write_files(
        tmp_path, dict.fromkeys(["owl/1.png", "deer/2.png", f"{name}/3.png", f"{name}/4.png"], "")
    )
    classes, records = class_level.read_labelled_directory(tmp_path, None, [], None)
    assert (classes, len(records)) == (["deer", "owl"], 2)
    assert "skipped 2 images in" in caplog.text
    assert len(image_directory.find_images([tmp_path])) == 4  # predict still labels them
