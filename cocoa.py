"""COCOA, of Mangla et al.: generate features of unseen classes in unseen domains, and learn them.

The paper comes first: its networks, its losses and its three stages (`PublishedCOCOA`). Sizes and
schedules are from Appendix B, and from CuMix where that is silent. The losses and the position of
the conditional BatchNorm are reconstructed. Our additions follow, in `COCOA`.

>>> import torch, cocoa
>>> vectors, labels = torch.randn(6, 3), torch.arange(200) % 4  # classes 4 and 5 have no images
>>> features = vectors[labels] @ torch.randn(3, 16)
>>> settings = cocoa.Settings(encoder="agg", min_steps=5, gan_min_steps=5)
>>> model = cocoa.COCOA(cocoa.Head(features), 16, vectors, range(4), [4, 5], 2, "zsldg", settings)
>>> list(cocoa.train(model, cocoa.Source(features, labels, domains=torch.arange(200) // 100)))
['encoder', 'generator', 'classifier']
>>> set(model.predict(features).tolist()) <= {4, 5}
True
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader
from tqdm import trange

DOMAIN_WIDTH = 64  # this and the next three are from Appendix B
MOMENTUM = 0.9
CLASSIFIER_LR = 1e-3
BETAS = (0.5, 0.999)
NEGATIVE_SLOPE = 0.2
BLOCK_ITERATIONS = 4  # GAN iterations in one CUDA graph
Inputs = Any  # a tensor, or a Dataset of tensors: pixels, or a frozen backbone's features
Losses = dict[str, Tensor]  # weighted terms, by name
Context = tuple[Tensor, Tensor]  # class vectors [B, A], and weights of the source domains [B, D]
EncoderName = Literal["plain", "agg", "rot", "dom", "mixup", "cumix"]
Variant = Literal["s1", "s2", "s3", "s4"]


@dataclass(frozen=True)
class EncoderSettings:
    """The defaults are the `fast` recipe. A number after the help text is the minimum value."""

    whole_nets: Annotated[bool, "train the whole backbone, not a head on its features"] = False
    encoder: Annotated[EncoderName, "plain trains only the projector"] = "rot"
    encoder_epochs: Annotated[float, "the encoder's epochs", 1e-3] = 3.0
    epoch_steps: Annotated[int, "steps per epoch; 0 for one pass over the images"] = 0
    decay_fraction: Annotated[float, "of the steps, after which the rates drop tenfold"] = 6 / 8
    encoder_batch: Annotated[int, "images per step, equally from each source domain", 1] = 120
    encoder_lr: Annotated[float, "for f"] = 0.01
    projector_lr: Annotated[float, "for p and the auxiliary classifiers"] = 0.01
    encoder_decay: Annotated[float, "weight decay"] = 5e-5
    nesterov: Annotated[bool, "Nesterov momentum"] = False
    train_batch_norm: Annotated[bool, "update the backbone's BatchNorm statistics"] = False
    augment: Annotated[bool, "crop and flip whole networks' images; in dg, recolour too"] = True
    semantic_weight: Annotated[float, "of the class loss"] = 1.0
    domain_weight: Annotated[float, "w in DOM(w)"] = 0.1
    image_mix: Annotated[float, "the weight of mixup on inputs"] = 0.001
    feature_mix: Annotated[float, "the weight of mixup on features"] = 0.5
    mix_beta: Annotated[float, "the maximum b of the mixing ratios' Beta(b, b)", 1e-3] = 2.0
    mix_epochs: Annotated[float, "the length of each phase of CuMix's curriculum", 1e-3] = 2.0
    min_steps: Annotated[int, "the minimum number of encoder steps, and of classifier steps"] = 300
    seed: int = 0


@dataclass(frozen=True)
class PublishedSettings(EncoderSettings):
    variant: Annotated[Variant, "no generator; class context; with domains; mixed domains"] = "s4"
    gan_width: Annotated[int, "of the hidden layers", 1] = 256
    gan_noise: Annotated[int, "the width of the noise", 1] = 128
    gan_epochs: Annotated[float, "of one iteration per batch"] = 2.0
    gan_min_steps: Annotated[int, "the minimum number of iterations"] = 1000
    gan_batch: Annotated[int, "features per step", 2] = 128
    gan_lr: Annotated[float, "G's learning rate"] = 1e-3
    gan_critic_speed: Annotated[float, "D's learning rate relative to G's"] = 2.0
    gan_critic_steps: Annotated[int, "D's steps per iteration", 1] = 1
    gan_class_weight: Annotated[float, "of the projector's loss on generated features"] = 0.05
    synthetic: Annotated[int, "N, the generated features per class", 1] = 300
    classifier_epochs: Annotated[int, "passes over the generated features"] = 5


class Source(NamedTuple):
    inputs: Inputs
    labels: Tensor
    domains: Tensor


class Batch(NamedTuple):
    features: Tensor
    labels: Tensor
    context: Context


# Stage 1: the encoder f and the projector p


class Encoder(nn.Module):
    """The heads start at zero: random initialization collapses the features under ROT."""

    def __init__(self, network: nn.Module, width: int, vector_width: int, domains: int) -> None:
        super().__init__()
        self.network = network  # f
        self.projector = zero_weights(nn.Linear(width, vector_width))  # p
        self.rotation_head = zero_weights(nn.Linear(width, 4))
        self.domain_head = zero_weights(nn.Linear(width, domains))


def compute_curriculum(epoch: float, phase_epochs: float, max_beta: float) -> tuple[float, float]:
    """CuMix's schedule: the Beta parameter, and the probability of a same-domain partner."""
    beta = min(max_beta, max(max_beta * epoch / phase_epochs, 0.1))
    return beta, min(1, max(0, (2 * phase_epochs - epoch) / phase_epochs))


