"""Confidences that allow for images of classes that are not among the candidates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from din_cocoa import background_classes, prototypes

ALIAS_RAMP = (0.05, 0.2)  # of a background class's mean probability on a class's own photos
ALIAS_SAMPLE_SIZE = 32  # photos of each class
MEMBERSHIP_RAMP = (0.1, 0.4)  # of a prototype similarity, relative to its held-out mean
NOVELTY_DEVIATIONS = 5  # standard deviations above the similarity to the nearest wrong prototype
CAP_START, CAP = 0.8, 0.89  # confidences from CAP_START to 1 are compressed to end at CAP
UNLISTED_ODDS = 0.1  # prior odds of a learned class that is not a candidate, to one that is


class Calibration(NamedTuple):
    """Statistics of held-out photos' prototype similarities. The defaults disable both uses."""

    mean_similarity: float = 0.0  # to the photo's own class
    novelty_threshold: float = -1.0  # a photo of a class that was never learned rarely exceeds it


def compute_similarities(components: prototypes.ScoreComponents, log_weights: Tensor) -> Tensor:
    return components.prototype_similarities @ log_weights[1:].softmax(0)  # [N, C]


def fit_calibration(folds: prototypes.Folds, fitted: prototypes.FittedReadout) -> Calibration:
    if len(folds.classes) < 2 or (folds.folds < 0).all():
        return Calibration()
    components, _, indices = folds.held_out_scores
    similarities = compute_similarities(components, fitted.log_weights).cpu()
    seen = components.seen.cpu()
    is_target = torch.arange(len(folds.classes)) == folds.targets[indices, None]
    weights = folds.weights[indices] * (seen[is_target] & (seen & ~is_target).any(1))
    if weights.sum() < 2:
        return Calibration()
    weights /= weights.sum()
    nearest_wrong = similarities.where(seen & ~is_target, -1).amax(1)
    mean = float(weights @ nearest_wrong)
    deviation = math.sqrt(weights @ (nearest_wrong - mean).square())
    mean_similarity = float(weights @ similarities[is_target])
    return Calibration(mean_similarity, mean + NOVELTY_DEVIATIONS * deviation)


def apply_ramp(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    return ((values - bounds[0]) / (bounds[1] - bounds[0])).clamp(0, 1)


def compute_aliases(images: prototypes.Prototypes, background_text: Tensor) -> Tensor:
    """[C, B], from 0 to 1: the background classes that CLIP sees in each class's own photos."""
    probabilities = torch.zeros(images.classes, len(background_text))
    by_class = images.labels.argsort(stable=True).split(images.labels.bincount().tolist() or 1)
    for label, indices in enumerate(by_class):
        if len(indices):
            features = images.get_views(indices[:: 1 + len(indices) // ALIAS_SAMPLE_SIZE])[0]
            logits = prototypes.compute_zero_shot_logits(features, background_text)
            probabilities[label] = logits.softmax(1).mean(0)
    probabilities[:, : background_classes.EMPTY_SCENE_COUNT] = 0  # small animals resemble these
    return apply_ramp(probabilities, ALIAS_RAMP)


def compute_confidences(
    probabilities: Tensor,  # [N, K], among the K candidates
    background_scores: Tensor,  # [N, K]
    components: prototypes.ScoreComponents,  # of all classes
    candidates: Tensor,  # [K], labels
    fitted: prototypes.FittedReadout,
    calibration: Calibration,
) -> Tensor:
    """[N, K]. Each row is `probabilities` times a factor, so no label changes."""
    similarities = compute_similarities(components, fitted.log_weights)[:, candidates]

    # The image shows a candidate if either the candidate's name or its prototype fits.
    membership = background_scores
    if calibration.mean_similarity > 0:
        by_prototype = apply_ramp(similarities / calibration.mean_similarity, MEMBERSHIP_RAMP)
        membership = 1 - (1 - background_scores) * (1 - by_prototype)
    factor = (probabilities * membership).sum(1, keepdim=True)

    if len(candidates) < len(fitted.seen):
        logits = components.compute_logits(fitted.log_weights, fitted.gate)
        listed = logits.softmax(1)[:, candidates].sum(1, keepdim=True).clamp(max=1)
        factor *= listed / (listed + UNLISTED_ODDS * (1 - listed))

    # A similar species that was never learned could be as near to this prototype.
    top_probability, top = probabilities.max(1, keepdim=True)
    may_be_novel = similarities.gather(1, top) <= calibration.novelty_threshold
    may_be_novel &= fitted.seen[candidates][top]
    excess = (factor - CAP_START / top_probability).clamp(min=0)
    return probabilities * (factor - may_be_novel * excess * (1 - CAP) / (1 - CAP_START))
