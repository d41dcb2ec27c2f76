"""The continual baselines that read frozen features."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from din_cocoa import cocoa, din, prototypes
from din_cocoa.interface import Examples, Method
from din_cocoa.learners import CHUNK_SIZE, Learner

HIDDEN_WIDTH = 1024  # this and the numbers below are the authors'
CNZSL_SCALE = 25
NOISE_WIDTH = 128
SCALE = 10
MAX_REPLAYED = 300
BAND_WEIGHT = 20
BAND_WIDTH = 0.01
BAND_CLASSES = 3
MEMORY_SIZE = 5000
HALLUCINATED_COUNT = 64
HALLUCINATED_RATIOS = (0.2, 0.8)
WALK_STEPS = 3
WALK_DECAY = 0.7
RANDOM_FEATURES = 4096
LOGISTIC_IMAGES = 256  # stored per class, as many as DIN+ keeps
LOGISTIC_STEPS = 100


class Frozen(Method):
    """It has no row of its own, as every run scores frozen CLIP."""

    accepts_any_vectors = True


# Methods that map class vectors to features


@dataclass(frozen=True)
class NetSettings:
    epochs: Annotated[int, "passes over each task's images"] = 1
    min_steps: Annotated[int, "the minimum number of steps per task"] = 20
    batch_size: Annotated[int, "images per step", 1] = 128
    lr: Annotated[float, "the learning rate"] = 5e-4
    seed: int = 0


@dataclass(frozen=True)
class NormSettings(NetSettings):
    class_norm: Annotated[bool, "CNZSL's class normalisation"] = True


def create_mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.LeakyReLU())]
    return nn.Sequential(*layers[:-1])  # CLIP's features are signed, so no activation comes last


def scale_to_unit_variance(vectors: Tensor) -> Tensor:
    return vectors * math.sqrt(vectors.shape[1])


class CNZSL(Learner):
    """Skorokhodov and Elhoseiny, 2021: an MLP on class vectors, standardised across classes."""

    fast = NormSettings(min_steps=15, batch_size=256)
    paper = NormSettings(epochs=50, min_steps=15, batch_size=512)
    accepts_any_vectors = True

    def prepare(self) -> None:
        def create_norm() -> nn.Module:
            return (
                nn.BatchNorm1d(HIDDEN_WIDTH, affine=False)
                if self.settings.class_norm
                else nn.Identity()
            )

        hidden = create_mlp(self.vectors.shape[1], HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.network = nn.Sequential(
            hidden, create_norm(), nn.ReLU(), create_norm(), nn.Linear(HIDDEN_WIDTH, self.width)
        )

    def score(self, features: Tensor) -> Tensor:
        vectors = self.vectors[self.seen] if self.training else self.vectors
        return din.compute_similarities(
            features, self.network(scale_to_unit_variance(vectors)), 1 / CNZSL_SCALE
        )

    def learn(self, task: Examples) -> None:
        if self.seen.sum() < 2:
            return
        optimizer = torch.optim.Adam(self.parameters(), self.settings.lr, fused=True)
        batches = self.shuffle_batches(len(task.labels))
        for step in self.runtime.track("networks", len(batches)):
            indices = batches[step]
            targets = self.encode_labels(task.labels[indices])
            loss = F.cross_entropy(self.score(task.features[indices]), targets)
            self.runtime.step({"class": loss}, len(indices), optimizer)


class BDCZSL(Learner):
    """Kuchibhotla et al., 2022: G makes features and D prototypes, and replay is generated."""

    fast = NetSettings(min_steps=150, lr=1.5e-3)
    paper = NetSettings(epochs=25, min_steps=150, batch_size=256, lr=5e-3)
    accepts_any_vectors = True

    def prepare(self) -> None:
        self.generator = create_mlp(NOISE_WIDTH + self.vectors.shape[1], HIDDEN_WIDTH, self.width)
        self.discriminator = create_mlp(self.vectors.shape[1], HIDDEN_WIDTH, self.width)
        self.means = nn.Buffer(torch.zeros(len(self.vectors), self.width))

    def compute_prototypes(self, vectors: Tensor) -> Tensor:
        return F.normalize(self.discriminator(scale_to_unit_variance(vectors)), dim=1)

    def generate(self, vectors: Tensor) -> Tensor:
        noise = torch.randn(len(vectors), NOISE_WIDTH, device=vectors.device)
        return F.normalize(
            self.generator(torch.cat([noise, scale_to_unit_variance(vectors)], 1)), dim=1
        )

    def score(self, features: Tensor) -> Tensor:
        return SCALE * features @ self.compute_prototypes(self.vectors).T

    def get_seen_means(self) -> Tensor:
        return F.normalize(self.means[self.seen], dim=1)

    def get_replay(self, task: Examples) -> tuple[Tensor, Tensor]:
        """Generated features of the earlier classes, as many of each as a new class has."""
        old_classes = self.seen.index_fill(0, task.labels, False).nonzero()[:, 0]
        per_class = len(task.labels) // len(task.labels.unique())
        labels = old_classes.repeat(min(MAX_REPLAYED, per_class))
        return self.generate(self.vectors[labels]), labels

    def compute_semantic_loss(self, fake: Tensor, targets: Tensor, prototypes: Tensor) -> Tensor:
        """The band loss: a class's cosines to its nearest stay close to their vectors' cosines."""
        vectors = self.vectors[self.seen]
        expected, nearest = (targets @ vectors @ vectors.T).topk(
            min(1 + BAND_CLASSES, len(vectors))
        )
        cosines = (fake @ self.get_seen_means().T).gather(1, nearest)
        excess = ((cosines - expected)[:, 1:].abs() - BAND_WIDTH).relu()
        return BAND_WEIGHT * excess.square().sum(1).mean()

    def compute_discriminator_loss(
        self, real: Tensor, fake: Tensor, targets: Tensor, prototypes: Tensor
    ) -> Tensor:
        adversarial = ((fake - real) * (targets @ prototypes)).sum(1).mean()
        classes = F.cross_entropy(SCALE * real @ prototypes.T, targets)
        return adversarial + (classes + (prototypes - self.get_seen_means()).square().sum(1).mean())

    def compute_generator_loss(self, fake: Tensor, targets: Tensor, prototypes: Tensor) -> Tensor:
        loss = F.cross_entropy(SCALE * fake @ prototypes.T, targets)
        loss = loss - (fake * (targets @ prototypes)).sum(1).mean()
        counts = targets.sum(0)[:, None]
        differences = targets.T @ fake / counts.clamp(min=1) - self.get_seen_means()
        loss += (differences.square() * counts).sum() / len(fake)
        return loss + self.compute_semantic_loss(fake, targets, prototypes)

    def learn(self, task: Examples) -> None:
        for label in task.labels.unique():
            self.means[label] = task.features[task.labels == label].mean(0)
        with torch.no_grad():
            old, old_labels = self.get_replay(task)
        features = torch.cat([task.features, old])
        labels = torch.cat([task.labels, old_labels])
        generator_optimizer = torch.optim.Adam(
            self.generator.parameters(), self.settings.lr, fused=True
        )
        discriminator_optimizer = torch.optim.Adam(
            self.discriminator.parameters(), self.settings.lr, fused=True
        )
        batches = self.shuffle_batches(len(labels))
        for step in self.runtime.track("networks", len(batches)):
            indices = batches[step]
            targets = self.encode_labels(labels[indices])
            fake = self.generate(self.vectors[labels[indices]])
            prototypes = self.compute_prototypes(self.vectors[self.seen])
            loss = self.compute_discriminator_loss(
                features[indices], fake.detach(), targets, prototypes
            )
            losses = cocoa.step_optimizer(discriminator_optimizer, {"discriminator": loss})
            loss = self.compute_generator_loss(fake, targets, prototypes.detach())
            losses |= cocoa.step_optimizer(generator_optimizer, {"generator": loss})
            self.runtime.log(losses, len(indices), self.settings.lr)


class IGCZSL(BDCZSL):
    """Zhang et al., 2023: real replay, and hallucinated classes kept apart by a random walk."""

    fast = NetSettings(min_steps=60)
    paper = NetSettings(epochs=25, min_steps=60, batch_size=256, lr=5e-3)

    def prepare(self) -> None:
        super().prepare()
        self.memory = nn.Buffer(torch.zeros(MEMORY_SIZE, self.width))
        self.memory_labels = nn.Buffer(torch.full((MEMORY_SIZE,), -1))

    def get_replay(self, task: Examples) -> tuple[Tensor, Tensor]:
        """The stored features. The buffer is then divided among all seen classes."""
        old = self.memory[self.memory_labels >= 0]
        old_labels = self.memory_labels[self.memory_labels >= 0]
        features = torch.cat([old, task.features])
        labels = torch.cat([old_labels, task.labels])
        order = torch.randperm(len(labels)).to(labels.device)
        per_class = max(1, MEMORY_SIZE // int(self.seen.sum()))
        kept = torch.cat([order[labels[order] == label][:per_class] for label in labels.unique()])
        kept = kept[:MEMORY_SIZE]
        self.memory_labels[:] = -1
        self.memory_labels[: len(kept)] = labels[kept]
        self.memory[: len(kept)] = features[kept]
        return old, old_labels

    def compute_semantic_loss(self, fake: Tensor, targets: Tensor, prototypes: Tensor) -> Tensor:
        vectors = self.vectors[self.seen]
        means = self.get_seen_means()
        first, second = vectors[torch.randint(len(vectors), (2, HALLUCINATED_COUNT))]
        low, high = HALLUCINATED_RATIOS
        ratios = low + (high - low) * torch.rand(HALLUCINATED_COUNT, 1, device=fake.device)
        hallucinated = self.generate(first.lerp(second, ratios))
        loss = (
            -(SCALE * hallucinated @ prototypes.T).log_softmax(1).mean()
        )  # toward a uniform prediction

        walk = (SCALE * means @ hallucinated.T).softmax(1)
        returns = (SCALE * hallucinated @ means.T).softmax(1)
        diagonal_mask = 1e4 * torch.eye(HALLUCINATED_COUNT, device=fake.device)
        transitions = (SCALE * hallucinated @ hallucinated.T - diagonal_mask).softmax(1)
        loss = loss - walk.mean(0).log().mean()  # every hallucinated feature should be visited
        for step in range(WALK_STEPS):
            loss = loss - WALK_DECAY**step * (walk @ returns).log().mean()
            walk = walk @ transitions
        return loss


# Classifiers beside CLIP's text


@dataclass(frozen=True)
class BlendSettings:
    blend: Annotated[float, "the weight of the classifier's scores beside CLIP's"]
    ridge: Annotated[float, "its regulariser", 1e-9]
    seed: int = 0


def gate_with_zero_shot(scores: Tensor, zero_shot: Tensor, seen: Tensor) -> Tensor:
    """`scores` rank the seen classes, and CLIP decides between their best and the unseen ones."""
    return torch.where(seen, prototypes.align_max_logits(scores, zero_shot, seen), zero_shot)


class GDA(Learner):
    """Wang et al., 2024: a Gaussian classifier with one covariance, added to CLIP's logits."""

    fast = BlendSettings(blend=0.3, ridge=3.0)

    def prepare(self) -> None:
        self.moments = prototypes.Moments(len(self.vectors), self.width)

    def learn(self, task: Examples) -> None:
        features = task.features.double()
        self.moments.add(features, task.labels, torch.ones_like(features[:, 0]))

    def score(self, features: Tensor) -> Tensor:
        logits = super().score(features)
        if self.seen.any():
            means = self.moments.means()
            scatter = self.moments.products - self.moments.sums[self.seen].T @ means
            variance = scatter.trace() / self.moments.counts.sum()
            scatter.diagonal().add_(self.settings.ridge * (variance + 1e-6))
            weights = self.width * torch.linalg.solve(scatter, means.T)  # their estimate
            scores = (features.double() @ weights - (means.T * weights).sum(0) / 2).float()
            # GDA has no unseen classes. Shifted to a maximum of 0, it does not suppress them.
            logits[:, self.seen] += self.settings.blend * (scores - scores.amax(1, keepdim=True))
        return logits


