import shutil
from types import SimpleNamespace

import pytest
import torch
from classifier_fixtures import NO_CACHE, create_frame
from PIL import Image
from synthetic_data import encode_image, write_files

import din_cocoa
from din_cocoa import prototypes
from din_cocoa.classifier import evaluation, events, model_file
from din_cocoa.classifier.evaluation import Outcome
from din_cocoa.utils.errors import InputError


@pytest.fixture
def without_near_duplicates(monkeypatch):
    """Synthetic pictures of one class are near-duplicates, which would hide the capture times."""
    monkeypatch.setattr(prototypes, "DUPLICATE_DISTANCE", -1)
    monkeypatch.setattr(events, "MAX_DISTANCE", -1)
    monkeypatch.setattr(events, "MAX_BURST_DISTANCE", -1)


def create_bursts(days, seconds, site=""):
    return {
        f"{site}{name}/{day}_{second}.jpg": create_frame(
            name, f"{day:02} {hour:02}:00:{second:02}", site
        )
        for hour, name in enumerate(["elk", "owl"])
        for day in days
        for second in seconds
    }


def learn_files(tmp_path, create_tiny_clip, files):
    directory = write_files(tmp_path / "learned", files)
    layout = next(iter(files)).count("/")
    return din_cocoa.learn(
        tmp_path / "model", directory, create_tiny_clip()[1], layout, cache=NO_CACHE
    )