def mix_examples(
    x: Tensor, targets: Tensor, domains: Tensor, beta: float, same_domain_probability: float
) -> tuple[Tensor, Tensor]:
    """Interpolate each example and its soft label with a random partner's."""
    is_same_domain = torch.rand(len(x), 1, device=x.device) < same_domain_probability
    is_eligible = (domains[:, None] == domains) == is_same_domain  # [B, B]
    partners = torch.rand(len(x), len(x), device=x.device).where(is_eligible, -1).argmax(1)
    ratios = torch.distributions.Beta(beta, beta).sample((len(x), 1))
    ratios = ratios.to(x.device, non_blocking=True)
    mixed = x[partners].lerp(x, ratios.view(-1, *[1] * (x.dim() - 1)))
    return mixed, targets[partners].lerp(targets, ratios)


def sample_balanced_batches(domains: Tensor, size: int, step_count: int) -> list[Tensor]:
    """Each step's indices, which cycle through the domains. Each is reshuffled as it ends."""
    members = [(domains == domain).nonzero()[:, 0] for domain in domains.unique()]
    length = math.ceil(step_count * size / len(members))
    streams = []
    for indices in members:
        orders = [torch.randperm(len(indices)) for _ in range(1 + length // len(indices))]
        streams.append(indices[torch.cat(orders)[:length]])
    return list(torch.stack(streams, 1).flatten().split(size)[:step_count])


# Stage 2: the generator G and the discriminator D


class FeatureTransform(nn.Module):
    """Standardizes f's features for the GAN. G's final sigmoid spans each feature's range."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.mean = nn.Buffer(torch.zeros(width))
        self.std = nn.Buffer(torch.ones(()))
        self.minimum = nn.Buffer(torch.zeros(width))
        self.range = nn.Buffer(torch.ones(width))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        self.mean[:] = features.mean(0)
        self.std.copy_(compute_std(features))
        self.minimum[:] = self(features.amin(0))
        self.range[:] = (self(features.amax(0)) - self.minimum).clamp(min=1e-6)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std

    def invert(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def activate(self, outputs: Tensor) -> Tensor:
        bias = (-self.minimum / self.range).logit(eps=1e-3)  # an output of 0 gives the real mean
        return self.minimum + self.range * (outputs + bias).sigmoid()


class Modulation(nn.Module):
    """A scale and a shift estimated from the context. It starts as the identity."""

    def __init__(self, width: int, context_width: int) -> None:
        super().__init__()
        self.estimator = zero_weights(nn.Linear(context_width, 2 * width))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.estimator(context).chunk(2, 1)
        return torch.addcmul(shift, x, 1 + scale)


class ConditionalNorm(Modulation):
    """Context-conditional BatchNorm."""

    def __init__(self, width: int, context_width: int) -> None:
        super().__init__(width, context_width)
        self.norm = nn.BatchNorm1d(width, affine=False, momentum=0.05)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return super().forward(self.norm(x), context)


class Sizes(NamedTuple):
    features: int
    hidden: int
    noise: int
    vectors: int
    domains: int
    has_class_context: bool  # in `dg`, the context is only the domain's embedding (Appendix D)


class ConditionalMLP(nn.Module):
    """The three hidden layers of G or D, with its own domain embeddings, E_gen or E_disc."""

    def __init__(self, input_width: int, sizes: Sizes, modulation: type[Modulation]) -> None:
        super().__init__()
        self.has_class_context = sizes.has_class_context
        self.embeddings = nn.Parameter(F.normalize(torch.randn(sizes.domains, DOMAIN_WIDTH), dim=1))
        context_width = DOMAIN_WIDTH + (sizes.vectors if sizes.has_class_context else 0)
        widths = (input_width, sizes.hidden, sizes.hidden)
        self.layers = nn.ModuleList(nn.Linear(width, sizes.hidden) for width in widths)
        self.norms = nn.ModuleList(modulation(sizes.hidden, context_width) for _ in widths)

    def forward(self, x: Tensor, vectors: Tensor, domain_weights: Tensor) -> Tensor:
        context = domain_weights @ self.embeddings
        if self.has_class_context:
            context = torch.cat([vectors, context], 1)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = F.leaky_relu(norm(layer(x), context), NEGATIVE_SLOPE)
        return x


class Generator(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        input_width = sizes.noise if sizes.has_class_context else sizes.noise + sizes.vectors
        self.body = ConditionalMLP(input_width, sizes, ConditionalNorm)
        self.output = nn.Linear(sizes.hidden, sizes.features)

    def forward(self, noise: Tensor, vectors: Tensor, domain_weights: Tensor) -> Tensor:
        x = noise
        if not self.sizes.has_class_context:  # the class is then an input, scaled like the noise
            x = torch.cat([noise, vectors * math.sqrt(self.sizes.noise)], 1)
        return self.output(self.body(x, vectors, domain_weights))


class Discriminator(nn.Module):
    """A projection discriminator. Batch statistics would hide how real and fake batches differ."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.body = ConditionalMLP(sizes.features, sizes, Modulation)
        self.output = nn.Linear(sizes.hidden, 1)
        self.projection = zero_weights(nn.Linear(sizes.vectors, sizes.hidden, bias=False))

    def forward(self, x: Tensor, vectors: Tensor, domain_weights: Tensor) -> Tensor:
        hidden = self.body(x, vectors, domain_weights)
        return self.output(hidden)[:, 0] + (self.projection(vectors) * hidden).sum(1)


def compute_hinge_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    return (1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()


def count_gan_iterations(settings: PublishedSettings, feature_count: int) -> int:
    iterations = math.ceil(settings.gan_epochs * feature_count / settings.gan_batch)
    return max(iterations, settings.gan_min_steps)


def sample_domain_weights(count: int, domain_count: int, interpolate: bool) -> Tensor:
    """[count, D]: each row selects one domain's embedding, or a uniform point between two."""
    first = torch.randint(domain_count, (count,))
    second = (first + 1 + torch.randint(max(domain_count - 1, 1), (count,))) % domain_count
    ratios = torch.rand(count, 1) if interpolate else torch.ones(count, 1)
    return ratios * F.one_hot(first, domain_count) + (1 - ratios) * F.one_hot(second, domain_count)


# The three stages


class PublishedCOCOA(nn.Module):
    """It trains on the `seen` classes, and predicts among the `candidates`.

    `network` maps inputs to `width` features. `vectors` has each class's a_c; in `dg`, one-hot.
    """

    generator_class: Callable[[Sizes], nn.Module] = Generator
    discriminator_class: Callable[[Sizes], nn.Module] = Discriminator

    def __init__(
        self,
        network: nn.Module,
        width: int,
        vectors: Tensor,
        seen: Sequence[int],
        candidates: Sequence[int],
        domains: int,
        setting: str,  # zsldg, zsl or dg
        settings: PublishedSettings,
        runtime: "Runtime | None" = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.runtime = runtime or Runtime(self)
        self.seen = nn.Buffer(torch.tensor(sorted(seen)))
        self.candidates = nn.Buffer(torch.tensor(list(candidates)))
        self.vectors = nn.Buffer(F.normalize(vectors.float(), dim=1))
        # Centred and of mean norm 1: a much larger context dominates the layers' activations.
        centred = self.vectors - self.vectors[list(seen)].mean(0)
        self.context = nn.Buffer(centred / centred[list(seen)].norm(dim=1).mean().clamp(min=1e-3))

        self.encoder = Encoder(network, width, vectors.shape[1], domains)
        self.transform = self.create_transform(width)
        has_domains = setting != "zsl" and settings.variant != "s2"
        self.sizes = Sizes(
            features=self.transform.width,
            hidden=settings.gan_width,
            noise=settings.gan_noise,
            vectors=vectors.shape[1],
            domains=domains if has_domains else 1,  # a single embedding is a constant
            has_class_context=setting != "dg",
        )
        self.generator = self.generator_class(self.sizes)
        self.classifier = self.create_classifier(len(candidates))  # C

    def create_transform(self, width: int) -> FeatureTransform:
        return FeatureTransform(width)

    def create_classifier(self, class_count: int) -> nn.Linear:
        return zero_weights(nn.Linear(self.transform.width, class_count))

    def project(self, features: Tensor, classes: Tensor) -> Tensor:
        """p(f(x)) . a_c"""
        return self.encoder.projector(features) @ self.vectors[classes].T

    def sample_rotations(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """ROT's images and their quarter turns. Only a quarter of a batch, to keep steps cheap."""
        turns = torch.arange(4, device=x.device).repeat_interleave(math.ceil(len(x) / 16))
        parts = x[torch.arange(len(turns), device=x.device) % len(x)].chunk(4)
        return torch.cat([part.rot90(k, (2, 3)) for k, part in enumerate(parts)]), turns

    def compute_encoder_losses(
        self, x: Tensor, labels: Tensor, domains: Tensor, epoch: float
    ) -> Losses:
        """AGG's cross-entropy, with the auxiliary loss of ROT or DOM, or the two mixup losses."""
        settings, encoder = self.settings, self.encoder
        encode = partial(self.runtime.forward, encoder.network)

        def classify(features: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self.project(features, self.seen), targets)

        losses = {}
        if settings.encoder == "rot":
            rotated, turns = self.sample_rotations(x)
            features, rotated = encode(torch.cat([x, rotated])).split([len(x), len(turns)])
            losses["rotation"] = F.cross_entropy(encoder.rotation_head(rotated), turns)
        else:
            features = encode(x)
        targets = (labels[:, None] == self.seen).float()
        losses["class"] = settings.semantic_weight * classify(features, targets)
        if settings.encoder == "dom":
            domain_loss = F.cross_entropy(encoder.domain_head(features), domains)
            losses["domain"] = settings.domain_weight * domain_loss
        if settings.encoder in ("mixup", "cumix"):
            schedule = compute_curriculum(epoch, settings.mix_epochs, settings.mix_beta)
            if settings.encoder == "mixup":  # a partner from any domain, with no curriculum
                schedule = (settings.mix_beta, 1 / encoder.domain_head.out_features)
            mixed, mixed_targets = mix_examples(x, targets, domains, *schedule)
            losses["image_mix"] = settings.image_mix * classify(encode(mixed), mixed_targets)
            mixed, mixed_targets = mix_examples(features, targets, domains, *schedule)
            losses["feature_mix"] = settings.feature_mix * classify(mixed, mixed_targets)
        return losses

    def create_encoder_optimizer(self) -> Optimizer:
        settings = self.settings
        network, *heads = self.encoder.children()
        network.requires_grad_(settings.encoder != "plain")
        groups = [
            {"params": network.parameters(), "lr": settings.encoder_lr},
            {"params": nn.ModuleList(heads).parameters(), "lr": settings.projector_lr},
        ]
        decay, nesterov = settings.encoder_decay, settings.nesterov
        optimizer = torch.optim.SGD(groups, 0, MOMENTUM, 0, decay, nesterov, fused=True)
        for weight in self.encoder.parameters():  # left uninitialized if the first step is skipped
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return optimizer

    def train_encoder(self, source: Source, validation: Source | None = None) -> None:
        """Stage 1. With `validation` images of the source domains, it keeps the best epoch."""
        settings = self.settings
        epoch_steps = settings.epoch_steps or len(source.labels) / settings.encoder_batch
        step_count = max(math.ceil(settings.encoder_epochs * epoch_steps), settings.min_steps)
        batches = sample_balanced_batches(source.domains, settings.encoder_batch, step_count)
        optimizer = self.create_encoder_optimizer()
        milestone = math.ceil(settings.decay_fraction * step_count)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [milestone])

        best_accuracy, best_state = 0.0, self.encoder.state_dict()
        loaded = self.runtime.load(source.inputs, batches, True)
        for step, (indices, x) in zip(
            self.runtime.track("encoder", step_count), loaded, strict=True
        ):
            self.encoder.train(settings.train_batch_norm and settings.encoder != "plain")
            labels = source.labels[indices].to(x.device, non_blocking=True)
            domains = source.domains[indices].to(x.device, non_blocking=True)
            epoch, next_epoch = (settings.encoder_epochs * i / step_count for i in (step, step + 1))
            self.runtime.step(
                self.compute_encoder_losses(x, labels, domains, epoch), len(x), optimizer
            )
            scheduler.step()
            if validation and (int(next_epoch) > epoch or step + 1 == step_count):
                logits = self.project(self.extract_features(validation.inputs), self.seen)
                accuracy = (
                    (self.seen[logits.argmax(1)].cpu() == validation.labels).float().mean().item()
                )
                if accuracy >= best_accuracy:
                    best_accuracy, best_state = accuracy, deepcopy(self.encoder.state_dict())
        self.encoder.load_state_dict(best_state)

    def generate(self, context: Context, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            noise = torch.randn(len(context[0]), self.sizes.noise, device=self.context.device)
        return self.transform.activate(self.generator(noise, *context))

    def sample_real(self, real: Source, count: int) -> Batch:
        indices = torch.randint(len(real.labels), (count,), device=real.labels.device)
        labels = real.labels[indices]
        return Batch(real.inputs[indices], labels, (self.context[labels], real.domains[indices]))

    def compute_discriminator_losses(
        self, score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, step: int
    ) -> Losses:
        return {"discriminator": compute_hinge_loss(score(real), score(fake))}

    def compute_generator_losses(self, scores: Tensor, fake: Tensor, real: Batch) -> Losses:
        """G must fool D, and the frozen projector must recognize the class."""
        logits = self.project(self.transform.invert(fake), self.seen)
        class_loss = F.cross_entropy(logits, torch.searchsorted(self.seen, real.labels))
        return {"generator": -scores.mean(), "class": self.settings.gan_class_weight * class_loss}

    def create_gan_optimizer(self, network: nn.Module, lr: float, decay: float = 0) -> Optimizer:
        options: Any = {"weight_decay": decay, "fused": True, "capturable": self.context.is_cuda}
        return torch.optim.AdamW(network.parameters(), lr, BETAS, **options)

    def train_gan(self, real: Source) -> Iterator[None]:
        """Yield after each block of iterations. `real.domains` is one-hot."""
        settings = self.settings
        discriminator = self.discriminator_class(self.sizes).to(self.context.device)
        discriminator_lr = settings.gan_lr * settings.gan_critic_speed
        discriminator_optimizer = self.create_gan_optimizer(discriminator, discriminator_lr)
        generator_optimizer = self.create_gan_optimizer(self.generator.train(), settings.gan_lr)

        def train_discriminator(step: int) -> Losses:
            x, _, context = self.sample_real(real, settings.gan_batch)
            with torch.no_grad():
                fake = self.generate(context)
            score = partial(discriminator, vectors=context[0], domain_weights=context[1])
            losses = self.compute_discriminator_losses(score, x, fake, step)
            return step_optimizer(discriminator_optimizer, losses)

        def train_generator() -> Losses:
            batch = self.sample_real(real, settings.gan_batch)
            fake = self.generate(batch.context)
            losses = self.compute_generator_losses(discriminator(fake, *batch.context), fake, batch)
            return step_optimizer(generator_optimizer, losses)

        def train_block() -> Losses:
            losses: Losses = {}
            for step in range(BLOCK_ITERATIONS * settings.gan_critic_steps):
                losses |= train_discriminator(step)
                if (step + 1) % settings.gan_critic_steps == 0:
                    losses |= train_generator()
            return losses

        run_block = self.runtime.capture(train_block)
        block_count = math.ceil(count_gan_iterations(settings, len(real.labels)) / BLOCK_ITERATIONS)
        for _ in self.runtime.track("generator", block_count):
            self.runtime.log(run_block(), BLOCK_ITERATIONS * settings.gan_batch, settings.gan_lr)
            yield

    def train_generator(self, source: Source) -> None:
        """Stage 2."""
        features = self.extract_features(source.inputs)
        labels = source.labels.to(features.device)
        domains = F.one_hot(source.domains % self.sizes.domains, self.sizes.domains).to(features)
        self.transform.fit(features, labels)
        for _ in self.train_gan(Source(self.transform(features), labels, domains)):
            pass

    @torch.no_grad()
    def synthesize(self, classes: Tensor, count: int) -> Source:
        """`count` features per class, labelled by index into `classes`. All share their noise."""
        self.generator.eval()
        noise = torch.randn(count, self.sizes.noise, device=classes.device)
        interpolate = self.settings.variant == "s4"
        weights = sample_domain_weights(count, self.sizes.domains, interpolate).to(noise)
        vectors = self.context[classes, None].expand(-1, count, -1)  # [C, N, A]
        features = torch.cat([self.generate((rows, weights), noise) for rows in vectors])
        labels = torch.arange(len(classes), device=classes.device).repeat_interleave(count)
        return Source(features, labels, weights.repeat(len(classes), 1))

    def train_classifier(self, classifier: nn.Linear, generated: Source) -> None:
        """Stage 3."""
        settings = self.settings
        x, labels, _ = generated
        optimizer = torch.optim.Adam(classifier.parameters(), CLASSIFIER_LR, BETAS, fused=True)
        epoch_steps = math.ceil(len(x) / settings.gan_batch)
        epochs = max(settings.classifier_epochs, math.ceil(settings.min_steps / epoch_steps))
        orders = (torch.randperm(len(x), device=x.device) for _ in range(epochs))
        batches = [indices for order in orders for indices in order.split(settings.gan_batch)]
        for step in self.runtime.track("classifier", len(batches)):
            loss = F.cross_entropy(classifier(x[batches[step]]), labels[batches[step]])
            self.runtime.step({"class": loss}, len(batches[step]), optimizer)

    def list_stages(
        self, source: Source, validation: Source | None = None
    ) -> list[tuple[str, Callable[[], None]]]:
        def train_classifier() -> None:
            generated = self.synthesize(self.candidates, self.settings.synthetic)
            self.train_classifier(self.classifier, generated)

        stages: list[tuple[str, Callable[[], None]]] = [
            ("encoder", partial(self.train_encoder, source, validation)),
            ("generator", partial(self.train_generator, source)),
            ("classifier", train_classifier),
        ]
        return stages[:1] if self.settings.variant == "s1" else stages

    @torch.no_grad()
    def extract_features(self, inputs: Inputs) -> Tensor:
        network = self.encoder.eval().network
        batches = torch.arange(len(inputs)).split(self.settings.encoder_batch)
        loaded = self.runtime.load(inputs, batches, False)
        return torch.cat([self.runtime.forward(network, x) for _, x in loaded])

    @torch.no_grad()
    def compute_logits(self, features: Tensor) -> Tensor:
        """Over the candidates."""
        if self.settings.variant == "s1":
            return self.project(features, self.candidates)
        return self.classifier(self.transform(features))

    def predict(self, inputs: Inputs) -> Tensor:
        return self.candidates[self.compute_logits(self.extract_features(inputs)).argmax(1)]


def train(model: PublishedCOCOA, source: Source, validation: Source | None = None) -> Iterator[str]:
    """Yield each stage's name once it is trained."""
    for index, (name, train_stage) in enumerate(model.list_stages(source, validation)):
        torch.manual_seed(1000 * model.settings.seed + index)
        train_stage()
        yield name


def zero_weights(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def compute_std(x: Tensor) -> Tensor:
    """The root of the columns' mean variance."""
    return x.var(0, correction=0).mean().sqrt()


def step_optimizer(optimizer: Optimizer, losses: Losses) -> Losses:
    """Only the optimizer's own parameters get a gradient. Returns the losses, detached."""
    optimizer.zero_grad()
    torch.stack(list(losses.values())).sum().backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
    return {name: loss.detach() for name, loss in losses.items()}


class Runtime:
    """Executes steps, in mixed precision on CUDA. Subclass it to augment, compile or log."""

    def __init__(self, model: PublishedCOCOA) -> None:
        self.model = model

    def load(
        self, inputs: Inputs, batches: Sequence[Tensor], training: bool, /
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's indices, and its inputs on the model's device."""
        loader = DataLoader(inputs, batch_sampler=[indices.tolist() for indices in batches])
        return zip(batches, (x.to(self.model.vectors) for x in loader), strict=True)

    def forward(self, net: nn.Module, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=x.is_cuda):
            return net(x).float()  # the losses are computed in float32

    def capture(self, function: Callable[[], Losses]) -> Callable[[], Losses]:
        return function

    def track(self, phase: str, step_count: int) -> Iterable[int]:
        """Start a training loop."""
        self.scaler = torch.GradScaler("cuda", 2**10, enabled=self.model.vectors.is_cuda)
        return trange(step_count, desc=phase, leave=False, disable=None, delay=1)

    def step(self, losses: Losses, image_count: int, optimizer: Optimizer, /) -> None:
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        self.log(losses, image_count, optimizer.param_groups[-1]["lr"])

    def log(self, losses: Losses, image_count: int, lr: float) -> None:
        if not torch.stack(list(losses.values())).isfinite().all():
            raise FloatingPointError(f"Non-finite loss in {losses}; reduce lr (now {lr:g}).")


# Our additions. `PAPER` keeps the GAN's regularization and the classifier's initialization.

R1_INTERVAL = 4  # the penalty is applied on one step in this many, with a proportional weight
AVERAGING_POWER = 3  # the average of G's weights is mostly over the last third of training
NORM_BATCHES = 100  # to estimate the averaged G's BatchNorm statistics
SHRINKAGE = 6.0  # added to the covariance before whitening, in mean eigenvalues
MEAN_WEIGHT = 30.0  # of the mean-matching loss on whitened components
CLASSIFIER_SCALE = 10.0


@dataclass(frozen=True)
class Settings(PublishedSettings):
    gan_penalty: Annotated[float, "ours: of the R1 penalty on D's gradient"] = 3.0
    gan_decay: Annotated[float, "ours: the GAN's weight decay"] = 1.0
    components: Annotated[int, "ours: whitened components to generate; 0 for a sigmoid"] = 384
    cosine_classifier: Annotated[bool, "ours: unit-norm weights, and no bias"] = True


PAPER = Settings(  # Appendix B, for CUB-Corruptions
    whole_nets=True,
    encoder_epochs=8,
    encoder_lr=1e-4,  # this and the next three are CuMix's
    nesterov=True,
    train_batch_norm=True,
    augment=False,
    projector_lr=1e-3,
    min_steps=0,
    gan_width=2048,
    gan_noise=312,
    gan_epochs=70,
    gan_min_steps=0,
    gan_batch=500,
    gan_lr=1e-4,
    gan_critic_speed=1.0,
    gan_critic_steps=5,
    synthetic=1500,
    classifier_epochs=25,
    gan_penalty=30.0,
    gan_decay=0.3,
    components=0,
    cosine_classifier=False,
)


class Head(nn.Module):
    """An f for frozen features: it standardizes them, and adds a zero-initialized residual."""

    def __init__(self, features: Tensor, hidden: int = 256) -> None:
        super().__init__()
        normalized = F.normalize(features.float(), dim=1)
        self.mean = nn.Buffer(normalized.mean(0))
        self.std = nn.Buffer(compute_std(normalized).clamp(min=1e-6))
        self.hidden = nn.Linear(features.shape[1], hidden)
        self.residual = zero_weights(nn.Linear(hidden, features.shape[1], bias=False))

    def forward(self, x: Tensor) -> Tensor:
        x = (F.normalize(x, dim=1) - self.mean) / self.std
        return x + self.residual(self.hidden(x).relu())


class WhiteningTransform(FeatureTransform):
    """The leading components after whitening within classes, which suppresses domain variation."""

    def __init__(self, width: int, components: int) -> None:
        super().__init__(width)
        self.width = min(components, width)
        self.matrix = nn.Buffer(torch.zeros(width, self.width))
        self.inverse = nn.Buffer(torch.zeros(self.width, width))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        self.mean[:] = features.mean(0)
        centred = (features - self.mean).double()
        factor = factorize_covariance(centred, labels, SHRINKAGE)
        whitened = torch.linalg.solve_triangular(factor.T, centred, upper=True, left=False)
        variances, axes = torch.linalg.eigh(whitened.T @ whitened / len(features))  # ascending
        scale = variances[-self.width :].mean().sqrt()
        axes = axes[:, -self.width :]
        self.matrix[:] = torch.linalg.solve_triangular(factor.T, axes, upper=True) / scale
        self.inverse[:] = scale * (factor @ axes).T

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix

    def invert(self, x: Tensor) -> Tensor:
        return x @ self.inverse + self.mean

    def activate(self, outputs: Tensor) -> Tensor:
        return outputs


class CosineClassifier(nn.Linear):
    """A new domain adds an offset to all features, which would favour the largest weights."""

    def forward(self, x: Tensor) -> Tensor:
        return CLASSIFIER_SCALE * F.normalize(x, dim=1) @ F.normalize(self.weight, dim=1).T


class COCOA(PublishedCOCOA):
    settings: Settings
    rotations: tuple[Tensor, Tensor] | None = None  # for ROT on a Head: features and their turns

    def create_transform(self, width: int) -> FeatureTransform:
        components = self.settings.components
        return WhiteningTransform(width, components) if components else FeatureTransform(width)

    def create_classifier(self, class_count: int) -> nn.Linear:
        layer_class = CosineClassifier if self.settings.cosine_classifier else nn.Linear
        return zero_weights(layer_class(self.transform.width, class_count))

    def sample_rotations(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dim() == 4:
            return super().sample_rotations(x)
        if self.rotations is None:
            raise ValueError('encoder="rot" needs images, or rotated features in `rotations`')
        features, turns = self.rotations
        indices = torch.randint(len(turns), (math.ceil(len(x) / 4),))
        return features[indices].to(x), turns[indices].to(x.device)

    def train_encoder(self, source: Source, validation: Source | None = None) -> None:
        super().train_encoder(source, validation)
        indices = torch.randperm(len(source.labels))[: self.settings.encoder_batch].tolist()
        features = self.extract_features(torch.stack([source.inputs[index] for index in indices]))
        if len(indices) > 1 and compute_std(features) <= 1e-4 * features.abs().mean():
            lr = self.settings.encoder_lr
            raise FloatingPointError(f"The encoder collapsed; reduce encoder_lr (now {lr:g}).")

    def create_gan_optimizer(self, network: nn.Module, lr: float, decay: float = 0) -> Optimizer:
        return super().create_gan_optimizer(network, lr, self.settings.gan_decay)

    def compute_discriminator_losses(
        self, score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, step: int
    ) -> Losses:
        if step % R1_INTERVAL:
            return super().compute_discriminator_losses(score, real, fake, step)
        real_scores = score(real.requires_grad_())
        penalty = R1_INTERVAL * self.settings.gan_penalty * compute_r1_penalty(real_scores, real)
        return {"discriminator": compute_hinge_loss(real_scores, score(fake)), "penalty": penalty}

    def compute_generator_losses(self, scores: Tensor, fake: Tensor, real: Batch) -> Losses:
        """A small GAN learns noisy class means, so in whitened space they are also regressed."""
        losses = super().compute_generator_losses(scores, fake, real)
        if self.settings.components:
            with torch.no_grad():  # an independent sample, so that variance is not penalized
                error = self.generate(real.context) - real.features
            losses["mean"] = MEAN_WEIGHT * ((fake - real.features) * error).mean()
        return losses

    def train_gan(self, real: Source) -> Iterator[None]:
        """G ends as a running average of its weights, which is less noisy than the last step."""
        averaged = AveragedModel(self.generator, avg_fn=compute_running_average)
        for _ in super().train_gan(real):
            averaged.update_parameters(self.generator)
            yield
        self.generator.load_state_dict(averaged.module.state_dict())
        with torch.no_grad():
            for _ in range(NORM_BATCHES):
                self.generate(self.sample_real(real, self.settings.gan_batch).context)
            self.check_generator(real)

    def check_generator(self, real: Source) -> None:
        """G has collapsed if it ignores its noise or, after a full-length run, its class."""
        self.generator.eval()
        x, labels, context = self.sample_real(real, 1024)
        first, second = self.generate(context), self.generate(context)
        means = compute_class_means(x, labels)[labels]
        remedy = f"reduce gan_lr (now {self.settings.gan_lr:g})"
        if not compute_std(first - second) >= compute_std(x - means) / 20:
            raise FloatingPointError(f"The generator ignores its noise; {remedy}.")
        iterations = count_gan_iterations(self.settings, len(real.labels))
        agreement = F.cosine_similarity(first - first.mean(0), means).mean()
        is_conditional = agreement >= F.cosine_similarity(x, means).mean() / 10
        if iterations >= 500 and len(self.seen) > 1 and not is_conditional:
            raise FloatingPointError(f"The generator ignores the class; {remedy}.")

    def train_classifier(self, classifier: nn.Linear, generated: Source) -> None:
        """It starts from the generated class means."""
        classifier.weight.data = compute_class_means(generated.inputs, generated.labels)
        if not self.settings.cosine_classifier:
            classifier.weight.data *= CLASSIFIER_SCALE / self.transform.width
        super().train_classifier(classifier, generated)


def compute_r1_penalty(scores: Tensor, x: Tensor) -> Tensor:
    """Mescheder et al., 2018."""
    (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return gradient.square().sum(1).mean() / 2


def compute_running_average(average: Tensor, weight: Tensor, count: Tensor | int) -> Tensor:
    return average.lerp(weight, AVERAGING_POWER / (count + AVERAGING_POWER))


def compute_class_means(x: Tensor, labels: Tensor) -> Tensor:
    """A row for each label up to the largest. It is zero for a label that does not occur."""
    is_member = torch.arange(int(labels.max()) + 1, device=x.device)[:, None] == labels  # [C, N]
    return F.normalize(is_member.to(x), p=1, dim=1) @ x  # deterministic on CUDA, unlike index_add


def factorize_covariance(x: Tensor, labels: Tensor, shrinkage: float) -> Tensor:
    """The Cholesky factor of the within-class covariance, plus `shrinkage` mean eigenvalues."""
    residuals = x - compute_class_means(x, labels)[labels]
    covariance = residuals.T @ residuals / len(x)
    covariance.diagonal().add_(shrinkage * covariance.diagonal().mean() + 1e-6)
    return torch.linalg.cholesky(covariance)
