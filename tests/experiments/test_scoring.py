"""The scores of a result file."""

import json
from pathlib import Path

import pytest
import torch
from synthetic_data import QUICK_COCOA, QUICK_DIN

from din_cocoa.experiments import scoring


def test_each_protocol_scores_its_own_predictions():
    labels, tasks, result = torch.arange(4), [[0, 1], [2, 3]], {}
    logits = torch.tensor([[1.0, 0, 2, 0], [0, 1, 2, 0], [0, 0, 1, 0], [0, 0, 2, 1]])
    routed = torch.eye(4)[[0, 2, 2, 3]]
    scoring.append_task_scores(result, "row", logits, routed, labels, tasks)
    scores = result["scores"]["row"]
    matrices = [scores[protocol]["matrix"] for protocol in scoring.PROTOCOLS]
    assert matrices == [[[50, 100]], [[100, 50]], [[0, 50]]]
    assert scores["task_free"]["macro_f1"] == pytest.approx(40 / 4)


def test_generalized_scores_are_means_over_classes():
    seen = (torch.eye(3)[[0, 0, 0, 2]], torch.tensor([0, 0, 0, 1]))
    unseen = (torch.eye(3)[[2, 0, 0, 0]], torch.tensor([2, 2, 2, 2]))
    expected = {"seen_accuracy": 50, "unseen_accuracy": 25, "harmonic_mean": 100 / 3}
    assert scoring.score_generalized(*seen, *unseen) == pytest.approx(expected)


def test_task_id_affects_only_din_and_every_loss_is_logged(photo_directory, run_experiment):
    found = run_experiment(photo_directory, "c", *QUICK_DIN)
    for name in ("frozen", "din+"):
        assert found["scores"][name]["task_routed"] == found["scores"][name]["task_free"]
    lines = Path(found["directory"], "log.jsonl").read_text().splitlines()
    names = {name for line in lines for name in json.loads(line)["losses"]}
    assert names == {"prompt", "contrastive", "disentangling", "domain", "task", "global", "clip"}


def test_zero_shot_run_reports_seen_and_unseen_accuracy(photo_directory, run_experiment):
    scores = run_experiment(photo_directory, "c", "--method", "anchors", *QUICK_COCOA[:2])["scores"]
    assert scores["anchors"]["seen_accuracy"] > 70  # the synthetic classes are easy once seen
    assert all(row["unseen_accuracy"] <= row["per_class_accuracy"] for row in scores.values())
