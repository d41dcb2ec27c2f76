"""A model of users' photos, and its file. The read-out is derived from one vector per photo."""

import filecmp
import json
import os
import shutil
import zlib
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from din_cocoa import clip_model, prototypes
from din_cocoa.algorithms.readout import Readout
from din_cocoa.classifier import events, migration, open_set
from din_cocoa.encoders import backbones, weights
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.inputs import class_names
from din_cocoa.utils import devices, serialization
from din_cocoa.utils.errors import InputError

RUN_MODEL_NAME = "model.safetensors"
HEADER_FIELDS = ("backbone", "weights", "widths", "classes", "renames", "preprocessing")
OPTIONAL_TENSORS = ("prior", "background_text")


class Photo(NamedTuple):
    """Photos are stored sorted, so that a model does not depend on the order of learning."""

    class_name: str
    site: str  # the path of its directories, other than the class's
    name: str  # of the file
    pixel_digest: str  # empty if the vector is synthetic, and only preserves its class's statistics
    file_digest: str
    directory: str  # from the learned directory down, for messages
    path: str = ""  # relative to the model's directory
    capture_time: str = ""  # ISO 8601

    @property
    def digests(self) -> tuple[str, str]:
        return self.pixel_digest, self.file_digest


@dataclass
class Model:
    backbone: str
    weights: dict[str, Any]  # identifies weights that the backbone's name does not
    widths: list[int]  # of the views
    classes: list[str]
    text: Tensor  # [C, D]
    vectors: Tensor  # [N, sum(widths)], int8
    fitted: prototypes.FittedReadout
    photos: list[Photo] = field(default_factory=list)
    renames: dict[str, str] = field(default_factory=dict)  # from other spellings to classes
    preprocessing: str = "unknown"  # or whole, center or boxes
    prior: Tensor | None = None  # of the read-out's log weights, if not the default
    background_text: Tensor | None = None
    calibration: open_set.Calibration = open_set.Calibration()

    def get_distinct_indices(self) -> list[int]:
        """The first of the copies of each picture in each class."""
        first: dict[tuple[str, str | int], int] = {}
        for index, photo in enumerate(self.photos):
            first.setdefault((photo.class_name, photo.pixel_digest or index), index)
        return list(first.values())

    def get_distinct_photos(self) -> list[Photo]:
        return [self.photos[index] for index in self.get_distinct_indices()]

    def count_photos(self) -> dict[str, int]:
        counts = dict.fromkeys(self.classes, 0)
        for photo in self.get_distinct_photos():
            counts[photo.class_name] += 1
        return counts

    def create_prototypes(self) -> prototypes.Prototypes:
        photos = self.get_distinct_photos()
        labels = {name: label for label, name in enumerate(self.classes)}
        images = prototypes.Prototypes(len(self.classes), self.widths)
        has_copies = len(photos) < len(self.photos)
        images.features = self.vectors[self.get_distinct_indices()] if has_copies else self.vectors
        images.labels = torch.tensor([labels[photo.class_name] for photo in photos]).long()
        images.sites = number_sites(photos)
        images.prior = images.prior if self.prior is None else self.prior
        return images

    def create_folds(self) -> prototypes.Folds:
        images, photos = self.create_prototypes(), self.get_distinct_photos()
        pairs = zip(photos, images.features, strict=True)
        vectors = [vector if photo.pixel_digest else None for photo, vector in pairs]
        numbers = group_photos(photos, vectors, self.widths, images.compute_mean_squared_distance())
        with_sites = {photo.class_name for photo in photos if photo.site}
        is_own_site = [x.class_name in with_sites and x.capture_time and not x.site for x in photos]
        mask = torch.tensor(list(map(bool, is_own_site)), dtype=torch.bool)  # of an unknown camera
        images.sites[mask] = len(photos) + numbers[mask]
        return prototypes.Folds(images, self.text, numbers)

    def fit(self) -> prototypes.Folds:
        folds = self.create_folds()
        self.fitted = prototypes.fit(folds)
        self.calibration = open_set.fit_calibration(folds, self.fitted)
        return folds

    def resolve_names(self, names: Sequence[str], prefer_renames: bool = False) -> list[str]:
        """Each name as the model spells it. A renamed class is also found by its old name."""
        classes = {name: name for name in self.classes}
        known = classes | self.renames if prefer_renames else self.renames | classes
        resolved = class_names.resolve_names(names, known)
        class_names.check_class_count(len({*self.classes, *resolved}))
        return resolved

    def add_classes(self, names: list[str], text: Tensor) -> None:
        """They have no prototypes until the next fit."""
        self.classes = self.classes + names
        self.text = torch.cat([self.text, text])
        self.fitted.seen = F.pad(self.fitted.seen, (0, len(names)))
        for view in self.fitted.views:
            view.prototypes = F.pad(view.prototypes, (0, 0, 0, len(names)))

    def keep_classes(self, names: Collection[str]) -> None:
        """Sort these classes, and drop the others, which must have no photos. Needs a new fit."""
        kept = sorted((name, label) for label, name in enumerate(self.classes) if name in names)
        self.classes = [name for name, _ in kept]
        self.text = self.text[[label for _, label in kept]]
        self.renames = {old: new for old, new in sorted(self.renames.items()) if new in names}

    def keep_photos(self, indices: Iterable[int]) -> None:
        """Sort these photos, and drop the others."""
        indices = sorted(indices, key=self.photos.__getitem__)
        self.photos = [self.photos[index] for index in indices]
        self.vectors = self.vectors[indices]

    def save(self, path: Path, keep_previous: bool = False) -> None:
        photos = torch.frombuffer(bytearray(json.dumps(self.photos).encode()), dtype=torch.uint8)
        tensors = {"text": self.text, "vectors": self.vectors, "photos": photos}
        tensors |= self.fitted.state_dict(prefix="fitted.")
        tensors |= {n: getattr(self, n) for n in OPTIONAL_TENSORS if getattr(self, n) is not None}
        header = {name: getattr(self, name) for name in (*HEADER_FIELDS, "calibration")}
        first, _ = backbones.split_backbone_name(self.backbone)
        if os.path.isabs(first):
            header["weights"] = self.weights | {"from_model": os.path.relpath(first, path.parent)}
        with serialization.write_atomically(path) as temporary:
            serialization.save_tensors(temporary, tensors, **header)
            if not path.exists():
                get_previous_path(path).unlink(missing_ok=True)
            elif keep_previous and not filecmp.cmp(path, temporary, shallow=False):
                with serialization.write_atomically(get_previous_path(path), path) as previous:
                    shutil.copyfile(path, previous)


