"""`--adapt`: transductive correction of the logits of one site's unlabelled images."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from din_cocoa.prototypes import ScoreComponents

BLOCK_SIZE = 8192  # images adapted together, which bounds the memory
HALF_DEBIAS_CLASS_COUNT = 10  # with this many predicted classes, half of each bias is removed
NEIGHBOUR_COUNT = 10
NEIGHBOUR_WEIGHT = 0.1  # far below 1, because neighbours' errors are correlated
UNIFORMITY_RAMP = (0.7, 0.9)  # over which the class distribution comes to be treated as uniform
BALANCING_STRENGTH = 3.0
DOMINANT_EXCESS = 0.1  # a class dominates if its frequency exceeds a uniform one by this
ITERATION_COUNT = 30  # of each fixed-point iteration


def split_blocks(image_count: int, class_count: int) -> list[Tensor]:
    """Strided blocks of indices, so that each is a representative sample of the images."""
    size = min(BLOCK_SIZE, BLOCK_SIZE * 1000 // class_count)
    stride = -(-image_count // size)
    return [torch.arange(start, image_count, stride) for start in range(stride)]


def remove_bias(scores: Tensor, predictions: Tensor) -> Tensor:
    """Subtract each class's mean score on the images that are predicted as other classes."""
    weights = predictions.bincount()[predictions, None].rsqrt().repeat(1, scores.shape[1])
    weights.scatter_(1, predictions[:, None], 0)
    centred = scores - scores.mean(1, keepdim=True)
    bias = (centred * weights).sum(0) / weights.sum(0).clamp(min=1e-6)
    class_count = len(predictions.unique())
    return scores - class_count / (class_count + HALF_DEBIAS_CLASS_COUNT) * bias


def compute_uniformity(logits: Tensor) -> float:
    """The perplexity of the predicted class distribution, relative to a uniform one."""
    frequencies = logits.argmax(1).bincount() / len(logits)
    return float(torch.special.entr(frequencies).sum().exp()) / logits.shape[1]


def balance_classes(logits: Tensor) -> Tensor:
    """If the predicted classes are nearly uniform, shift their totals closer to uniform."""
    low, high = UNIFORMITY_RAMP
    strength = BALANCING_STRENGTH * min((compute_uniformity(logits) - low) / (high - low), 1)
    if strength <= 0:
        return logits
    shift = torch.zeros_like(logits[0])
    for _ in range(ITERATION_COUNT):
        excess = ((logits + shift).softmax(1).mean(0) * len(shift)).clamp(min=0.01).log()
        shift = (shift - excess) * strength / (1 + strength)
    return logits + shift


def compute_neighbour_logits(logits: Tensor, views: Sequence[Tensor]) -> Tensor:
    """Messages from mutual nearest neighbours, weighted by each rank's same-class probability."""
    units = [F.normalize(view.to(logits), dim=1) for view in views]
    features = torch.cat([F.normalize(view - view.mean(0), dim=1) for view in units], 1)
    cosines, neighbours = (features @ features.T).fill_diagonal_(-torch.inf).topk(NEIGHBOUR_COUNT)
    is_mutual = cosines >= cosines[:, -1][neighbours] - 1e-6  # [N, K]

    probabilities = logits.softmax(1)
    ratios = probabilities / ((probabilities.mean(0) + 1 / logits.shape[1]) / 2)  # to the prior
    agreement = torch.stack([(ratios[k] * probabilities).sum(1) for k in neighbours.T], 1)  # [N, K]
    same_class = torch.full_like(agreement[0], 0.5)  # [K]
    for _ in range(ITERATION_COUNT):  # expectation-maximization
        posterior = same_class * agreement / (same_class * agreement + 1 - same_class)
        same_class = posterior.mean(0).clamp(max=0.95)

    total = torch.zeros_like(logits)
    for k in range(NEIGHBOUR_COUNT):
        message = (same_class[k] * ratios[neighbours[:, k]] + 1 - same_class[k]).log()
        total += message.where(is_mutual[:, k, None], 0)
    return total


def adapt_logits(
    compute_logits: Callable[[ScoreComponents, Tensor | None], Tensor],
    components: ScoreComponents,
    din_logits: Tensor | None,
    views: Sequence[Tensor],
) -> Tensor:
    """Logits for one block of images. Neighbours are found in the views after CLIP's own."""
    logits = plain_logits = compute_logits(components, din_logits)
    for _ in range(2):
        predictions = logits.argmax(1)
        similarities = components.prototype_similarities.unbind(2)
        debiased = components._replace(
            text_logits=remove_bias(components.text_logits, predictions),
            prototype_similarities=torch.stack(
                [remove_bias(view, predictions) for view in similarities], 2
            ),
        )
        debiased_din = None if din_logits is None else remove_bias(din_logits, predictions)
        logits = compute_logits(debiased, debiased_din)
    if logits.argmax(1).bincount().max() / len(logits) > 1 / logits.shape[1] + DOMINANT_EXCESS:
        # A class that still dominates is common, and its misclassified images only resemble a bias.
        return plain_logits
    logits = balance_classes(logits)
    if len(logits) <= 2 * NEIGHBOUR_COUNT:
        return logits
    neighbour_logits = compute_neighbour_logits(logits, views[1:] or views)
    return balance_classes(logits + NEIGHBOUR_WEIGHT * neighbour_logits)
