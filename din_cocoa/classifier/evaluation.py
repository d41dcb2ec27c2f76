"""A model's accuracy: estimated by cross-validation, and measured on labelled images."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from din_cocoa import prototypes
from din_cocoa.classifier import events, inference, labels, model_file
from din_cocoa.classifier.model_file import Model, Photo
from din_cocoa.inputs import detections
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

MIN_EVENT_COUNT = 10  # for an estimate
MISLABELLED_ODDS = 10  # of another class against a photo's own
MAX_MISLABELLED = 10
MAX_MISLABELLED_PER_GROUP = 3  # one hard site or event would otherwise fill the list
TARGET_ACCURACY = 0.95
MAX_CONFUSIONS = 5


class CrossValidation(NamedTuple):
    """What a model's own photos show, held out in turn. Accuracies are from 0 to 1."""

    mislabelled: list[tuple[str, str]]  # a photo, and the class that it resembles
    accuracy: float | None = None  # None if there are too few events
    margin: float = 0.0  # of about 95%
    photo_count: int = 0
    is_grouped: bool = False  # whether sites or capture times separate the folds

    def __str__(self) -> str:
        lines = ["most likely to be mislabelled:"] if self.mislabelled else []
        lines += [f"  {photo} looks like {name}" for photo, name in self.mislabelled]
        if self.accuracy is None:
            requirement = f"two classes and {MIN_EVENT_COUNT} distinct photos or events"
            return "\n".join([*lines, f"too little to tell the accuracy: that needs {requirement}"])
        scope = "at a new site or burst" if self.is_grouped else "on similar photos"
        estimate = f"expect about {self.accuracy:.0%} (± {100 * self.margin:.0f}) {scope}"
        return "\n".join([*lines, f"{estimate}, from {self.photo_count} photos, held out in turn"])


