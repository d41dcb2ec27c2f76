"""The read-out, on synthetic features whose structure is known."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from din_cocoa import metrics, prototypes
from din_cocoa.algorithms import readout


def create_clusters(class_count, width=32):
    """Unit text embeddings that barely predict their classes, and a sampler of images."""
    means = F.normalize(torch.randn(class_count, width), dim=1)

    def sample_images(counts, shift=0):
        labels = torch.arange(class_count).repeat_interleave(torch.tensor(counts))
        noise = 0.15 * torch.randn(len(labels), width)
        return F.normalize(means[labels] + noise + shift, dim=1), labels

    text = 0.1 * means + 0.02 * torch.randn_like(means) + torch.randn(width)
    return F.normalize(text, dim=1), sample_images


def create_folds(views, labels, text, sites=None):
    images = prototypes.Prototypes(len(text), [view.shape[1] for view in views])
    images.add(views, labels, sites)
    return prototypes.Folds(images, text)


def fit_readout(*arguments):
    return prototypes.fit(create_folds(*arguments))


def create_scorer(counts):
    text, sample_images = create_clusters(len(counts))
    features, labels = sample_images(counts)
    fitted = fit_readout([features], labels, text)

    def compute_accuracy(counts, shift=0, adapt=False):
        torch.manual_seed(1)
        features, labels = sample_images(counts, shift)
        ((_, _, logits),) = readout.compute_logit_blocks(fitted, [features], text, adapt=adapt)
        return metrics.compute_accuracy(logits.argmax(1), labels)

    return compute_accuracy


def test_moments_equal_their_definition():
    features, weights, labels = (
        torch.randn(9, 600).double(),
        torch.rand(9).double(),
        torch.arange(9) % 2,
    )
    moments = prototypes.Moments(3, 600)
    for indices in torch.arange(9).split(5):
        moments.add(features[indices], labels[indices], weights[indices])
    torch.testing.assert_close(moments.products, features.T @ weights.diag() @ features)
    torch.testing.assert_close(
        moments.means()[1], weights[1::2] @ features[1::2] / weights[1::2].sum()
    )


def test_held_out_scores_equal_those_of_a_fit_on_the_other_images():
    text, labels = F.normalize(torch.randn(4, 16), dim=1), torch.arange(80) % 4
    features = torch.randn(4, 16)[labels] + 2 * torch.randn(80, 16)
    folds = create_folds([features], labels, text, torch.arange(80) // 16)
    all_seen, third_unseen, indices = folds.held_out_scores
    in_fold = folds.folds == 4
    for components, kept in [(all_seen, ~in_fold), (third_unseen, ~in_fold & (labels != 1))]:
        fitted = fit_readout([features[kept]], labels[kept], text)
        expected = fitted.compute_components(folds.images.get_views(in_fold), text)
        actual = [field[in_fold[indices]] for field in components]
        torch.testing.assert_close(actual, list(expected), atol=1e-4, rtol=0)


def test_rare_classes_are_not_dominated():
    assert create_scorer([300, 3] * 5)([0, 50] * 5) > 90


def test_adaptation_helps_balanced_classes_and_does_not_harm_skewed_ones():
    compute_accuracy, shift = create_scorer([30] * 12), 0.35 * torch.randn(32)
    assert compute_accuracy([20] * 12, shift, adapt=True) > compute_accuracy([20] * 12, shift) + 7
    for counts in ([140] + [12] * 5 + [0] * 6, [3, 1, 1] + [0] * 9, [5] * 11 + [128]):
        for scale in (1 / 3, 1):
            plain = compute_accuracy(counts, scale * shift)
            assert compute_accuracy(counts, scale * shift, adapt=True) >= plain - 1


def test_uninformative_views_and_names_get_small_weights():
    features, labels = create_clusters(8)[1]([40] * 8)
    views, text = [features, torch.randn(320, 32)], F.normalize(torch.randn(8, 32), dim=1)
    text_weight, informative, uninformative = fit_readout(views, labels, text).log_weights.exp()
    assert text_weight < 0.5 and informative > 5 * uninformative


def test_a_view_that_only_identifies_the_site_gets_a_small_weight():
    text, sites = F.normalize(torch.randn(6, 64), dim=1), torch.arange(360) // 20
    labels = sites % 6
    backgrounds = torch.randn(18, 64)[sites] + torch.randn(360, 64)
    views = [text[labels] + torch.randn(360, 64) / 3, backgrounds]
    by_site = fit_readout(views, labels, text, sites)
    shuffled = fit_readout(views, labels, text, torch.arange(360) % 5)
    assert by_site.log_weights[2].exp() < shuffled.log_weights[2].exp() / 3


def test_near_duplicates_count_once_and_share_a_fold():
    originals = torch.arange(120) // 20
    features = torch.randn(6, 32)[originals] + torch.randn(120, 32) / 20
    folds = create_folds([features], originals // 3, torch.eye(2, 32))
    assert folds.groups.tolist() == (20 * originals).tolist()
    assert folds.weights.sum() == pytest.approx(6)
    assert all(len(folds.folds[originals == index].unique()) == 1 for index in range(6))


def test_probabilities_are_calibrated_where_classes_overlap():
    means, text = torch.randn(8, 32) / 4, F.normalize(torch.randn(8, 32), dim=1)
    labels = torch.arange(1600) % 8
    train, test = (means[labels] + torch.randn(1600, 32) for _ in range(2))
    probabilities = fit_readout([train], labels, text).logits([test], text).softmax(1)
    assert metrics.compute_accuracy(probabilities.argmax(1), labels) < 60
    assert metrics.compute_calibration_error(probabilities, labels) < 0.06


@settings(max_examples=20)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.integers(0, 99))
def test_few_images_give_finite_logits_and_leave_unseen_classes_to_clip(labels, seed):
    torch.manual_seed(seed)
    text, features = F.normalize(torch.randn(6, 8), dim=1), torch.randn(len(labels), 8)
    logits = fit_readout([features], torch.tensor(labels), text).logits([features], text)
    assert logits.isfinite().all()
    expected = 100 * F.normalize(features, dim=1) @ text[5]
    torch.testing.assert_close(logits[:, 5], expected, atol=1e-3, rtol=0)
