import csv
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
from classifier_fixtures import create_frame, model_fixture  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import encode_image, write_files

import din_cocoa
from din_cocoa import prototypes
from din_cocoa.classifier import events


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 600)), max_size=20))
def test_timed_frames_share_an_event_unless_a_gap_separates_them(shots):
    start = datetime(2026, 12, 31, 23, 55)
    frames = [events.Frame([camera], "", start + timedelta(seconds=s), None) for camera, s in shots]
    numbers = events.group_frames(frames, [], 1).tolist()

    def find_event_start(camera, second):
        earlier = [s for other, s in shots if other == camera and second - 60 <= s < second]
        return find_event_start(camera, min(earlier)) if earlier else (camera, second)

    expected = [find_event_start(*shot) for shot in shots]
    assert list(map(numbers.index, numbers)) == list(map(expected.index, expected))


def test_untimed_frames_are_grouped_with_similar_preceding_files():
    scenes = [0, 0, 1, 0, 2, 2, 3, 4, 0]  # the last is too long after the others of its scene
    vectors = prototypes.quantize_views([torch.eye(8)[scenes] + torch.randn(9, 8) / 50])
    frames = [events.Frame(["a"], f"{i + 5}.jpg", None, vector) for i, vector in enumerate(vectors)]
    members = events.list_members(events.group_frames(frames, [8], 2))
    assert members == [[0, 1, 3], [2], [4, 5], [6], [7], [8]]


def test_loose_bursts_are_merged_for_cross_validation_only():
    features = torch.eye(64)[torch.arange(24) // 8] + 0.65 * torch.eye(64)[30:54]  # 0.6 apart

    def count_events(features, merge_bursts):
        vectors = enumerate(prototypes.quantize_views([features]))
        frames = [events.Frame(["a"], str(index), None, vector) for index, vector in vectors]
        return len(events.group_frames(frames, [64], 2, merge_bursts).unique())

    interleaved = features[torch.arange(24).view(3, 8).T.flatten()]
    assert (count_events(features, True), count_events(features, False)) == (3, 24)
    assert count_events(interleaved, True) == 24


@pytest.mark.parametrize("content, expected", [
    (create_frame("owl", "02 03:04:05"), datetime(2026, 5, 2, 3, 4, 5)),
    (create_frame("owl", "00 00:00:00"), None),
    (encode_image("owl"), None),
    (b"not an image", None),
], ids=["valid", "unset clock", "no tags", "unreadable"])  # fmt: skip
def test_capture_time(tmp_path, content, expected):
    assert events.read_capture_time(write_files(tmp_path, {"0.jpg": content}) / "0.jpg") == expected


@pytest.mark.parametrize("labels, expected", [
    ([("elk", 0.3), ("elk", 0.4), ("owl", 0.5)], ("owl", 0.5)),
    ([("elk", 0.6), ("owl", 0.9)], ("owl", 0.6)),
    ([("empty", 1), ("person", 0.9), ("owl", 0.4)], ("owl", 0.4)),
    ([("Blank", 1), ("vehicle", 0.7)], ("vehicle", 0.7)),
    ([("empty", 1), ("empty", 0.85)], ("empty", 0.85)),
])  # fmt: skip
def test_event_label(labels, expected):
    assert events.label_event(labels) == pytest.approx(expected)


def test_predict_writes_one_row_for_each_event(model, run_command, tmp_path, monkeypatch):
    season = {
        "Creek/DCIM/100MEDIA/1.jpg": create_frame("owl", "01 23:59:50"),
        "Creek/DCIM/101MEDIA/1.jpg": create_frame("owl", "02 00:00:10"),
        "Creek/DCIM/101MEDIA/2.jpg": create_frame("owl", "02 00:05:00"),
        "Ridge/1.jpg": create_frame("elk", "02 00:00:00"),
        "Ridge/2.png": encode_image("hare", 1),
        "Ridge/3.png": encode_image("hare", 2),
    }
    monkeypatch.chdir(write_files(tmp_path / "season", season))
    assert (
        run_command("predict", model, ".", "--events", "events.csv", "--csv", "frames.csv")[0] == 0
    )
    assert [row[:5] for row in csv.reader(Path("events.csv").read_text().splitlines())] == [
        ["site", "start", "end", "image_count", "class"],
        ["Creek", "2026-05-01 23:59:50", "2026-05-02 00:00:10", "2", "owl"],
        ["Creek", "2026-05-02 00:05:00", "2026-05-02 00:05:00", "1", "owl"],
        ["Ridge", "2026-05-02 00:00:00", "2026-05-02 00:00:00", "1", "elk"],
        ["Ridge", "", "", "2", "hare"],
    ]
    assert len(Path("frames.csv").read_text().splitlines()) == 1 + 6
    assert (
        "both name"
        in run_command("predict", model, ".", "--events", "x.csv", "--csv", "./x.csv")[2]
    )
    classifier = din_cocoa.Classifier(model, cache=tmp_path / "cache")
    assert [event.class_name for event in classifier.predict_events("Ridge")] == ["elk", "hare"]
