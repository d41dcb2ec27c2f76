import json

import pytest
from classifier_fixtures import ANIMAL, write_detections
from synthetic_data import write_files

from din_cocoa.inputs import detections
from din_cocoa.utils.errors import InputError

CATEGORIES = {"1": "deer", "2": "Human", "3": "vehicle", "4": "empty", "5": "false detection"}


def create_entry(category, confidence=0.5):
    return ANIMAL | {"category": category, "conf": confidence}


@pytest.mark.parametrize("entries, fields, expected", [
    ([], {}, ("empty", 1)),
    ([create_entry("1", 0.1)], {}, ("empty", 0.9)),
    ([create_entry("1", -0.93)], {}, ("empty", 1)),
    ([create_entry("2", 0.9), create_entry("1")], {}, ("animal", 0.5)),
    ([create_entry("2"), create_entry("3", 0.7), create_entry("1", 0.1)], {}, ("vehicle", 0.7)),
    ([create_entry("1")], {"detection_categories": CATEGORIES}, ("animal", 0.5)),
    ([create_entry(2)], {"detection_categories": CATEGORIES}, ("person", 0.5)),
    ([create_entry(c) for c in "045"], {"detection_categories": CATEGORIES}, ("empty", 1)),
    ([create_entry("0")], {"detection_categories": None}, ("animal", 0.5)),
    ([create_entry("1")], {"detection_categories": None}, ("person", 0.5)),
    ([create_entry("1")], {"info": {"detector": "md_v4.1.0.pb"}}, ("empty", 0.5)),
    ([create_entry("1")], {"info": {"detector": "megadetector_v4.1"}}, ("empty", 0.5)),
    ([create_entry("1")], {"info": {"format_version": "1.0"}}, ("empty", 0.5)),
    ([create_entry("1")], {"info": {"detector": "md_v5a.0.0.pt"}}, ("animal", 0.5)),
    ([create_entry("1")], {"info": {"detector": "MDV6-yolov10-e-1280"}}, ("animal", 0.5)),
    ([create_entry("1")], {"info": {"detector": "dino_v2"}}, ("animal", 0.5)),
    ([create_entry("1")], {"info": None}, ("animal", 0.5)),
    (
        [create_entry("1")],
        {"info": {"detector_metadata": {"typical_detection_threshold": 0.6}}},
        ("empty", 0.5),
    ),
])  # fmt: skip
def test_megadetector_entries(tmp_path, entries, fields, expected):
    file = write_detections(tmp_path / "boxes.json", {"1.jpg": entries}, **fields)
    kind, confidence, box = detections.read_detections(file)[("1.jpg",)]
    assert (kind, confidence, box) == (*expected, (0, 0, 1, 1) if kind == "animal" else None)


def test_speciesnet_entries(tmp_path):
    predictions = [
        {"filepath": "a/1.jpg", "detections": [ANIMAL | {"label": "animal"}]},
        {"filepath": "a/2.jpg", "detections": [create_entry("2") | {"label": "human"}]},
        {"filepath": "a/3.jpg", "failures": ["DETECTOR"]},
    ]
    write_files(tmp_path, {"boxes.json": json.dumps({"predictions": predictions})})
    expected = [("animal", 0.9, (0, 0, 1, 1)), ("person", 0.5, None), None]
    assert list(detections.read_detections(tmp_path / "boxes.json").values()) == expected


@pytest.mark.parametrize("content", [
    '{"annotations": []}',
    "[]",
    '{"images": [{"file": "1", "detections": [{"category": 1, "conf": NaN, "bbox": [0,0,1,1]}]}]}',
    json.dumps({"images": [{"file": "1.jpg", "detections": [ANIMAL | {"bbox": [9, 9, 80, 80]}]}]}),
])  # fmt: skip
def test_other_json_is_refused(tmp_path, content):
    with pytest.raises(InputError, match="not MegaDetector's"):
        detections.read_detections(write_files(tmp_path, {"boxes.json": content}) / "boxes.json")


@pytest.mark.parametrize("entries, files, expected", [
    (["{root}/Creek/1.jpg"], ["Creek/1.jpg", "Ridge/1.jpg"], [0, None]),
    (["{root}/Creek/1.jpg"], ["Ridge/1.jpg"], [None]),
    (["D:\\cards\\Creek\\1.jpg"], ["Creek/1.jpg", "Ridge/1.jpg"], [0, None]),
    (["/x/Creek/DCIM/100MEDIA/1.jpg"], ["Ridge/DCIM/100MEDIA/1.jpg"], [None]),
    (["/x/Creek/cam/1.jpg"], ["Creek/cam/1.jpg", "Ridge/cam/1.jpg"], [0, None]),
    (["{root}/2025/Creek/1.jpg"], ["2025/Creek/1.jpg", "2026/Creek/1.jpg"], [0, None]),
    (["{root}/1.jpg", "{root}/Creek/1.jpg"], ["1.jpg", "Creek/1.jpg"], [0, 1]),
    (["1.jpg", "Creek/1.jpg"], ["x/1.jpg", "x/Creek/1.jpg"], [0, 1]),
    (["DCIM/100MEDIA/1.jpg"], ["Creek/DCIM/100MEDIA/1.jpg"], [0]),
    (["owl/burst/1.jpg"], ["elk/burst/1.jpg"], [0]),
    (["{root}/card/1.jpg"], ["sorted/elk/1.jpg"], [0]),
    (["Creek/owl/1.jpg", "Ridge/elk/1.jpg"], ["Creek/elk/1.jpg", "Ridge/elk/1.jpg"], [0, 1]),
    (["Creek/1.jpg", "Ridge/1.jpg"], ["elk/1.jpg", "Ridge/elk/1.jpg"], [None, 1]),
])  # fmt: skip
def test_entries_are_matched_to_files(tmp_path, entries, files, expected):
    write_files(tmp_path, {file: file for file in files})
    boxes = {
        x.format(root=tmp_path): [ANIMAL | {"bbox": [i, 0, 1, 1]}] for i, x in enumerate(entries)
    }
    paths = [tmp_path / file for file in files]
    file = write_detections(tmp_path / "results/boxes.json", boxes)
    matched = detections.match_detections(file, paths, ["owl", "elk"])
    assert [matched[path].box[0] if path in matched else None for path in paths] == expected


def test_a_bare_name_belongs_to_the_file_beside_the_json_or_to_its_copy(tmp_path):
    write_files(tmp_path, {"Creek/1.jpg": "a", "Ridge/1.jpg": "b", "copies/1.jpg": "a"})
    paths = sorted(tmp_path.glob("*/1.jpg"))
    file = write_detections(tmp_path / "Creek/boxes.json", {"1.jpg": []})
    assert list(detections.match_detections(file, paths)) == [paths[0], paths[2]]
    with pytest.raises(InputError, match="could be"):
        detections.match_detections(file.rename(tmp_path / "boxes.json"), paths)
