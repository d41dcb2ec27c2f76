"""The metrics and losses, against hand-computed values. The other tests are in tests/."""

import math

import pytest
import torch
from pytest import approx
from torch import nn, tensor

import cocoa
import din
import metrics

MATRIX = [[80, 30, 20], [70, 90, 40], [60, 80, 100]]


def test_summaries():
    seen, unseen = (80 + 80 + 80) / 3, (25 + 40) / 2
    expected = {"LS": 80, "mS": seen, "mU": unseen, "mH": 5200 / 112.5, "BWT": (-20 - 10) / 2}
    assert metrics.summarise(MATRIX) == approx(expected)


def test_harmonic_mean_of_table_7():
    assert metrics.compute_harmonic_mean(77.26, 51.28) == approx(61.64, abs=0.005)
    assert metrics.compute_harmonic_mean(0, 0) == 0


def test_one_task_has_no_unseen_scores():
    assert metrics.summarise([[70]]) == {"LS": 70, "mS": 70, "mU": None, "mH": None, "BWT": None}


def test_means_skip_a_task_with_no_test_image():
    matrix = [[80, None, 20], [70, None, 40], [60, None, 100]]
    assert metrics.summarise(matrix) == approx(
        {"LS": 80, "mS": 230 / 3, "mU": 30, "mH": 13800 / 320, "BWT": -20}
    )


def test_known_task_limits_the_candidates():
    logits, labels = tensor([[2.0, 1, 9, 0], [2, 1, 0, 0], [0, 0, 1, 2]]), tensor([0, 1, 3])
    assert metrics.predict_within_tasks(logits, labels, [[0, 1], [2, 3]]).tolist() == [0, 0, 3]


def test_task_without_test_images_has_no_accuracy():
    row = metrics.compute_task_accuracies(tensor([0, 0, 3]), tensor([0, 1, 3]), [[0, 1], [2], [3]])
    assert row == [50, None, 100]


def test_macro_f1_averages_over_the_true_classes():
    predictions, labels = tensor([0, 0, 1, 1, 7]), tensor([0, 0, 0, 1, 1])
    assert metrics.compute_macro_f1(predictions, labels) == approx((80 + 50) / 2)


def test_per_class_accuracy_weighs_classes_equally():
    predictions, labels = tensor([0, 0, 0, 0]), tensor([0, 0, 0, 2])
    assert (
        metrics.compute_accuracy(predictions, labels),
        metrics.compute_per_class_accuracy(predictions, labels),
    ) == (75, 50)


def test_calibration_error():
    probabilities = tensor([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    assert metrics.compute_calibration_error(probabilities, tensor([0, 1, 1, 1])) == approx(
        (0.45 + 0.35) / 2
    )


def test_contrastive_loss():
    features, text = tensor([[3.0, 4.0]]), tensor([[2.0, 0.0], [0.0, 5.0]])  # cosines 0.6 and 0.8
    assert din.compute_contrastive_loss(
        features, text, tensor([0]), temperature=0.1
    ).item() == approx(math.log(1 + math.e**2))


def test_disentangling_loss():
    local, shared = tensor([[3.0, 4.0], [1.0, 0.0]]), tensor([[2.0, 0.0], [0.0, 7.0]])
    assert din.compute_disentangling_loss(local, shared).item() == approx((0.36 + 0) / 2)


def test_reversal_keeps_values_and_negates_the_gradient():
    x = tensor([1.0, -2.0], requires_grad=True)
    y = din.reverse_gradient(x, 0.5)
    y.backward(tensor([4.0, 6.0]))
    assert (y.tolist(), x.grad.tolist()) == ([1, -2], [-2, -3])


def test_adversarial_loss_gives_opposite_gradients():
    discriminator, shared = nn.Linear(2, 2, bias=False), tensor([[1.0, 1.0]], requires_grad=True)
    discriminator.weight.data = torch.eye(
        2
    )  # logits (1, 1), so the loss is log 2 and their gradient (-1/2, 1/2)
    loss = din.compute_adversarial_loss(discriminator, shared, tensor([0]), weight=0.1)
    loss.backward()
    assert loss.item() == approx(math.log(2))
    assert discriminator.weight.grad.flatten().tolist() == approx([-0.5, -0.5, 0.5, 0.5])
    assert shared.grad[0].tolist() == approx([0.05, -0.05])


@pytest.mark.parametrize("step, factor", [(0, 0.2), (5, 0.5), (10, 0)])
def test_schedule(step, factor):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    assert din.create_scheduler(optimizer, step_count=10).lr_lambdas[0](step) == approx(factor)


def test_conditional_batch_norm():
    norm = cocoa.ConditionalNorm(width=1, context_width=1)
    norm.estimator.weight.data, norm.estimator.bias.data = (
        tensor([[1.0], [10.0]]),
        tensor([0.0, 0.5]),
    )
    output = norm(tensor([[2.0], [6.0]]), tensor([[1.0], [2.0]]))  # standardised to -1 and 1
    assert output.flatten().tolist() == approx([-1 * 2 + 10.5, 1 * 3 + 20.5], abs=1e-4)


def test_hinge_loss():
    assert cocoa.compute_hinge_loss(tensor([2.0, 0.5]), tensor([-3.0, 1.0])) == approx(0.25 + 1)


def test_generator_losses():
    settings = cocoa.Settings(gan_class_weight=0.5, components=0)
    model = cocoa.COCOA(nn.Identity(), 3, torch.eye(4), range(4), range(4), 1, "dg", settings)
    real = cocoa.Batch(None, tensor([0, 1]), None)
    losses = model.compute_generator_losses(tensor([-3.0, 1.0]), torch.ones(2, 3), real)
    assert (losses["generator"].item(), losses["class"].item()) == approx((1, 0.5 * math.log(4)))


@pytest.mark.parametrize(
    "epoch, beta, same_domain", [(0, 0.1, 1), (1, 1, 1), (3, 2, 0.5), (9, 2, 0)]
)
def test_cumix_curriculum(epoch, beta, same_domain):
    assert cocoa.compute_curriculum(epoch, phase_epochs=2, max_beta=2) == approx(
        (beta, same_domain)
    )


def test_r1_penalty():
    x = torch.ones(2, 2, requires_grad=True)
    assert cocoa.compute_r1_penalty(x @ tensor([3.0, 4.0]), x).item() == 12.5


def test_appendix_b_iteration_count():
    assert cocoa.count_gan_iterations(cocoa.PAPER, 7057) == 988  # 70 epochs of batches of 500


def test_text_embedding_is_repeated_for_joined_features():
    joined, text = tensor([[1.0, 0, 0, 1]]), tensor([[1.0, 0]])
    assert din.compute_similarities(joined, text, temperature=0.1).item() == approx(5)