def predict_held_out(folds: prototypes.Folds, log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each photo's class without its fold (-1 if that lacks its class), and its logit margin."""
    predictions, margins = torch.full_like(folds.labels, -1), torch.zeros(len(folds.labels))
    for fold in folds.folds[folds.folds >= 0].unique():
        in_fold = folds.folds == fold
        fitted = folds.fit_views(folds.thirds, [folds.sum_moments(in_fold)])
        can_score = in_fold & fitted.seen[folds.labels] & (fitted.seen.sum() >= 2)
        for indices in can_score.nonzero()[:, 0].split(prototypes.CHUNK_SIZE):
            components = fitted.compute_components(folds.images.get_views(indices), folds.text)
            logits = components.compute_seen_logits(log_weights)
            top, predictions[indices] = logits.where(fitted.seen, prototypes.MASKED_LOGIT).max(1)
            margins[indices] = top - logits.gather(1, folds.labels[indices, None])[:, 0]
    return predictions, margins


def estimate_accuracy(folds: prototypes.Folds, predictions: Tensor) -> tuple[float | None, float]:
    """The accuracy, with each event weighted equally, and its margin of error."""
    weights = folds.weights.where(predictions >= 0, 0)
    total = float(weights.sum())
    if total + 1e-3 < max(MIN_EVENT_COUNT, float(folds.weights.sum()) / 2):
        return None, 0.0
    is_correct = (predictions == folds.labels).float()
    accuracy = float(is_correct @ weights) / total
    clusters = folds.labels * prototypes.FOLD_COUNT + folds.folds.clamp(min=0)  # correlated errors
    clustered_error = float(clusters.bincount(weights * (is_correct - accuracy)).norm()) / total
    adjusted = (accuracy * total + 2) / (total + 4)  # Agresti and Coull, 1998
    return accuracy, 2 * max(clustered_error, math.sqrt(adjusted * (1 - adjusted) / total))


def cross_validate(model: Model, folds: prototypes.Folds) -> CrossValidation:
    photos = model.get_distinct_photos()
    predictions, margins = predict_held_out(folds, model.fitted.log_weights)
    mislabelled = []
    counts = Counter[tuple[str, str | int]]()
    suspect_count = int((margins > math.log(MISLABELLED_ODDS)).sum())
    for index in margins.argsort(descending=True)[:suspect_count].tolist():
        photo = photos[index]
        counts[group := (photo.class_name, photo.site or int(folds.groups[index]))] += 1
        if counts[group] <= MAX_MISLABELLED_PER_GROUP:
            mislabelled.append(
                (f"{photo.directory}/{photo.name}", model.classes[predictions[index]])
            )

    sites = set(zip(folds.labels.tolist(), folds.images.sites.tolist(), strict=True))
    is_grouped = len(sites) >= 2 * len(folds.classes) or all(p.capture_time for p in photos)
    estimate, scored_count = estimate_accuracy(folds, predictions), int((predictions >= 0).sum())
    return CrossValidation(mislabelled[:MAX_MISLABELLED], *estimate, scored_count, is_grouped)


def info(model: str | Path) -> str:
    """A model's classes, preprocessing and estimated accuracy."""
    state = model_file.load_model(inference.resolve_model_path(model))
    counts = state.count_photos()
    site_counts = Counter(name for name, _ in {photo[:2] for photo in state.get_distinct_photos()})
    size = f"{len(counts)} classes and {sum(counts.values())} photos"
    lines = [f"{model}: {size}, on {state.backbone}, with preprocessing: {state.preprocessing}"]
    width = max(map(len, counts), default=0)
    for name, count in counts.items():
        sites = f" in {site_counts[name]} directories" if site_counts[name] > 1 else ""
        lines.append(f"  {name:{width}}  {f'{count} photos{sites}' if count else 'its name alone'}")
    return "\n".join([*lines, str(cross_validate(state, state.create_folds()))])


class Outcome(NamedTuple):
    target: str
    prediction: str
    confidence: float


class Evaluation(NamedTuple):
    """Accuracies and fractions are from 0 to 1. Frames of learned events are not scored."""

    images: int
    accuracy: float
    by_class: dict[str, tuple[int, int]]  # correct and total counts
    confusions: list[tuple[str, str, int]]  # target, prediction and count
    accepted: float  # the fraction of images whose confidence reaches the threshold
    threshold: float | None  # the lowest at which TARGET_ACCURACY of those are correct
    events: int
    event_accuracy: float
    learned: int  # frames that were left out, because their event was learned
    without_box: int  # frames that were left out, because they have no animal

    def __str__(self) -> str:
        recalls = {name: correct / count for name, (correct, count) in self.by_class.items()}
        mean = f"{sum(recalls.values()) / len(recalls):.1%} as a mean over {len(recalls)} classes"
        lines = [f"{self.accuracy:.1%} of {self.images} images are right; {mean}"]
        width = max(map(len, recalls))
        for name, (_, count) in self.by_class.items():
            lines.append(f"  {name:{width}}  {recalls[name]:6.1%} of {count}")
        if self.events < self.images:
            lines.append(f"{self.event_accuracy:.1%} of {self.events} events are right")
        if self.confusions:
            lines.append("commonest confusions:")
            lines += [f"  {target} as {name}: {count}" for target, name, count in self.confusions]
        goal = f"unchecked at {TARGET_ACCURACY:.0%} accuracy"
        if self.threshold is None:
            lines.append(f"no threshold lets images be accepted {goal}")
        else:
            condition = f"those with a confidence of {self.threshold:.4f} or more"
            lines.append(f"{self.accepted:.0%} can be accepted {goal}: {condition}")
        if self.without_box:
            lines.append(f"{self.without_box} frames have no animal box, and are not scored")
        if self.learned:
            lines.append(
                f"{self.learned} frames are of events that were learned, and are not scored"
            )
        return "\n".join(lines)


def find_acceptance_threshold(outcomes: Sequence[Outcome]) -> tuple[float, float | None]:
    """The accepted fraction and the threshold, for confidences rounded as in the CSV."""
    counts = Counter(round(outcome.confidence, 4) for outcome in outcomes)
    correct_counts = Counter(round(x.confidence, 4) for x in outcomes if x.prediction == x.target)
    result: tuple[float, float | None] = (0.0, None)
    accepted = correct = 0
    for threshold in sorted(counts, reverse=True):
        accepted += counts[threshold]
        correct += correct_counts[threshold]
        if correct / accepted >= TARGET_ACCURACY:
            result = (accepted / len(outcomes), threshold)
    return result


def find_near_duplicates(
    vectors: Tensor, references: Tensor, widths: list[int], mean_distance: float
) -> Tensor:
    """Whether each vector is near a reference, relative to all photos and to this class."""
    features = torch.cat(prototypes.dequantize_views(torch.cat([vectors, references]), widths), 1)
    class_variance = float(features.var(0).sum())  # half of the mean squared distance
    max_distance = min(prototypes.DUPLICATE_DISTANCE * mean_distance, class_variance / 2)
    chunks = features[: len(vectors)].split(prototypes.CHUNK_SIZE)
    distances = [torch.cdist(chunk, features[len(vectors) :]).amin(1) for chunk in chunks]
    return torch.cat(distances).square() <= max_distance


def find_new_events(
    model: Model, photos: list[Photo], vectors: list[Tensor | None], mean_distance: float
) -> list[list[int]]:
    """The indices of each event's photos, for the events of which `model` has no frame."""
    all_photos, all_vectors = photos + model.photos, [*vectors, *[None] * len(model.photos)]
    numbers = model_file.group_photos(all_photos, all_vectors, model.widths, mean_distance)
    numbers, learned_numbers = numbers[: len(photos)], numbers[len(photos) :]
    digests = {digest for photo in model.photos for digest in photo.digests if digest}
    is_copy = torch.tensor([not digests.isdisjoint(x.digests) for x in photos], dtype=torch.bool)

    # Where either of two frames has no capture time, a near-duplicate is of the same event.
    queries: dict[tuple[str, bool], dict[int, Tensor]] = {}
    for index, (photo, vector) in enumerate(zip(photos, vectors, strict=True)):
        if vector is not None:
            queries.setdefault((photo.class_name, bool(photo.capture_time)), {})[index] = vector
    references: dict[tuple[str, bool], list[int]] = {}
    for index, photo in enumerate(model.photos):
        for has_time in [False] if photo.capture_time else [False, True]:
            references.setdefault((photo.class_name, has_time), []).append(index)
    for key in queries.keys() & references.keys():
        stacked, learned = torch.stack(list(queries[key].values())), model.vectors[references[key]]
        is_near = find_near_duplicates(stacked, learned, model.widths, mean_distance)
        is_copy[list(queries[key])] |= is_near

    excluded = {*learned_numbers.tolist(), *numbers[is_copy].tolist()}
    return [x for x in events.list_members(numbers) if int(numbers[x[0]]) not in excluded]


def evaluate(
    model: str | Path,
    folder: str | Path,
    classes: inference.Classes = None,
    adapt: bool = False,
    layout: str | int | None = None,
    device: str | None = None,
    boxes: str | Path | None = None,
    backbone: str | None = None,
    cache: inference.CacheLocation = None,
    precision: str = "auto",
) -> Evaluation:
    """Score a labelled directory or table. By default, its classes join the candidates."""
    source = serialization.expand_path(folder)
    labels.check_source(source, layout)
    classifier = inference.Classifier(model, classes, device, backbone, cache, precision)
    targets = labels.read_labels(source, layout, classifier.model, classifier.extractor)
    names = list(dict.fromkeys(label.class_name for label in targets.values()))
    detector_classes = {detections.get_category_kind(name): name for name in names if boxes}
    detector_classes.pop(detections.ANIMAL, None)
    if classes is None:
        added = [name for name in names if name not in detector_classes.values()]
        classifier.set_candidates(classifier.candidate_names + added)

    frames = list(classifier.classify_files(list(targets), adapt, 1, boxes))
    scored = [frame for frame in frames if frame.digests or frame.classes[0] in detector_classes]
    photos = [labels.create_photo(x.path, targets[x.path], x.digests, source) for x in scored]
    distance = classifier.compute_mean_squared_distance(scored)
    vectors = [frame.vector for frame in scored]
    members = find_new_events(classifier.model, photos, vectors, distance)

    def create_outcome(index: int) -> Outcome:
        _, (name,), (confidence,), digests, _ = scored[index]
        prediction = name if digests else detector_classes[name]
        return Outcome(photos[index].class_name, prediction, confidence)

    new_events = [list(map(create_outcome, indices)) for indices in members]
    outcomes = [outcome for event in new_events for outcome in event]
    if not outcomes:
        cause = f": all {len(scored)} are of events that were learned" if scored else ""
        raise InputError(f"no image in {folder} can be scored{cause}")
    counts = Counter(outcome.target for outcome in outcomes)
    correct = Counter(x.target for x in outcomes if x.prediction == x.target)
    confusions = Counter((x.target, x.prediction) for x in outcomes if x.prediction != x.target)
    correct_events = sum(
        events.label_event([(x.prediction, x.confidence) for x in event])[0]
        == events.label_event([(x.target, 1) for x in event])[0]
        for event in new_events
    )
    return Evaluation(
        len(outcomes),
        correct.total() / len(outcomes),
        {name: (correct[name], counts[name]) for name in sorted(counts)},
        [(*pair, count) for pair, count in confusions.most_common(MAX_CONFUSIONS)],
        *find_acceptance_threshold(outcomes),
        events=len(new_events),
        event_accuracy=correct_events / len(new_events),
        learned=len(scored) - len(outcomes),
        without_box=len(frames) - len(scored),
    )
