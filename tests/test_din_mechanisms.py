"""Each part of DIN, with and without it, on synthetic features with a planted structure.

These show that each loss works, not that its default weight is enough: the discriminator tests use
20 and 60 times the default adversarial weight, and the Eq. 5 test 10 times its default.
"""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from synthetic_data import CLASSES, load_demo_images

from din_cocoa import clip_model, din, metrics

TEXT = torch.eye(32)[:4]
MINIMAL = din.Settings(
    prompts="none",
    local_nets=False,
    domain_discriminator=False,
    task_discriminator=False,
    global_weight=0,
    clip_weight=0,
    softening=1,
    lr=1e-2,
    min_steps=60,
    batch_size=64,
    replay=1,
    local_speed=3,
)


@pytest.fixture
def train_model(create_tiny_clip, monkeypatch):
    """G starts as the identity, so the planted vectors are CLIP's features."""
    monkeypatch.setattr(din, "DISCRIMINATOR_WIDTH", 64)
    clip = clip_model.load(create_tiny_clip()[1])[0]
    clip.visual.projection = torch.nn.Linear(32, 32, bias=False)
    clip.visual.projection.weight.data = torch.eye(32)

    def train(tasks, **changes):
        labels = [task.labels.unique().tolist() for task in tasks]
        model = din.DIN(deepcopy(clip), CLASSES[:4], labels, 2, replace(MINIMAL, **changes), TEXT)
        list(din.train(model, tasks))
        return model

    return train


def create_features(labels, *planted, noise=0.1):
    """Each of `planted` is a channel, and its value in each image."""
    x = noise * torch.randn(len(labels), 32)
    for channel, values in planted:
        x[:, channel] += values
    return x


def get_sign(labels):
    return 2.0 * (labels % 2) - 1


def compute_known_accuracy(model, x, labels):
    predictions = metrics.predict_within_tasks(model.logits(x), labels, model.tasks)
    return metrics.compute_accuracy(predictions, labels)


def test_domain_discriminator_removes_a_shortcut(train_model):
    """The domain correlates with the class in the source, and negatively in the target."""
    labels = torch.arange(2000) % 2
    domains = torch.where(torch.rand(2000) < 0.75, labels, 1 - labels)
    source = create_features(
        labels, (8, 0.08 * get_sign(labels)), (9, 0.3 * get_sign(domains)), (10, 1)
    )
    target = create_features(
        labels, (8, 0.08 * get_sign(labels)), (9, -0.3 * get_sign(labels)), (10, 1)
    )
    task = din.Task(source, labels, domains)
    off, on = (
        train_model([task], domain_discriminator=used, adversarial_weight=3, lr=3e-3, min_steps=500)
        for used in (False, True)
    )
    assert (
        compute_known_accuracy(on, target, labels)
        > compute_known_accuracy(off, target, labels) + 20
    )


