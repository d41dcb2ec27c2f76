"""DIN+, our read-out for images that come with no task id. It trains no network.

An image has one or more views: its CLIP feature first, then any other features. A seen class is
scored by its name and by its prototype in each view. The weights of these scores, and a gate
between seen and unseen classes, are fitted by cross-validation.

>>> import torch, prototypes
>>> text = torch.eye(3, 8)  # unit text embeddings of three classes; the last has no images
>>> readout = prototypes.Prototypes(classes=3, widths=[8])
>>> readout.add([torch.eye(8)[[4, 4, 5, 5]]], labels=torch.tensor([0, 0, 1, 1]))
>>> readout.logits([torch.eye(8)[[5, 4, 2]]], text).argmax(1)
tensor([1, 0, 2])
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Tuned constants
SHRINKAGE = 0.3  # added to a covariance's diagonal before whitening, in mean eigenvalues
PRIOR_WEIGHT = 20.0  # prior weight of the prototypes' cosines, relative to CLIP's logits
PRIOR_PRECISION = 2.0  # of the Gaussian priors, in held-out images
DUPLICATE_DISTANCE = 0.1  # squared distance of near-duplicates, relative to the mean
GATE_SCALE = 0.5  # shrinks the fitted gate: new domains differ more than held-out images do
GATE_OFFSET = 0.5  # logits in favour of unseen classes, which have no prototype

SCALE = 100  # from cosines to logits, as in CLIP
MASKED_LOGIT = -1e4
FOLD_COUNT = 5
CHUNK_SIZE = 2048  # images processed at once, and the size of the held-out sample
BLOCK_WIDTH = 256


def compute_masked_max(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, MASKED_LOGIT).amax(1, keepdim=True)


def align_max_logits(logits: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Shift each row of `logits` so that its maximum within `mask` equals `reference`'s."""
    return logits - compute_masked_max(logits, mask) + compute_masked_max(reference, mask)


def compute_zero_shot_logits(features: Tensor, text: Tensor, scale: float = SCALE) -> Tensor:
    """CLIP's logits [N, C], from image features [N, D] and unit text embeddings [C, D]."""
    return scale * F.normalize(features.to(text), dim=1) @ text.T


