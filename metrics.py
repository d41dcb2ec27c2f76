"""The accuracy matrix of continual zero-shot learning, and its summaries.

Scores are percentages. An undefined score is `None`, and means skip it.

>>> import metrics
>>> metrics.summarise([[90, 40], [70, 80]])
{'LS': 75.0, 'mS': 82.5, 'mU': 40.0, 'mH': 53.87755102040816, 'BWT': -20.0}
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Score = float | None


def compute_mean(scores: Iterable[Score]) -> Score:
    defined = [score for score in scores if score is not None]
    return sum(defined) / len(defined) if defined else None


def compute_accuracy(predictions: Tensor, labels: Tensor) -> Score:
    return 100 * int((predictions == labels).sum()) / len(labels) if len(labels) else None


def compute_per_class_accuracy(predictions: Tensor, labels: Tensor) -> Score:
    """The mean accuracy of the classes that occur."""
    masks = (labels == label for label in labels.unique())
    return compute_mean(compute_accuracy(predictions[mask], labels[mask]) for mask in masks)


def compute_macro_f1(predictions: Tensor, labels: Tensor) -> Score:
    """The mean F1 score of the classes that occur in `labels`, as in WILDS."""
    masks = ((predictions == label, labels == label) for label in labels.unique())
    return compute_mean(200 * int((a & b).sum()) / int(a.sum() + b.sum()) for a, b in masks)


def predict_within_tasks(logits: Tensor, labels: Tensor, tasks: Sequence[Sequence[int]]) -> Tensor:
    """Predictions when only the classes of an image's own task compete."""
    predictions = logits.argmax(1)
    for classes in map(torch.tensor, tasks):
        mask = torch.isin(labels, classes)
        predictions[mask] = classes[logits[mask][:, classes].argmax(1)]
    return predictions


def compute_task_accuracies(
    predictions: Tensor, labels: Tensor, tasks: Sequence[Sequence[int]], per_class: bool = False
) -> list[Score]:
    """One row of the accuracy matrix."""
    compute = compute_per_class_accuracy if per_class else compute_accuracy
    masks = (torch.isin(labels, torch.tensor(classes)) for classes in tasks)
    return [compute(predictions[mask], labels[mask]) for mask in masks]


def compute_seen_and_unseen(
    matrix: Sequence[Sequence[Score]],
) -> tuple[list[Score], list[Score]]:
    """After each task, the mean accuracy on the tasks so far, and on the future tasks."""
    seen = [compute_mean(row[: t + 1]) for t, row in enumerate(matrix)]
    unseen = [compute_mean(row[t + 1 :]) for t, row in enumerate(matrix)]
    return seen, unseen


def compute_harmonic_mean(a: Score, b: Score) -> Score:
    if a is None or b is None:
        return None
    return 2 * a * b / (a + b) if a + b else 0.0


def summarise(matrix: Sequence[Sequence[Score]]) -> dict[str, Score]:
    """`matrix[t][k]` is the accuracy on task k after training task t.

    As printed, the paper's Eqs. 9 and 10 sum over tasks. Its tables hold means, and so do these.
    """
    seen, unseen = compute_seen_and_unseen(matrix)
    pairs = [(matrix[-1][k], matrix[k][k]) for k in range(len(matrix) - 1)]
    changes = [last - first for last, first in pairs if last is not None and first is not None]
    return {
        "LS": seen[-1],  # Eq. 8
        "mS": compute_mean(seen),  # Eq. 9
        "mU": compute_mean(unseen),  # Eq. 9
        "mH": compute_harmonic_mean(compute_mean(seen), compute_mean(unseen)),
        "BWT": compute_mean(changes),  # Eq. 10
    }


def compute_calibration_error(probabilities: Tensor, labels: Tensor, bins: int = 10) -> float:
    """The expected gap between confidence and accuracy, from 0 to 1, over bins of equal width."""
    confidence, predictions = probabilities.max(1)
    gaps = confidence - (predictions == labels).float()
    bin_indices = (confidence * bins).long().clamp(max=bins - 1)
    return float(bin_indices.bincount(gaps).abs().sum()) / len(labels)
