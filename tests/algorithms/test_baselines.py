"""The continual baselines, on synthetic features."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge

from din_cocoa import methods, metrics
from din_cocoa.algorithms import baselines, finetuning
from din_cocoa.interface import Examples, Setup
from din_cocoa.runtime import Runtime


def create_clusters():
    """Text embeddings that barely separate eight classes, and a function that samples features."""
    means = F.normalize(torch.randn(8, 32), dim=1)
    labels = torch.arange(8).repeat_interleave(30)
    text = F.normalize(0.003 * means + 0.02 * torch.randn_like(means) + torch.randn(32), dim=1)
    return text, lambda: (F.normalize(means[labels] + 0.15 * torch.randn(240, 32), dim=1), labels)


class FakeImages:
    def __init__(self, features):
        self.features = features

    def __len__(self):
        return len(self.features)

    def get_inputs(self, whole_nets):
        return self.features


def create_learner(name, text, **changes):
    visual = SimpleNamespace(projection=torch.nn.Linear(32, 32))
    clip = SimpleNamespace(model=SimpleNamespace(visual=visual))
    backbone = SimpleNamespace(widths=[32], encoders=[clip], clip=clip, scale=100)
    device = torch.device("cpu")
    setup = Setup(name, "continual", [], [], [], [], text, True, backbone, device, Runtime(device))
    method_class = methods.CONTINUAL[name]
    return method_class(setup, replace(method_class.fast, **changes))


def split_tasks(x, labels):
    masks = (labels < 4, labels >= 4)
    return [Examples(FakeImages(x[mask]), labels[mask], labels[mask] % 2) for mask in masks]


@pytest.mark.parametrize("name", list(methods.CONTINUAL)[3:])
def test_each_baseline_learns_the_task_just_trained(name, monkeypatch):
    monkeypatch.setattr(baselines, "HIDDEN_WIDTH", 256)
    monkeypatch.setattr(baselines, "RANDOM_FEATURES", 512)
    text, sample = create_clusters()
    changes = {"lr": 0.03} if issubclass(methods.CONTINUAL[name], finetuning.Finetune) else {}
    changes |= {"pull": 0.01} if name in ("ewc", "mas") else {}
    model, (x, labels) = create_learner(name, text, **changes), sample()
    tasks = [range(4), range(4, 8)]

    def compute_accuracies():
        predictions = metrics.predict_within_tasks(model.logits(FakeImages(x))[name], labels, tasks)
        return metrics.compute_task_accuracies(predictions, labels, tasks)

    assert max(compute_accuracies()) < 60
    for t, _ in enumerate(model.fit(split_tasks(*sample()))):
        assert compute_accuracies()[t] > 85


@pytest.mark.parametrize("name", ["ewc", "mas"])
def test_penalty_limits_the_weight_change(name):
    text, sample = create_clusters()
    moved = []
    for pull in (0, 1000):
        model = create_learner(name, text, lr=0.01, pull=pull)
        first, second = (model.network.weight.clone() for _ in model.fit(split_tasks(*sample())))
        moved.append((first - second).norm())
    assert moved[1] < moved[0] / 3


def test_closed_forms_match_scikit_learn(monkeypatch):
    monkeypatch.setattr(baselines, "RANDOM_FEATURES", 512)
    text, sample = create_clusters()
    x, labels = sample()
    rail, gda = (
        create_learner("rail", text, ridge=0.5),
        create_learner("gda", 0 * text, ridge=1e-9, blend=1),
    )
    logistic = create_learner("logistic", text, ridge=0.5)
    for model in (rail, gda, logistic):
        list(model.fit(split_tasks(x, labels)))
    oracle = Ridge(0.5, fit_intercept=False).fit(
        (x @ rail.expansion).relu().double(), F.one_hot(labels)
    )
    torch.testing.assert_close(
        rail.weights.T, torch.tensor(oracle.coef_).float(), atol=1e-3, rtol=0
    )
    scores = torch.tensor(LinearDiscriminantAnalysis().fit(x.double(), labels).decision_function(x))
    expected = (scores - scores.amax(1, keepdim=True)).float() * 32 / 240  # their precision's scale
    torch.testing.assert_close(gda.score(x), expected, atol=1e-3, rtol=0.04)
    oracle = LogisticRegression(C=2, tol=1e-8).fit(x.double(), labels)
    expected = torch.tensor(oracle.predict_proba(x)).float()
    torch.testing.assert_close(logistic.linear(x).softmax(1), expected, atol=5e-3, rtol=0)


def test_gate_aligns_the_maximum_seen_logit():
    scores, zero_shot = torch.tensor([[50.0, 90, 99]]), torch.tensor([[20.0, 10, 15]])
    assert baselines.gate_with_zero_shot(
        scores, zero_shot, torch.tensor([True, True, False])
    ).tolist() == [[-20, 20, 15]]
