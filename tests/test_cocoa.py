"""COCOA and f-CLSWGAN, on planted features."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from din_cocoa import cocoa
from din_cocoa.algorithms import fclswgan

SEEN, ALL = 40, 46
SMALL = cocoa.Settings(gan_width=64, gan_noise=32, gan_min_steps=600, gan_batch=128)


def create_problem(settings, setting="zsldg", noise=1.0, model_class=cocoa.COCOA):
    """Sparse features, as a ReLU network gives: a mean from the class and domain, and noise."""
    torch.manual_seed(0)
    vectors = torch.eye(6) if setting == "dg" else F.normalize(torch.randn(ALL, 5), dim=1)
    seen, candidates = (range(6), range(6)) if setting == "dg" else (range(SEEN), range(SEEN, ALL))
    centres = (vectors @ torch.randn(vectors.shape[1], 32))[:, None] + 0.5 * torch.randn(2, 32)

    def sample_features(labels, domains):
        return (centres[labels, domains] - 0.7 + noise * torch.randn(len(labels), 32)).relu()

    labels, domains = torch.randint(len(seen), (4000,)), torch.randint(2, (4000,))
    settings = replace(settings, encoder="plain")
    model = model_class(
        torch.nn.Identity(), 32, vectors, seen, list(candidates), 2, setting, settings
    )
    return model, cocoa.Source(sample_features(labels, domains), labels, domains), sample_features


def measure_errors(model, sample_features):
    """The means' error, relative to their spread, and the ratio of generated to real std."""
    labels, domains = model.candidates.repeat_interleave(2).repeat(300), torch.arange(3600) % 2
    with torch.no_grad():
        weights = F.one_hot(domains % model.sizes.domains).float()
        generated = model.generate((model.context[labels], weights))
    fake, real = (
        x.view(300, 12, 32)
        for x in (model.transform.invert(generated), sample_features(labels, domains))
    )
    error = (fake.mean(0) - real.mean(0)).norm() / (real.mean(0) - real.mean((0, 1))).norm()
    return error, fake.std(0).norm() / real.std(0).norm()


def test_generator_matches_unseen_means_and_spread():
    model, source, sample_features = create_problem(SMALL)
    assert (source.inputs == 0).float().mean() > 0.6
    assert list(cocoa.train(model, source)) == ["encoder", "generator", "classifier"]
    error, std_ratio = measure_errors(model, sample_features)
    assert error < 0.5 and 0.6 < std_ratio < 1.4  # an error of 1 is no better than one mean for all
    labels = model.candidates.repeat(50)
    assert (
        model.predict(sample_features(labels, torch.arange(300) % 2)) == labels
    ).float().mean() > 0.6


@pytest.mark.parametrize("setting, components", [("zsldg", 0), ("dg", 32)])
def test_sigmoid_output_and_domain_only_context(setting, components):
    settings = replace(SMALL, components=components, cosine_classifier=bool(components))
    model, source, sample_features = create_problem(settings, setting)
    list(cocoa.train(model, source))
    error, std_ratio = measure_errors(model, sample_features)
    assert error < 0.5 and 0.5 < std_ratio < 1.5


def test_generator_without_conditional_norm_raises(monkeypatch):
    monkeypatch.setattr(cocoa.ConditionalNorm, "forward", lambda self, x, context: self.norm(x))
    with pytest.raises(FloatingPointError, match="ignores the class"):
        list(cocoa.train(*create_problem(replace(SMALL, gan_width=16, gan_batch=32))[:2]))


def test_generator_that_ignores_its_noise_raises():
    model, source, _ = create_problem(SMALL)
    with pytest.raises(FloatingPointError, match="ignores its noise"):
        cocoa.zero_weights(model.generator.output)
        model.check_generator(
            cocoa.Source(source.inputs, source.labels, torch.eye(2)[source.domains])
        )


def test_collapsed_encoder_raises():
    model, source, _ = create_problem(replace(SMALL, min_steps=1))
    model.encoder.network = torch.nn.Threshold(99, 1)
    with pytest.raises(FloatingPointError, match="encoder collapsed"):
        next(cocoa.train(model, source))


def test_fclswgan_recognises_unseen_classes():
    model, source, sample_features = create_problem(
        replace(fclswgan.FAST, gan_width=64, gan_min_steps=400),
        noise=0.4,
        model_class=fclswgan.FCLSWGAN,
    )
    list(cocoa.train(model, source))
    labels = model.candidates.repeat(50)
    assert (
        model.predict(sample_features(labels, torch.arange(300) % 2)) == labels
    ).float().mean() > 0.9