class RAIL(Learner):
    """Xu et al., 2024: ridge regression on random ReLU features, where CLIP picks a seen class."""

    fast = BlendSettings(blend=3.0, ridge=0.03)

    def prepare(self) -> None:
        size = RANDOM_FEATURES
        self.expansion = nn.Buffer(torch.randn(self.width, size) / math.sqrt(size))
        self.gram = nn.Buffer(torch.zeros(size, size))
        self.sums = nn.Buffer(torch.zeros(len(self.vectors), size))
        self.weights = nn.Buffer(torch.zeros(size, len(self.vectors)))

    def learn(self, task: Examples) -> None:
        for indices in torch.arange(len(task.labels)).split(CHUNK_SIZE):
            hidden = (task.features[indices] @ self.expansion).relu()
            self.gram.addmm_(hidden.T, hidden)  # equivalent to their recursion
            self.sums.index_add_(0, task.labels[indices], hidden)
        regularised = self.gram.clone()
        regularised.diagonal().add_(self.settings.ridge)
        self.weights[:] = torch.linalg.solve(regularised, self.sums.T)

    def score(self, features: Tensor) -> Tensor:
        zero_shot = super().score(features)
        fitted = (features @ self.expansion).relu() @ self.weights
        return gate_with_zero_shot(
            zero_shot.softmax(1) + self.settings.blend * fitted, zero_shot, self.seen
        )


