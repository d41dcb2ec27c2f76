import shutil

import pytest
from classifier_fixtures import (
    assert_same_model,
    count_photos,
    model_fixture,  # noqa: F401
)
from PIL import Image
from synthetic_data import CLASSES, encode_image, write_files, write_photos


@pytest.mark.parametrize("what", ["Wolf d/elk/9.png", "more", "{more}/d/wolf {more}/d/elk/9.png"])
def test_forgetting_equals_never_learning(model, run_command, tmp_path, what):
    never_learned = shutil.copy(model, tmp_path / "never")
    more = write_files(
        write_photos(tmp_path / "more", "d", ["wolf"]), {"d/elk/9.png": encode_image("owl", 9)}
    )
    assert run_command("learn", model, more)[0] == 0
    assert "forgot 3 photos" in run_command("forget", model, *what.format(more=more).split())[1]
    assert_same_model(model, never_learned)


def test_a_photo_is_found_by_its_pixels(model, photo_directory, run_command, tmp_path):
    Image.open(photo_directory / "a/owl/0.png").save(tmp_path / "resaved.bmp")
    assert "forgot 1 photos" in run_command("forget", model, tmp_path / "resaved.bmp")[1]


@pytest.mark.parametrize("change", ["none", "deleted", "model moved", "directory moved"])
def test_a_directory_that_lost_files_is_forgotten_whole(
    model, photo_directory, run_command, tmp_path, change
):
    (photo_directory / "a/owl/0.png").unlink()
    shutil.rmtree(photo_directory / ("a" if change == "deleted" else "a/elk"))
    if change == "model moved":
        model = write_files(tmp_path, {"elsewhere/model": model.read_bytes()}) / "elsewhere/model"
    if change == "directory moved":
        photo_directory = photo_directory.rename(tmp_path / "archive")
    assert "forgot 12 photos" in run_command("forget", model, photo_directory / "a")[1]
    assert count_photos(model) == dict.fromkeys(CLASSES, 4)


def test_a_copy_from_another_directory_stays(model, photo_directory, run_command, tmp_path):
    never_learned = shutil.copy(model, tmp_path / "never")
    copies = shutil.copytree(photo_directory / "a", tmp_path / "copies")
    run_command("learn", model, copies)
    assert "forgot 0 photos" in run_command("forget", model, copies)[1]
    assert_same_model(model, never_learned)


def test_a_class_beside_a_directory_of_its_name_is_ambiguous(
    model, photo_directory, run_command, monkeypatch
):
    monkeypatch.chdir(photo_directory / "a")
    assert "class:deer or ./deer" in run_command("forget", model, "deer")[2]
    assert "forgot 2 photos" in run_command("forget", model, "./deer")[1]
    assert "forgot 4 photos" in run_command("forget", model, "class:deer")[1]


def test_invalid_names_change_nothing(model, run_command):
    run_command("rename", model, "hare", "05 cent")
    original = model.read_bytes()
    for names, message in [
        (["owl", "wolf"], "no class or photo wolf"),
        (["owl/0.png"], "could be my photos/a/owl/0.png, my photos/b/owl/0.png"),
        (["02 cent"], "no class or photo 02 cent"),
        ([""], "empty"),
        (["owl", " "], "empty"),
    ]:
        code, _, err = run_command("forget", model, *names)
        assert (code, model.read_bytes()) == (1, original) and message in err
