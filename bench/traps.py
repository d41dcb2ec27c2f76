"""The photo classifier on camera traps: python -m bench.traps PHOTOS BOXES OBJECTS [BACKBONE]

PHOTOS is species/burst/frame, BOXES is MegaDetector's JSON, and OBJECTS has unrelated photos.
Frames get capture times and lose their burst directories. Each split learns three bursts of each
species. A second model learns five species, and is shown the frames of the others.
"""

import json
import random
import sys
import tempfile
from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path
from statistics import mean, stdev

import torch
from PIL import ExifTags, Image

import din_cocoa
from din_cocoa import metrics
from din_cocoa.classifier import training
from din_cocoa.inputs import image_directory

SPLIT_COUNT = 5
LEARNED_BURSTS = 3
LEARNED_SPECIES = 5
HIGH_CONFIDENCE = 0.9
OBJECT_COUNT = 100
Outcome = tuple[float, bool]  # a confidence, and whether the label is correct


def add_capture_time(jpeg: bytes, time: datetime) -> bytes:
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{time:%Y:%m:%d %H:%M:%S}"
    segment = exif.tobytes()
    return jpeg[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2) + segment + jpeg[2:]


def write_bursts(photos: Path, bursts: list[Path], directory: Path) -> Path:
    for burst in bursts:
        start = datetime(2026, 5, 1) + timedelta(hours=sorted(photos.glob("*/*")).index(burst))
        (directory / burst.parent.name).mkdir(parents=True, exist_ok=True)
        for index, file in enumerate(sorted(burst.iterdir())):
            content = add_capture_time(file.read_bytes(), start + timedelta(seconds=index))
            (directory / burst.parent.name / file.name).write_bytes(content)
    return directory


def predict_outcomes(
    classifier: din_cocoa.Classifier, directory: Path, boxes: Path | None
) -> list[Outcome]:
    """With boxes, frames without an animal are omitted."""
    return [
        (confidences[0], path is not None and classes[0] == path.parent.name)
        for path, classes, confidences in classifier.predict(directory, boxes=boxes)
        if classes != ["empty"]
    ]


def compute_calibration_error(outcomes: list[Outcome]) -> float:
    confidences, is_correct = map(torch.tensor, zip(*outcomes, strict=True))
    return metrics.compute_calibration_error(confidences[:, None], (~is_correct).long())


def measure_split(
    photos: Path, boxes: Path | None, objects: list[Path], backbone: str, seed: int, work: Path
) -> dict[str, list[Outcome]]:
    generator = random.Random(seed)
    train, test = [], []
    for species in sorted(photos.iterdir()):
        bursts = sorted(species.iterdir())
        generator.shuffle(bursts)
        train += bursts[:LEARNED_BURSTS]
        test += bursts[LEARNED_BURSTS:]
    five = generator.sample(sorted(photos.iterdir()), LEARNED_SPECIES)
    subsets = {
        "train": train,
        "test": test,
        "five_train": [burst for burst in train if burst.parent in five],
        "five_test": [burst for burst in test if burst.parent in five],
        "novel": [burst for burst in train + test if burst.parent not in five],
    }
    directories = {name: write_bursts(photos, subsets[name], work / name) for name in subsets}

    if boxes:  # the frames' names are unique, and their directories have changed
        content = json.loads(boxes.read_bytes())
        content["images"] = [x | {"file": Path(x["file"]).name} for x in content["images"]]
        (boxes := work / "boxes.json").write_text(json.dumps(content))

    summary = din_cocoa.learn(work / "all", directories["train"], backbone, boxes=boxes)
    classifier = din_cocoa.Classifier(work / "all")
    events = classifier.predict_events(directories["test"], boxes=boxes)
    whole_frames = [(0.0, 0.0, 1.0, 1.0)] * len(objects) if boxes else None
    outcomes = {
        "estimate": [(summary.validation.accuracy or 0.0, True)],
        "frames": predict_outcomes(classifier, directories["test"], boxes),
        "events": [(x.confidence, x.class_name == x.site.name) for x in events],
        "objects": [
            (x.confidences[0], False) for x in classifier.predict(objects, boxes=whole_frames)
        ],
    }
    din_cocoa.learn(work / "five", directories["five_train"], backbone, boxes=boxes)
    classifier = din_cocoa.Classifier(work / "five")
    for name in ("five_test", "novel"):
        outcomes[name] = predict_outcomes(classifier, directories[name], boxes)
    return outcomes


def measure_splits(photos: Path, boxes: Path | None, objects: list[Path], backbone: str) -> dict:
    pooled, accuracies = defaultdict[str, list[Outcome]](list), defaultdict[str, list[float]](list)
    for seed in range(SPLIT_COUNT):
        with tempfile.TemporaryDirectory() as work:
            split = measure_split(photos, boxes, objects, backbone, seed, Path(work))
        for name, outcomes in split.items():
            pooled[name] += outcomes
            accuracies[name].append(100 * mean(is_correct for _, is_correct in outcomes))
    estimates = [100 * estimate for estimate, _ in pooled["estimate"]]
    errors = [a - b for a, b in zip(estimates, accuracies["frames"], strict=True)]
    confident = [is_correct for value, is_correct in pooled["frames"] if value >= HIGH_CONFIDENCE]

    def format_confident(name: str) -> str:
        return f"{mean(confidence >= HIGH_CONFIDENCE for confidence, _ in pooled[name]):.1%}"

    def format_spread(values: list[float]) -> str:
        return f"{mean(values):.1f} ± {stdev(values):.1f}"

    return {
        "Accuracy of frames": format_spread(accuracies["frames"]),
        "Accuracy of events": format_spread(accuracies["events"]),
        "Estimated less measured accuracy": format_spread(errors),
        "Calibration error of frames": f"{compute_calibration_error(pooled['frames']):.2f}",
        "Frames at 0.9 or more": format_confident("frames"),
        "Accuracy of those": f"{mean(confident):.1%}" if confident else "-",
        "Unrelated photos at 0.9 or more": format_confident("objects"),
        "Five species learned: the others' frames at 0.9 or more": format_confident("novel"),
        "Five species learned: calibration error": (
            f"{compute_calibration_error(pooled['five_test']):.2f}"
        ),
    }


if __name__ == "__main__":
    photos, boxes, object_directory = map(Path, sys.argv[1:4])
    backbone = sys.argv[4] if sys.argv[4:] else training.BACKBONE
    objects = image_directory.find_images([object_directory])
    objects = objects[:: 1 + len(objects) // OBJECT_COUNT]
    whole, cropped = (measure_splits(photos, x, objects, backbone) for x in (None, boxes))
    print(f"| {backbone} | Whole frames | `--boxes` |\n| --- | --- | --- |")
    for name in whole:
        print(f"| {name} | {whole[name]} | {cropped[name]} |")