class Moments(nn.Module):
    """Each class's count and feature sum, and the sum of all outer products."""

    def __init__(self, classes: int, width: int, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.counts = nn.Buffer(torch.zeros(classes, dtype=dtype))
        self.sums = nn.Buffer(torch.zeros(classes, width, dtype=dtype))
        self.products = nn.Buffer(torch.zeros(width, width, dtype=dtype))

    def add(self, features: Tensor, labels: Tensor, weights: Tensor) -> None:
        features, weights = features.to(self.sums), weights.to(self.sums)
        weighted = features * weights[:, None]
        self.counts.index_add_(0, labels, weights)
        self.sums.index_add_(0, labels, weighted)
        for start in range(0, features.shape[1], BLOCK_WIDTH):  # symmetric: compute one triangle
            stop = start + BLOCK_WIDTH
            self.products[start:, start:stop].addmm_(weighted[:, start:].T, features[:, start:stop])
            self.products[start:stop, stop:] = self.products[stop:, start:stop].T

    @property
    def seen(self) -> Tensor:
        return self.counts > 0.5  # subtraction leaves rounding errors

    def means(self) -> Tensor:
        return self.sums[self.seen] / self.counts[self.seen, None]


class View(nn.Module):
    """One view's prototypes. Whitening suppresses what varies most, such as light and style."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(width))
        self.variance = nn.Buffer(torch.ones(()))
        self.cholesky_factor = nn.Buffer(torch.eye(width))
        self.prototypes: Tensor = nn.Buffer(torch.zeros(classes, width))  # zero if unseen

    def fit(self, moments: Moments) -> None:
        self.centre[:] = moments.means().mean(0)
        mean = moments.sums.sum(0) / moments.counts.sum()
        covariance = (moments.products / moments.counts.sum()).addr_(mean, -mean)
        covariance.addr_(mean - self.centre, mean - self.centre)  # now about the centre
        self.variance.copy_(covariance.trace().clamp(min=1e-3))
        covariance.diagonal().add_(SHRINKAGE * self.variance / len(covariance))
        self.cholesky_factor = torch.linalg.cholesky(covariance)
        self.prototypes[moments.seen] = self.whiten(moments.means())

    def whiten(self, features: Tensor) -> Tensor:
        centred = (features - self.centre).T
        whitened = torch.linalg.solve_triangular(self.cholesky_factor, centred, upper=False)
        return F.normalize(whitened.T, dim=1)

    def compute_typicality(self, features: Tensor) -> Tensor:
        """1 within the variance of the training images, and decaying to 0 beyond it."""
        squared_distances = (features - self.centre).square().sum(1, keepdim=True)
        return self.variance / squared_distances.maximum(self.variance)


class ScoreComponents(NamedTuple):
    text_logits: Tensor  # [N, C]
    prototype_similarities: Tensor  # [N, C, V], each view's cosines times its typicality
    typicality: Tensor  # [N, 1]
    seen: Tensor  # [N, C]

    def select_classes(self, labels: Tensor | slice) -> "ScoreComponents":
        logits, cosines, typicality, seen = self
        return ScoreComponents(logits[:, labels], cosines[:, labels], typicality, seen[:, labels])

    def compute_seen_logits(self, log_weights: Tensor) -> Tensor:
        """Logits among the seen classes. For an atypical image they tend to CLIP's."""
        text_weight = (log_weights[0] * self.typicality).exp()
        return text_weight * self.text_logits + self.prototype_similarities @ log_weights[1:].exp()

    def compute_logits(self, log_weights: Tensor, gate: Tensor) -> Tensor:
        """The top seen logit is aligned with CLIP's, then shifted by the nearest prototype."""
        slope, offset = gate
        similarities = self.prototype_similarities @ log_weights[1:].softmax(0)
        nearest = compute_masked_max(similarities, self.seen).clamp(min=-1)
        shift = slope * PRIOR_WEIGHT * nearest + offset * self.typicality
        logits = self.compute_seen_logits(log_weights)
        logits = align_max_logits(logits, self.text_logits, self.seen)
        return torch.where(self.seen, logits + shift, self.text_logits)


class FittedReadout(nn.Module):
    def __init__(self, classes: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.views = cast(list[View], nn.ModuleList(View(classes, width) for width in widths))
        self.seen: Tensor = nn.Buffer(torch.zeros(classes, dtype=torch.bool))
        self.log_weights = nn.Buffer(torch.zeros(1 + len(widths)))  # the text's, then each view's
        self.gate = nn.Buffer(torch.zeros(2))  # at zero, CLIP chooses between seen and unseen

    def compute_components(self, views: Sequence[Tensor], text: Tensor) -> ScoreComponents:
        pairs = list(zip(self.views, (F.normalize(x.to(text), dim=1) for x in views), strict=True))
        cosines = torch.stack([view.whiten(x) @ view.prototypes.T for view, x in pairs], 2)
        typicality = torch.stack([view.compute_typicality(x) for view, x in pairs], 2)  # [N, 1, V]
        text_logits = compute_zero_shot_logits(views[0], text)
        seen = self.seen.expand_as(text_logits)
        return ScoreComponents(text_logits, cosines * typicality, typicality.mean(2), seen)

    def logits(self, views: Sequence[Tensor], text: Tensor) -> Tensor:
        chunks = zip(*(view.split(CHUNK_SIZE) for view in views), strict=True)
        parts = (self.compute_components(chunk, text) for chunk in chunks)
        return torch.cat([part.compute_logits(self.log_weights, self.gate) for part in parts])


def quantize_views(views: Sequence[Tensor]) -> Tensor:
    """[N, sum of widths] in int8. Only a view's direction matters, so its maximum becomes 127."""
    scaled = (127 * F.normalize(view.float(), math.inf, dim=1) for view in views)
    return torch.cat([view.round_().to(torch.int8) for view in scaled], 1)


def dequantize_views(features: Tensor, widths: Sequence[int]) -> list[Tensor]:
    return [F.normalize(view.float(), dim=1) for view in features.split(list(widths), 1)]


class Prototypes(nn.Module):
    """The training images, at one byte for each feature. The read-out is derived from them."""

    def __init__(self, classes: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.classes = classes
        self.widths = list(widths)
        self.features: Tensor = nn.Buffer(torch.zeros(0, sum(widths), dtype=torch.int8))
        self.labels: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        self.sites: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.long))
        view_weights = [PRIOR_WEIGHT / len(widths)] * len(widths)
        self.prior: Tensor = nn.Buffer(torch.tensor([1.0, *view_weights]).log())

    def add(self, views: Sequence[Tensor], labels: Tensor, sites: Tensor | None = None) -> None:
        """Images of one site are held out together. Those of site -1 are never held out."""
        sites = torch.zeros_like(labels) if sites is None else sites
        self.labels = torch.cat([self.labels, labels.to(self.labels)])
        self.sites = torch.cat([self.sites, sites.to(self.sites)])
        self.features = torch.cat([self.features, quantize_views(views).to(self.features)])

    def get_views(self, indices: Tensor) -> list[Tensor]:
        return dequantize_views(self.features[indices], self.widths)

    def compute_mean_squared_distance(self) -> float:
        sample = self.features[:: 1 + len(self.features) // CHUNK_SIZE]
        sample = torch.cat(dequantize_views(sample, self.widths), 1)
        return float(2 * (sample - sample.mean(0)).square().sum(1).mean())

    def logits(self, views: Sequence[Tensor], text: Tensor) -> Tensor:
        """To score many batches, call `fit` once and use its result."""
        return fit(Folds(self, text)).logits(views, text)


# Cross-validation


def group_duplicates(images: Prototypes, events: Tensor) -> Tensor:
    """For each image, the first of its class that near-duplicates or events connect it to."""
    labels = images.labels.cpu()
    indices = torch.arange(len(labels))
    groups = indices.clone()
    max_distance = DUPLICATE_DISTANCE * images.compute_mean_squared_distance() + 1e-4
    for label in labels.unique():
        for members in indices[labels == label].split(CHUNK_SIZE):
            features = torch.cat(images.get_views(members), 1)
            edges = torch.cdist(features, features).square().cpu() <= max_distance
            edges |= events[members, None] == events[members]
            _, components = scipy.sparse.csgraph.connected_components(edges.numpy())
            groups[members] = members[np.unique(components, return_index=True)[1][components]]
    return groups


def assign_folds(labels: Tensor, sites: Tensor, groups: Tensor) -> Tensor:
    """Each image's fold: by site or, where a class has only one, by runs of consecutive groups."""
    sites = sites[groups]
    ordered_sites = dict.fromkeys(sites[labels.argsort(stable=True)].tolist())
    ranks = {site: rank for rank, site in enumerate(ordered_sites)}
    folds = torch.tensor([ranks[site] % FOLD_COUNT for site in sites.tolist()], dtype=torch.long)
    for label in labels.unique():
        members = (labels == label) & (sites >= 0)
        if len(folds[members].unique()) == 1:
            distinct_groups, group_indices = groups[members].unique(return_inverse=True)
            folds[members] = group_indices * FOLD_COUNT // len(distinct_groups)
    return folds.where(sites >= 0, -1)


class Folds:
    """A partition of the images in which no site, event or near-duplicate spans two folds."""

    def __init__(self, images: Prototypes, text: Tensor, events: Tensor | None = None) -> None:
        self.images = images
        self.text = text
        self.labels = images.labels.cpu()
        self.classes, self.targets = self.labels.unique(return_inverse=True)  # the seen classes
        events = torch.arange(len(self.labels)) if events is None else events
        self.groups = groups = group_duplicates(images, events)
        self.weights = 1 / groups.bincount()[groups]  # a group counts as one image
        self.folds = assign_folds(self.labels, images.sites.cpu(), groups)
        self.thirds = [self.sum_moments(self.targets % 3 == third) for third in range(3)]

    def sum_moments(self, mask: Tensor) -> list[Moments]:
        images, device = self.images, self.text.device
        moments = [Moments(images.classes, w, torch.float32).to(device) for w in images.widths]
        for indices in mask.nonzero()[:, 0].split(CHUNK_SIZE):
            for total, view in zip(moments, images.get_views(indices), strict=True):
                total.add(view, images.labels[indices], self.weights[indices])
        return moments

    def fit_views(self, added: list[list[Moments]], removed: list[list[Moments]]) -> FittedReadout:
        """The prototypes of the images in `added` but not in `removed`, with the prior weights."""
        fitted = FittedReadout(self.images.classes, self.images.widths).to(self.text.device)
        fitted.log_weights[:] = self.images.prior
        for index, view in enumerate(fitted.views):
            total = deepcopy(added[0][index])
            for position, moments in enumerate(added[1:] + removed, 1):
                for buffer, term in zip(total.buffers(), moments[index].buffers(), strict=True):
                    buffer.add_(term, alpha=1 if position < len(added) else -1)
            fitted.seen = total.seen
            if fitted.seen.any():
                view.fit(total)
        return fitted

    @cached_property
    def held_out_scores(self) -> tuple[ScoreComponents, ScoreComponents, Tensor]:
        """A sample's scores without its fold; also without a third of the classes; its indices."""
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        samples: list[Tensor] = []
        all_seen, third_unseen = [], []

        def score_sample(fitted: FittedReadout) -> ScoreComponents:
            components = fitted.compute_components(self.images.get_views(samples[-1]), self.text)
            return components.select_classes(self.classes)

        for fold in self.folds[self.folds >= 0].unique().tolist():
            in_fold, in_third = self.folds == fold, self.targets % 3 == fold % 3
            samples.append((in_fold & (order < CHUNK_SIZE)).nonzero()[:, 0])
            removed = [self.sum_moments(in_fold & ~in_third)]
            other_thirds = [self.thirds[third] for third in range(3) if third != fold % 3]
            third_unseen.append(score_sample(self.fit_views(other_thirds, removed)))
            removed.append(self.sum_moments(in_fold & in_third))
            all_seen.append(score_sample(self.fit_views(self.thirds, removed)))
        return (
            concatenate_components(all_seen),
            concatenate_components(third_unseen),
            torch.cat(samples),
        )


def concatenate_components(parts: list[ScoreComponents]) -> ScoreComponents:
    return ScoreComponents(*map(torch.cat, zip(*parts, strict=True)))


def fit_map_estimate(
    compute_logits: Callable[[Tensor], Tensor], targets: Tensor, weights: Tensor, prior: Tensor
) -> Tensor:
    """The parameters that minimize the weighted cross-entropy, under a Gaussian prior."""

    @torch.enable_grad()
    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values).to(prior).requires_grad_()
        losses = F.cross_entropy(compute_logits(parameters), targets, reduction="none")
        loss = losses @ weights + PRIOR_PRECISION * (parameters - prior).square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, parameters)[0].cpu().double().numpy()

    start = prior.tolist()
    bounds = [(value - 10, value + 10) for value in start]  # exp() must not overflow
    result = scipy.optimize.minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds)
    return torch.tensor(result.x).to(prior)


