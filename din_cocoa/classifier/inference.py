"""Label images with a model from `learn`, a finished run, or a backbone alone."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from din_cocoa import background_classes, prototypes
from din_cocoa.algorithms import readout
from din_cocoa.cache import Cache
from din_cocoa.classifier import events, migration, model_file, open_set
from din_cocoa.encoders import backbones
from din_cocoa.encoders.feature_extraction import FeatureExtractor, ImageDigests
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.inputs import class_names, detections, image_decoding, image_directory
from din_cocoa.inputs.records import Box, Record
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
Classes = Sequence[str] | Path | None  # names, or a file of them
Boxes = str | Path | Sequence[Box] | None  # a detector's file, or one box for each image
ImageSource = str | Path | Image.Image
CacheLocation = Cache | str | Path | None


class Prediction(NamedTuple):
    path: Path | None  # None for a PIL image
    classes: list[str]  # the most probable first
    confidences: list[float]


class FrameResult(NamedTuple):
    path: Path
    classes: list[str]
    confidences: list[float]
    digests: ImageDigests | None = None  # None, as is the vector, if the detector gave the label
    vector: Tensor | None = None


def open_cache(cache: CacheLocation) -> Cache:
    return Cache(cache) if isinstance(cache, str | Path) else cache or Cache()


def resolve_model_path(model: str | Path) -> Path:
    path = serialization.expand_path(model)
    return path / model_file.RUN_MODEL_NAME if path.is_dir() else path


def is_backbone_name(model: str | Path) -> bool:
    first, _ = backbones.split_backbone_name(str(model))
    is_named = first in backbones.NAMES or first.startswith("hf-hub:")
    is_directory = (serialization.expand_path(first) / "open_clip_config.json").exists()
    return (is_named or is_directory) and not resolve_model_path(model).is_file()


def check_preprocessing(model: model_file.Model, boxes: Boxes) -> None:
    if model.preprocessing == "boxes" and not boxes:
        raise InputError("the model was learned from detector crops: add --boxes FILE")
    if model.preprocessing == "whole" and boxes:
        logger.warning("the model was learned without --boxes: learning with them improves it")


class Classifier:
    """A model that is loaded once, and labels any number of images. It never changes its file."""

    def __init__(
        self,
        model: str | Path,
        classes: Classes = None,
        device: str | None = None,
        backbone: str | None = None,
        cache: CacheLocation = None,
        precision: str = "auto",
    ) -> None:
        path = resolve_model_path(model)
        stored = None if is_backbone_name(model) else model_file.load_model(path)
        name = backbone if stored else str(model)
        network = model_file.open_backbone(stored, path, name, device, precision)
        self.model = stored or model_file.create_model(network)
        self.extractor = FeatureExtractor(network, open_cache(cache))
        self.compute_din_logits: Callable[[ImageSet], Tensor] | None = None
        if stored and serialization.expand_path(model).is_dir():
            result = serialization.load_result(path.with_name("result.json"))
            if result["config"]["method"] == "din":
                checkpoint = path.with_name("checkpoint.safetensors")
                state, _ = serialization.load_tensors(checkpoint)
                with serialization.translate_read_errors(checkpoint):
                    self.compute_din_logits = migration.load_din_run(result, state, network)
                self.din_classes = self.model.resolve_names(result["classes"], prefer_renames=True)

        if isinstance(classes, str):
            raise InputError(f"classes must be a list of names or a Path; got the str {classes!r}")
        if isinstance(classes, Path):
            known = [*self.model.classes, *self.model.renames]
            classes = class_names.read_class_list(classes, known)
        names = self.model.classes if classes is None else self.model.resolve_names(list(classes))
        self.set_candidates(names)

    def set_candidates(self, names: Sequence[str]) -> None:
        model, device = self.model, self.extractor.backbone.device
        counts = model.count_photos()
        self.candidate_names = list(dict.fromkeys(names))
        new_names = [name for name in self.candidate_names if name not in counts]
        if new_names and model.photos:
            logger.info("known by their names alone: %s", ", ".join(new_names))
        model.add_classes(new_names, self.extractor.encode_classes(new_names))
        if model.background_text is None:
            names = background_classes.BACKGROUND_CLASSES
            model.background_text = self.extractor.encode_classes(names)

        self.labels = {name: label for label, name in enumerate(model.classes)}
        candidates = torch.tensor([self.labels[name] for name in self.candidate_names]).long()
        aliases = open_set.compute_aliases(model.create_prototypes(), model.background_text)
        self.candidates, self.aliases = candidates.to(device), aliases[candidates].to(device)
        self.text, self.background_text = model.text.to(device), model.background_text.to(device)
        model.fitted.to(device)

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        adapt: bool = False,
        top: int = 3,
        boxes: Boxes = None,
    ) -> list[Prediction]:
        """Label files, directories and PIL images, in order. Unreadable files are logged."""
        return list(self.stream_predictions(images, adapt, top, boxes))

    def predict_events(
        self, paths: str | Path | Iterable[str | Path], adapt: bool = False, boxes: Boxes = None
    ) -> list[events.Event]:
        """Group the images into events, and label each from all of its frames."""
        return self.summarize_events(list(self.classify_files(list_files(paths), adapt, 1, boxes)))

    def stream_predictions(
        self, images: ImageSource | Iterable[ImageSource], adapt: bool, top: int, boxes: Boxes
    ) -> Iterator[Prediction]:
        images = [images] if isinstance(images, ImageSource) else images
        with tempfile.TemporaryDirectory() as directory:  # PIL images take the same path as files
            files = []
            for index, image in enumerate(images):
                if isinstance(image, Image.Image):
                    files.append(Path(directory, f"{index}.bmp"))
                    image_decoding.standardize_image(image).save(files[-1])
                elif isinstance(image, str | Path):
                    files.append(serialization.expand_path(image))
                else:
                    raise InputError(f"expected a path or a PIL image; got {type(image).__name__}")
            for frame in self.classify_files(list_files(files), adapt, top, boxes):
                path = None if frame.path.parent == Path(directory) else frame.path
                yield Prediction(path, frame.classes, frame.confidences)

    def match_boxes(self, files: list[Path], boxes: Boxes) -> dict[Path, detections.Detection]:
        if not isinstance(boxes, str | Path):
            if len(boxes or ()) != len(files):
                raise InputError(f"boxes has {len(boxes or ())} items for {len(files)} images")
            pairs = zip(files, boxes or (), strict=True)
            return {file: detections.Detection(detections.ANIMAL, 1, box) for file, box in pairs}
        detector_file = serialization.expand_path(boxes)
        matched = detections.match_detections(detector_file, files, self.model.classes)
        if files and not matched:
            raise InputError(f"{boxes} has no result for any of these images, such as {files[0]}")
        for file in files:
            if file not in matched:
                self.extractor.skip_file(file, f"{detector_file.name} has no result for it")
        return matched

    def classify_files(
        self, files: list[Path], adapt: bool, top: int, boxes: Boxes
    ) -> Iterator[FrameResult]:
        """In order, as they are read. With `adapt`, all are read first."""
        if not self.candidate_names:
            raise InputError("there are no classes to choose from: list some with --classes")
        if top < 1:
            raise InputError(f"top must be at least 1; got {top}")
        whole_frame = detections.Detection(detections.ANIMAL, 1)
        matched = self.match_boxes(files, boxes) if boxes else dict.fromkeys(files, whole_frame)
        check_preprocessing(self.model, boxes)
        frames = [(file, matched[file]) for file in files if file in matched]
        records = [
            Record(file, whole=self.model.preprocessing != "center", box=detection.box)
            for file, detection in frames
            if detection.kind == detections.ANIMAL
        ]
        extractor = self.extractor
        chunks = [extractor.extract(records)] if adapt else extractor.extract_in_chunks(records)
        image_sets = (ImageSet(chunk, extractor) for chunk in chunks if chunk.records)
        results = (result for x in image_sets for result in self.classify_images(x, adapt, top))
        pending = next(results, None)
        for file, detection in frames:
            if detection.kind != detections.ANIMAL:
                yield FrameResult(file, [detection.kind], [detection.confidence])
            elif pending and pending.path == file:  # otherwise it could not be read
                yield pending
                pending = next(results, None)

    def classify_images(self, images: ImageSet, adapt: bool, top: int) -> list[FrameResult]:
        views, fitted, din_logits = images.views, self.model.fitted, None
        if self.compute_din_logits:  # classes that DIN never had keep CLIP's logits
            din_logits = prototypes.compute_zero_shot_logits(views[0], self.text)
            columns = [i for i, name in enumerate(self.din_classes) if name in self.labels]
            labels = [self.labels[self.din_classes[column]] for column in columns]
            din_logits[:, labels] = self.compute_din_logits(images)[:, columns].to(din_logits)

        vectors = prototypes.quantize_views(views)
        results = {}
        for indices, components, logits in readout.compute_logit_blocks(
            fitted, views, self.text, din_logits, self.candidates, adapt
        ):
            background_scores = background_classes.score_against_background(
                views[0][indices], self.text[self.candidates], self.background_text, self.aliases
            )
            confidences = open_set.compute_confidences(
                *(logits.softmax(1), background_scores, components),
                *(self.candidates, fitted, self.model.calibration),
            )
            ranking = logits.topk(min(top, len(self.candidates))).indices
            rows = zip(ranking.tolist(), confidences.gather(1, ranking).tolist(), strict=True)
            for index, (columns, values) in zip(indices.tolist(), rows, strict=True):
                names = [self.candidate_names[column] for column in columns]
                path, digests = images.records[index].path, images.digests[index]
                results[index] = FrameResult(path, names, values, digests, vectors[index])
        return [results[index] for index in range(len(images))]

    def compute_mean_squared_distance(self, results: Sequence[FrameResult]) -> float:
        """Between the learned photos or, if there are none, between these."""
        images = self.model.create_prototypes()
        vectors = [result.vector for result in results if result.vector is not None]
        if vectors and len(images.features) < 2:
            images.features = torch.stack(vectors)
        return images.compute_mean_squared_distance()

    def summarize_events(self, results: Sequence[FrameResult]) -> list[events.Event]:
        results = list({result.path: result for result in results}.values())
        frames = []
        for path, _, _, _, vector in results:
            camera, time = events.get_camera_directory(path), events.read_capture_time(path)
            frames.append(events.Frame([camera], str(path), time, vector))
        distance = self.compute_mean_squared_distance(results)
        summaries = []
        for indices in events.list_members(
            events.group_frames(frames, self.model.widths, distance)
        ):
            times = sorted(time for index in indices if (time := frames[index].time))
            start, end = (times[0], times[-1]) if times else (None, None)
            paths = [results[index].path for index in indices]
            labels = [(results[i].classes[0], results[i].confidences[0]) for i in indices]
            site = events.get_camera_directory(paths[0])
            summaries.append(events.Event(site, start, end, paths, *events.label_event(labels)))
        return sorted(summaries, key=lambda event: (event.site, str(event.start)))


def list_files(paths: str | Path | Iterable[str | Path]) -> list[Path]:
    paths = [paths] if isinstance(paths, str | Path) else paths
    return image_directory.find_images(map(serialization.expand_path, paths))


def predict(
    model: str | Path,
    paths: ImageSource | Iterable[ImageSource],
    classes: Classes = None,
    adapt: bool = False,
    top: int = 3,
    device: str | None = None,
    boxes: Boxes = None,
    backbone: str | None = None,
    cache: CacheLocation = None,
    precision: str = "auto",
) -> Iterator[Prediction]:
    """Load a model, and yield each image's prediction as it is read."""
    classifier = Classifier(model, classes, device, backbone, cache, precision)
    return classifier.stream_predictions(paths, adapt, top, boxes)