def create_two_tasks(make):
    labels = torch.arange(400) % 2
    return [
        din.Task(make(task_labels), task_labels, torch.arange(400) // 2 % 2)
        for task_labels in (labels, labels + 2)
    ]


def test_task_discriminator_lowers_a_task_probe(train_model):
    tasks = create_two_tasks(
        lambda labels: create_features(
            labels, (8, get_sign(labels)), (9, 0.3 * get_sign(labels // 2))
        )
    )
    x, task_ids = torch.cat([task.images for task in tasks]), torch.arange(800) // 400

    def fit_probe(used):
        changes = {"adversarial_weight": 1, "contrastive_weight": 0, "replay": 50, "min_steps": 300}
        changes["lr"] = 3e-3
        features = train_model(tasks, task_discriminator=used, **changes).global_net(x)
        features = F.normalize(features, dim=1)
        return (
            LogisticRegression()
            .fit(features[::2], task_ids[::2])
            .score(features[1::2], task_ids[1::2])
        )

    assert fit_probe(False) > 0.95 and fit_probe(True) < 0.8


def test_eq_5_lowers_the_centred_correlation(train_model):
    """The features share a large offset, by which Eq. 5 could be met without any effect."""
    tasks = create_two_tasks(
        lambda labels: create_features(labels, (8, 0.3 * get_sign(labels)), (10, 3))
    )[:1]

    def compute_correlation(**changes):
        model = train_model(tasks, local_nets=True, **changes)
        shared, local = model.global_net(tasks[0].images), model.local_nets[0](tasks[0].images)
        return F.cosine_similarity(shared - shared.mean(0), local - local.mean(0)).abs().mean()

    on = compute_correlation(disentangle_weight=1)
    assert on < 0.3
    assert compute_correlation(disentangle_weight=0) > 2 * on
    assert compute_correlation(disentangle_weight=1, centred=False) > 2 * on


def create_conflicting_tasks():
    """Both tasks have the same texts and feature directions, with opposite pairings."""
    return create_two_tasks(
        lambda labels: create_features(labels, (8, get_sign(labels) * get_sign(labels // 2)))
    )


def compute_mean_accuracy(model, tasks):
    x, labels, _ = map(torch.cat, zip(*tasks, strict=True))
    return compute_known_accuracy(model, x, labels)


@pytest.fixture
def duplicate_texts(monkeypatch):
    monkeypatch.setitem(globals(), "TEXT", torch.eye(32)[[0, 1, 0, 1]])


def test_local_nets_solve_two_tasks_that_conflict(train_model, duplicate_texts):
    tasks = create_conflicting_tasks()
    assert compute_mean_accuracy(train_model(tasks), tasks) < 65
    assert compute_mean_accuracy(train_model(tasks, local_nets=True), tasks) > 90


def test_replay_cuts_forgetting_and_more_so_when_balanced(train_model, duplicate_texts):
    """Only a channel that is zero in the second task resolves the conflict."""

    def create_marked_features(labels):
        first_task = labels < 2
        return create_features(
            labels,
            (8, get_sign(labels) * get_sign(labels // 2)),
            (9, get_sign(labels) * first_task),
        )

    tasks = create_two_tasks(create_marked_features)
    none, unbalanced, balanced = (
        compute_known_accuracy(train_model(tasks, **changes), *tasks[0][:2])
        for changes in ({"replay": 0}, {"balanced": False}, {})
    )
    assert balanced > 90 and none < 50 and unbalanced < balanced


def test_clip_loss_limits_the_drift_of_g(train_model):
    tasks = create_conflicting_tasks()[:1]
    drifts = []
    for weight in (0, 200):
        model = train_model(tasks, clip_weight=weight, min_steps=200, softening=30)
        features = model.global_net(tasks[0].images)
        drifts.append(1 - F.cosine_similarity(features, tasks[0].images).mean())
    assert drifts[1] < 0.02 < 0.1 < drifts[0]


@pytest.mark.pretrained
def test_real_prompts_learn_and_do_not_amplify_rounding_noise():
    clip = clip_model.load("RN50")[0]
    vectors, _ = clip.visual.trunk(
        torch.stack([clip.preprocess(x) for x in load_demo_images()[:4]])
    )
    start, labels = clip.encode_classes(CLASSES[:4]), torch.arange(4)
    learned = []
    for noise in (0, 2**-8):  # a step of bfloat16, in every value
        model = din.DIN(
            clip, CLASSES[:4], [range(4)], 1, din.Settings(prompt_lr=0.02, softening=3), start
        )
        model.seen[:] = True
        noisy = vectors * (1 + noise * torch.randn_like(vectors))
        model.train_prompts(din.Task(noisy, labels, 0 * labels))
        learned.append(model.text)
    assert F.cosine_similarity(*learned).min() > 0.99
    features = clip.visual.projection(vectors)
    before, after = (
        din.compute_contrastive_loss(features, text, labels, 0.01) for text in (start, learned[0])
    )
    assert after < before / 2