def get_previous_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.previous")


def get_run_result(path: Path) -> Path | None:
    """The result of the experiment that wrote the model at `path`, if one did."""
    result = path.with_name("result.json")
    return result if path.name == RUN_MODEL_NAME and result.exists() else None


def group_photos(
    photos: Sequence[Photo], vectors: Sequence[Tensor | None], widths: list[int], distance: float
) -> Tensor:
    """Event numbers. Only a known camera and capture times can join photos of different classes."""
    without_sites = {photo.class_name for photo in photos if not photo.site}
    frames = []
    for photo, vector in zip(photos, vectors, strict=True):
        time = datetime.fromisoformat(photo.capture_time) if photo.capture_time else None
        camera = photo.site.rpartition("/")[2]
        cameras: list[Hashable] = [camera] if camera and time else []
        # A photo without a site may be from any camera.
        cameras.append((photo.class_name, "" if photo.class_name in without_sites else camera))
        frames.append(events.Frame(cameras, f"{photo.site}/{photo.name}", time, vector))
    return events.group_frames(frames, widths, distance, merge_bursts=True)


def number_sites(photos: Sequence[Photo]) -> Tensor:
    """A class's sites are its photos' directories, down to the first level where they differ."""
    sites: dict[str, set[str]] = {}
    for photo in photos:
        sites.setdefault(photo.class_name, set()).add(photo.site)
    prefixes: dict[tuple[str, str], tuple[str, ...]] = {}
    for name, class_sites in sites.items():
        depth = len(os.path.commonprefix([site.split("/") for site in class_sites])) + 1
        prefixes |= {(name, site): tuple(site.split("/")[:depth]) for site in class_sites}
    numbers = {prefix: number for number, prefix in enumerate(sorted(set(prefixes.values())))}
    values = [numbers[prefixes[p.class_name, p.site]] if p.pixel_digest else -1 for p in photos]
    return torch.tensor(values, dtype=torch.long)


def compute_file_checksum(file: Path) -> int:
    return zlib.crc32(file.read_bytes())


