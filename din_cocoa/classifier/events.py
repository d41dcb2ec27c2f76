"""Group camera frames into events, and label each event from all of its frames."""

import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import scipy
import torch
from PIL import ExifTags, Image
from torch import Tensor

from din_cocoa import prototypes
from din_cocoa.inputs import detections

MAX_GAP = timedelta(seconds=60)  # between consecutive frames of an event
MAX_DISTANCE = 0.2  # squared, between frames that have no time, relative to the mean
MAX_BURST_DISTANCE = 0.5  # the same for cross-validation, where a split burst leaks
BURST_RATIO = 0.6  # in bursts, consecutive files are this much closer than two random ones
WINDOW = 3  # a frame that has no time is compared with this many preceding files
TIME_TAGS = (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized)


class Frame(NamedTuple):
    cameras: Sequence[Hashable]  # consecutive frames of an event share one of these
    name: str  # orders the frames that have no time
    time: datetime | None
    vector: Tensor | None  # quantized views, if the frame was encoded


class Event(NamedTuple):
    site: Path
    start: datetime | None
    end: datetime | None
    paths: list[Path]
    class_name: str
    confidence: float


def read_capture_time(path: Path) -> datetime | None:
    if not os.path.isfile(path):  # a pipe cannot be read twice
        return None
    with suppress(Exception), Image.open(path) as image:  # Pillow raises many types on bad tags
        tags = Image.Image.getexif(image).get_ifd(ExifTags.IFD.Exif)  # PNG's override decodes
        text = next(tags[tag] for tag in TIME_TAGS if tags.get(tag))
        return datetime.fromisoformat(
            f"{text[:10].replace(':', '').replace('/', '')}T{text[11:19]}"
        )
    return None


def get_camera_directory(path: Path) -> Path:
    """The image's directory, or the one above DCIM, as an event may span 100MEDIA and 101MEDIA."""
    is_on_card = detections.CAMERA_DIRECTORY.fullmatch(path.parent.name)
    return path.parents[2] if is_on_card and path.parent.parent.name == "DCIM" else path.parent


def find_similar_neighbours(
    features: Tensor, mean_distance: float, merge_bursts: bool
) -> list[tuple[int, int]]:
    """Pairs of indices, at most WINDOW apart, whose features are close."""
    distances = [(features[k:] - features[:-k]).square().sum(1) for k in range(1, WINDOW + 1)]
    sequence_distance = 2 * (features - features.mean(0)).square().sum(1).mean()
    is_burst = merge_bursts and distances[0].median() < BURST_RATIO * sequence_distance
    limit = (MAX_BURST_DISTANCE if is_burst else MAX_DISTANCE) * mean_distance + 1e-4
    near = ((values <= limit).nonzero()[:, 0].tolist() for values in distances)
    return [(index, index + k) for k, indices in enumerate(near, 1) for index in indices]


def group_frames(
    frames: Sequence[Frame], widths: Sequence[int], mean_distance: float, merge_bursts: bool = False
) -> Tensor:
    """Each frame's event number: by capture time, or else by similarity to the preceding files."""
    sequences: dict[tuple[Hashable, bool], list[int]] = {}
    for index, frame in enumerate(frames):
        for camera in frame.cameras if frame.time or frame.vector is not None else ():
            sequences.setdefault((camera, bool(frame.time)), []).append(index)

    edges = []
    for (_, has_time), indices in sequences.items():
        if has_time:
            times = sorted((time, index) for index in indices if (time := frames[index].time))
            edges += [
                (i, j) for (first, i), (last, j) in pairwise(times) if last - first <= MAX_GAP
            ]
            continue
        indices.sort(key=lambda index: (len(frames[index].name), frames[index].name))
        for start in range(0, len(indices), prototypes.CHUNK_SIZE):
            chunk = indices[start : start + prototypes.CHUNK_SIZE + WINDOW]
            vectors = torch.stack([v for index in chunk if (v := frames[index].vector) is not None])
            features = torch.cat(prototypes.dequantize_views(vectors, widths), 1)
            pairs = find_similar_neighbours(features, mean_distance, merge_bursts)
            edges += [(chunk[i], chunk[j]) for i, j in pairs]

    endpoints = torch.tensor(edges, dtype=torch.long).view(-1, 2).T.numpy()
    graph = scipy.sparse.coo_matrix(([1] * len(edges), endpoints), (len(frames), len(frames)))
    return torch.tensor(scipy.sparse.csgraph.connected_components(graph)[1], dtype=torch.long)


def list_members(event_numbers: Tensor) -> list[list[int]]:
    """The indices of each event's frames."""
    members: dict[int, list[int]] = {}
    for index, number in enumerate(event_numbers.tolist()):
        members.setdefault(number, []).append(index)
    return list(members.values())


def label_event(labels: Sequence[tuple[str, float]]) -> tuple[str, float]:
    """An event's class and confidence, from each frame's top class and confidence.

    The most confident frame is the best view of the animal, so it decides; any animal outranks a
    person or vehicle, and those outrank `empty`. Other classes' best frames lower the confidence.
    """
    priorities = {detections.ANIMAL: 2, detections.EMPTY: 0}
    best_by_class = dict(sorted(labels, key=lambda label: label[1]))
    priority = {name: priorities.get(detections.get_category_kind(name), 1) for name, _ in labels}
    top_priority = max(priority.values())
    scores = {name: best_by_class[name] for name in priority if priority[name] == top_priority}
    if top_priority == 0:  # an event is empty only if its least certain frame is
        return min(labels, key=lambda label: label[1])
    name = max(scores, key=scores.__getitem__)
    return name, scores[name] / max(sum(scores.values()), 1)