class Logistic(Learner):
    """A logistic regression on stored features, refitted after each task."""

    fast = BlendSettings(blend=3.0, ridge=0.03)

    def prepare(self) -> None:
        classes = len(self.vectors)
        self.memory = nn.Buffer(torch.zeros(classes, LOGISTIC_IMAGES, self.width).half())
        self.is_stored = nn.Buffer(torch.zeros(classes, LOGISTIC_IMAGES, dtype=torch.bool))
        self.linear = cocoa.zero_weights(nn.Linear(self.width, classes))

    def learn(self, task: Examples) -> None:
        for label in task.labels.unique().tolist():
            class_features = task.features[task.labels == label]
            class_features = class_features[torch.randperm(len(class_features))[:LOGISTIC_IMAGES]]
            self.memory[label, : len(class_features)] = class_features
            self.is_stored[label, : len(class_features)] = True
        features = self.memory[self.is_stored].float()
        targets = self.encode_labels(self.is_stored.nonzero()[:, 0])
        weights = cocoa.zero_weights(self.linear).parameters()
        optimizer = torch.optim.LBFGS(
            weights, max_iter=LOGISTIC_STEPS, history_size=10, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            total = F.cross_entropy(self.linear(features)[:, self.seen], targets, reduction="sum")
            total += self.settings.ridge * self.linear.weight.square().sum() / 2
            total.backward()
            return total

        optimizer.step(compute_loss)

    def score(self, features: Tensor) -> Tensor:
        zero_shot = super().score(features)
        return gate_with_zero_shot(
            zero_shot + self.settings.blend * self.linear(features), zero_shot, self.seen
        )