@pytest.mark.parametrize("encoder", ["rot", "dom"])
def test_zero_initialized_head_gives_the_backbone_no_gradient(encoder):
    settings = cocoa.Settings(
        whole_nets=True, encoder=encoder, encoder_batch=8, encoder_epochs=1, min_steps=0
    )
    network, labels = (
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 8)),
        torch.arange(8) % 2,
    )
    model, before = (
        cocoa.COCOA(network, 8, torch.eye(2), [0, 1], [0, 1], 2, "dg", settings),
        network[1].weight.clone(),
    )
    model.train_encoder(cocoa.Source(torch.randn(8, 3, 2, 2), labels, labels))  # one step
    torch.testing.assert_close(network[1].weight, before, atol=1e-6, rtol=0)  # weight decay alone
    assert getattr(
        model.encoder, "rotation_head" if encoder == "rot" else "domain_head"
    ).weight.any()


def test_gradient_penalty():
    x = torch.ones(2, 2, requires_grad=True)
    assert fclswgan.compute_gradient_penalty(x @ torch.tensor([3.0, 4.0]), x).item() == 16


def test_domain_weights():
    picked, mixed = (
        cocoa.sample_domain_weights(2000, 3, interpolate) for interpolate in (False, True)
    )
    assert picked.unique().tolist() == [0, 1] and (mixed > 0).sum(1).unique().tolist() == [2]
    torch.testing.assert_close(mixed.sum(1), torch.ones(2000))
    assert mixed.amax(1).mean().item() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("same_domain", [0, 1])
def test_mixup_interpolates_labels_like_inputs(same_domain):
    domains = torch.arange(6) % 2
    mixed, soft = cocoa.mix_examples(torch.eye(6), torch.eye(6), domains, 2, same_domain)
    torch.testing.assert_close(mixed, soft)
    rows, partners = mixed.fill_diagonal_(0).nonzero().T
    assert len(rows) and ((domains[rows] == domains[partners]) == same_domain).all()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 9))
def test_batches_have_equally_many_images_of_each_domain(sizes, per_domain, step_count):
    domains = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    batches = cocoa.sample_balanced_batches(domains, per_domain * len(sizes), step_count)
    counts = [domains[batch].bincount().tolist() for batch in batches]
    assert counts == [[per_domain] * len(sizes)] * step_count
    uses = torch.cat(batches).bincount(minlength=len(domains)).split(sizes)
    assert all(count.max() - count.min() <= 1 for count in uses)


def test_rotations_match_their_labels():
    model, _, _ = create_problem(SMALL)
    image = torch.tensor([[1.0, 2], [3, 4]]).expand(16, 3, 2, 2)
    rotated, turns = model.sample_rotations(image)
    assert (rotated[:, 0, 0, 0].tolist(), turns.tolist()) == ([1, 2, 4, 3], [0, 1, 2, 3])


def test_validation_selects_the_best_epoch():
    """Validation labels are reversed, so its accuracy falls as training fits the source."""
    labels = torch.arange(64) % 2
    source = cocoa.Source(torch.eye(2)[labels], labels, labels * 0)
    settings = cocoa.Settings(encoder="plain", encoder_epochs=30, encoder_batch=16, min_steps=0)
    accuracies = []
    for validation in (None, source._replace(labels=1 - labels)):
        model = cocoa.COCOA(torch.nn.Identity(), 2, torch.eye(2), [0, 1], [0, 1], 1, "dg", settings)
        model.encoder.projector.weight.data = 1 - torch.eye(2)
        model.train_encoder(source, validation)
        accuracies.append(
            (model.project(source.inputs, model.seen).argmax(1) == labels).float().mean()
        )
    assert accuracies == [1, 0]


@pytest.mark.parametrize("train_batch_norm", [False, True])
def test_batch_norm_statistics_follow_the_setting(train_batch_norm):
    settings = cocoa.Settings(encoder="agg", min_steps=3, train_batch_norm=train_batch_norm)
    network, labels = torch.nn.BatchNorm1d(4), torch.arange(8) % 2
    model = cocoa.COCOA(network, 4, torch.eye(2), [0, 1], [0, 1], 2, "dg", settings)
    model.train_encoder(cocoa.Source(torch.randn(8, 4), labels, labels))
    assert network.num_batches_tracked == 3 * train_batch_norm


def test_published_model_trains_without_our_additions():
    settings = cocoa.PublishedSettings(gan_width=32, gan_min_steps=300, gan_batch=64)
    model, source, sample_features = create_problem(settings, "dg", 0.4, cocoa.PublishedCOCOA)
    list(cocoa.train(model, source))
    labels = torch.arange(300) % 6
    assert (model.predict(sample_features(labels, labels % 2)) == labels).float().mean() > 0.9