def test_events_are_held_out_whole(tmp_path, create_tiny_clip, without_near_duplicates):
    summary = learn_files(tmp_path, create_tiny_clip, create_bursts(range(1, 8), range(3)))
    folds = model_file.load_model(tmp_path / "model").create_folds()
    assert folds.groups.tolist() == [3 * (index // 3) for index in range(42)]
    assert (folds.folds.view(14, 3) == folds.folds[::3, None]).all()
    assert (summary.validation.accuracy, summary.validation.is_grouped) == (pytest.approx(1), True)
    assert summary.validation.margin == pytest.approx(2 * (16 / 18 * 2 / 18 / 14) ** 0.5)


@pytest.mark.parametrize("learned_site, test_site, learned_count", [
    ("", "", 4), ("", "Creek/", 4), ("Creek/", "Creek/", 4), ("Creek/", "Ridge/", 0)
])  # fmt: skip
def test_frames_of_learned_events_are_not_scored(
    tmp_path, create_tiny_clip, learned_site, test_site, learned_count
):
    learn_files(tmp_path, create_tiny_clip, create_bursts([1, 2], [0, 1], learned_site))
    directory = write_files(tmp_path / "test", create_bursts([2, 3], [30, 59], test_site))
    scores = din_cocoa.evaluate(tmp_path / "model", directory, cache=NO_CACHE)
    assert (scores.learned, scores.images) == (learned_count, 8 - learned_count)
    assert (scores.events, scores.event_accuracy) == (scores.images // 2, 1)


def test_copies_and_near_duplicates_without_times_are_not_scored(tmp_path, create_tiny_clip):
    learn_files(
        tmp_path,
        create_tiny_clip,
        {f"{name}/0.png": encode_image(name) for name in ("elk", "owl", "hare")},
    )
    directory = write_files(
        tmp_path / "test", {"owl/1.png": encode_image("elk"), "elk/1.png": encode_image("owl", 1)}
    )
    Image.open(tmp_path / "learned/owl/0.png").resize((40, 40)).save(directory / "owl/resized.jpg")
    scores = din_cocoa.evaluate(tmp_path / "model", directory, cache=NO_CACHE)
    assert (scores.learned, scores.images, scores.confusions) == (2, 1, [("elk", "owl", 1)])
    assert "2 frames are of events that were learned" in str(scores)
    with pytest.raises(InputError, match="all 3 are of events that were learned"):
        din_cocoa.evaluate(tmp_path / "model", tmp_path / "learned", cache=NO_CACHE)


def test_a_table_scores_as_its_directory_does(tmp_path, create_tiny_clip, run_command):
    learn_files(tmp_path, create_tiny_clip, create_bursts([1], [0, 1]))
    directory = write_files(tmp_path / "test", create_bursts([2, 3], [0]))
    shutil.move(directory / "owl/3_0.jpg", directory / "elk/owl.jpg")
    rows = [
        f"test/{x.parent.name}/{x.name},{x.parent.name.title()}\n" for x in directory.glob("*/*")
    ]
    table = write_files(tmp_path, {"labels.csv": "path,class\n" + "".join(rows)}) / "labels.csv"
    out = run_command("evaluate", tmp_path / "model", directory)[1]
    assert out == run_command("evaluate", tmp_path / "model", table)[1]
    assert "75.0% of 4 images are right; 83.3% as a mean" in out and "elk as owl: 1" in out


def test_acceptance_threshold():
    correct = [Outcome("a", "a", confidence) for confidence in [0.99] * 10 + [0.8] * 9]
    wrong = [Outcome("a", "b", confidence) for confidence in (0.9, 0.5, 0.5)]
    assert evaluation.find_acceptance_threshold(correct + wrong) == (20 / 22, 0.8)
    assert evaluation.find_acceptance_threshold(wrong) == (0, None)


def test_the_margin_allows_for_errors_that_cluster_in_a_site():
    sites = torch.tensor([0] * 10 + [1] * 10 + [2] * 10 + [3, 4]).repeat(2)
    labels = torch.arange(64) // 32
    folds = SimpleNamespace(labels=labels, folds=sites, weights=torch.ones(64))
    margin = 2 * (2 * 6.875**2 + 4 * 3.125**2 + 4 * 0.3125**2) ** 0.5 / 64
    estimate = evaluation.estimate_accuracy(folds, labels.where(sites != 2, 9))
    assert estimate == pytest.approx((44 / 64, margin))


def test_sites_are_held_out_whole_across_calls(tmp_path, create_tiny_clip, without_near_duplicates):
    for call in "12":
        names = [f"{site}/{name}/{call}.png" for site in "abcde" for name in ("elk", "owl")]
        files = {name: encode_image(name[2:5], name) for name in names}
        din_cocoa.learn(
            tmp_path / "model",
            write_files(tmp_path / call, files),
            create_tiny_clip()[1],
            cache=NO_CACHE,
        )
    folds = model_file.load_model(tmp_path / "model").create_folds()
    assert folds.folds.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] * 2
    assert "at a new site or burst, from 20 photos" in din_cocoa.info(tmp_path / "model")


def test_a_learned_event_includes_its_camera_s_frames_of_other_classes(tmp_path, create_tiny_clip):
    learn_files(tmp_path, create_tiny_clip, create_bursts([1], [0], "Creek/"))
    without_site = write_files(tmp_path / "more", create_bursts([9], [0]))
    din_cocoa.learn(tmp_path / "model", without_site, cache=NO_CACHE)
    frames = {f"Creek/empty/{day}.jpg": create_frame("empty", f"0{day} 00:00:09") for day in (1, 2)}
    scores = din_cocoa.evaluate(
        tmp_path / "model", write_files(tmp_path / "test", frames), layout=2, cache=NO_CACHE
    )
    assert (scores.learned, scores.images) == (1, 1)


def test_events_of_an_unknown_camera_are_not_one_site(
    tmp_path, create_tiny_clip, without_near_duplicates
):
    learn_files(tmp_path, create_tiny_clip, create_bursts([1, 2], [0]))
    directory = write_files(tmp_path / "more", create_bursts([3, 4], [0], "Creek/"))
    din_cocoa.learn(tmp_path / "model", directory, cache=NO_CACHE)
    folds = model_file.load_model(tmp_path / "model").create_folds()
    assert folds.folds.tolist() == [0, 1, 2, 2, 3, 4, 2, 2]
