"""From logits to the scores of a result file."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from din_cocoa import metrics

PROTOCOLS = ("task_routed", "task_known", "task_free")
Tasks = Sequence[Sequence[int]]


def get_task_ids(labels: Tensor, tasks: Tasks) -> Tensor:
    task_ids = {label: index for index, classes in enumerate(tasks) for label in classes}
    return torch.tensor([task_ids.get(label, -1) for label in labels.tolist()])


def append_task_scores(
    result: dict[str, Any], name: str, logits: Tensor, routed: Tensor, labels: Tensor, tasks: Tasks
) -> None:
    """Append a row to each protocol's accuracy matrix, and update its summaries."""
    scores = result.setdefault("scores", {}).setdefault(name, {})
    within_tasks = metrics.predict_within_tasks(logits, labels, tasks)
    all_predictions = (routed.argmax(1), within_tasks, logits.argmax(1))
    for protocol, predictions in zip(PROTOCOLS, all_predictions, strict=True):
        for key, per_class in ((protocol, False), (f"{protocol}_per_class", True)):
            row = metrics.compute_task_accuracies(predictions, labels, tasks, per_class)
            matrix = [*scores.get(key, {}).get("matrix", []), row]
            scores[key] = {**metrics.summarise(matrix), "matrix": matrix}
        scores[protocol]["macro_f1"] = metrics.compute_macro_f1(predictions, labels)
    error = metrics.compute_calibration_error(logits.softmax(1), labels)
    result.setdefault("calibration", {})[name] = error


def count_scored_tasks(result: dict[str, Any]) -> int:
    return len(result["scores"]["frozen"]["task_free"]["matrix"])


def score_predictions(predictions: Tensor, labels: Tensor) -> dict[str, metrics.Score]:
    return {
        "accuracy": metrics.compute_accuracy(predictions, labels),
        "per_class_accuracy": metrics.compute_per_class_accuracy(predictions, labels),
        "macro_f1": metrics.compute_macro_f1(predictions, labels),
    }


def score_generalized(
    seen_logits: Tensor, seen_labels: Tensor, unseen_logits: Tensor, unseen_labels: Tensor
) -> dict[str, metrics.Score]:
    """Per-class accuracies when all classes compete (Xian et al., 2017)."""
    seen = metrics.compute_per_class_accuracy(seen_logits.argmax(1).cpu(), seen_labels)
    unseen = metrics.compute_per_class_accuracy(unseen_logits.argmax(1).cpu(), unseen_labels)
    harmonic_mean = metrics.compute_harmonic_mean(seen, unseen)
    return {"seen_accuracy": seen, "unseen_accuracy": unseen, "harmonic_mean": harmonic_mean}