def fit(folds: Folds) -> FittedReadout:
    if len(folds.classes) < 2 or (folds.folds < 0).all():
        return folds.fit_views(folds.thirds, [])
    all_seen, third_unseen, indices = folds.held_out_scores
    targets, weights = (x[indices].to(folds.text.device) for x in (folds.targets, folds.weights))
    # An image whose whole class was held out with it still informs the weight of the text.
    text_logits, similarities, typicality, seen = all_seen
    has_prototype = seen.gather(1, targets[:, None])  # [N, 1]
    similarities, seen = similarities * has_prototype[..., None], seen | ~has_prototype
    all_seen = ScoreComponents(text_logits, similarities, typicality.where(has_prototype, 1), seen)

    def compute_logits(log_weights: Tensor) -> Tensor:
        return all_seen.compute_seen_logits(log_weights).where(seen, MASKED_LOGIT)

    fitted = folds.fit_views(folds.thirds, [])
    fitted.log_weights[:] = fit_map_estimate(compute_logits, targets, weights, folds.images.prior)
    if len(folds.classes) >= 3 and third_unseen.seen.any():
        gated_logits = partial(third_unseen.compute_logits, fitted.log_weights)
        fitted.gate[:] = GATE_SCALE * fit_map_estimate(gated_logits, targets, weights, fitted.gate)
        fitted.gate[1] -= GATE_OFFSET
    return fitted