def create_model(backbone: Backbone) -> Model:
    if not backbone.has_text_encoder:
        raise InputError(f"backbone {backbone.name} has no text encoder: choose a CLIP backbone")
    identity: dict[str, Any] = {}
    if not backbone.first.is_pinned:
        identity["crc32"] = compute_file_checksum(backbone.first.file)
        if isinstance(backbone.first, backbones.CLIP):
            identity["config"] = backbone.first.model.config._asdict()
    widths = backbone.widths
    text, vectors = torch.zeros(0, widths[0]), torch.zeros(0, sum(widths), dtype=torch.int8)
    fitted = prototypes.FittedReadout(0, widths)
    return Model(backbone.name, identity, widths, [], text, vectors, fitted)


def create_from_readout(readout: Readout) -> Model:
    model = create_model(readout.backbone)
    model.add_classes(readout.setup.classes, readout.text.cpu())
    model.vectors = readout.images.features
    folds, model.fitted = readout.fit()
    model.calibration = open_set.fit_calibration(folds, model.fitted)
    model.preprocessing = "whole" if all(record.whole for record in readout.records) else "center"
    for record, (file_digest, pixel_digest) in zip(readout.records, readout.digests, strict=True):
        name, directory = record.path.name, f"{record.domain}/{record.path.parent.name}"
        location = (record.domain, name, pixel_digest.hex(), file_digest.hex(), directory)
        model.photos.append(Photo(model.classes[record.label], *location, f"{directory}/{name}"))
    return model


def load_model(path: Path) -> Model:
    if not path.is_file():
        raise InputError(f"no model at {path}: give a file from learn, a run or a backbone")
    tensors, header = serialization.load_tensors(path)
    if "notes" in header:
        raise InputError(f"{path} is a checkpoint, not a model: give its run's directory")
    with serialization.translate_read_errors(path):
        migration.migrate_model(tensors, header, get_run_result(path))
        model = Model(
            **{name: header[name] for name in HEADER_FIELDS},
            prior=tensors.get("prior"),
            background_text=tensors.get("background_text"),
            text=tensors["text"],
            vectors=tensors["vectors"],
            fitted=prototypes.FittedReadout(len(header["classes"]), header["widths"]),
            photos=[Photo(*row) for row in json.loads(tensors["photos"].numpy().tobytes())],
        )
        if state := serialization.strip_prefix("fitted.", tensors):
            model.fitted.load_state_dict(state)
    if not state:
        model.fit()
    elif "calibration" in header:
        model.calibration = open_set.Calibration(*header["calibration"])
    else:
        model.calibration = open_set.fit_calibration(model.create_folds(), model.fitted)
    return model


def open_backbone(
    model: Model | None, path: Path, name: str | None, device: str | None, precision: str
) -> Backbone:
    """The model's backbone, whose weights may have moved with it or to `name`; else `name`."""
    selected = devices.select_device(device)
    precision = devices.resolve_precision(precision, selected, not get_run_result(path))
    create_backbone = partial(Backbone, device=selected, precision=precision)
    name = name and backbones.resolve_backbone_name(name)
    if model is None:
        return create_backbone(str(name))
    first, second = backbones.split_backbone_name(model.backbone)
    given_first, given_second = backbones.split_backbone_name(name or first)
    if given_second not in (None, second) or (not model.weights and given_first != first):
        raise InputError(f"{path} was made with {model.backbone}, so it cannot use {name}")
    if not model.weights:
        return create_backbone(model.backbone)

    locations = [given_first]
    if not name and os.path.isabs(first):
        relative_paths = (model.weights.get("from_model", first), Path(first).name)
        locations += [os.path.abspath(path.parent / relative) for relative in relative_paths]
    for location in locations:
        if os.path.isabs(location) and not os.path.exists(location):
            continue
        if compute_file_checksum(weights.find_weights_file(location)) == model.weights["crc32"]:
            fields = model.weights.get("config")
            config = None if fields is None else clip_model.Config(**fields)
            backbone = create_backbone(
                f"{location}+{second}" if second else location, config=config
            )
            model.backbone = backbone.name
            return backbone
    cause = f"which are not those at {name}" if name else "which have changed or moved"
    fix = "give their path, or hf-hub:ORG/NAME@REVISION, with --backbone"
    raise InputError(f"{path} was made with the weights at {first}, {cause}: {fix}")
