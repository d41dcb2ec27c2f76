"""DIN, the Domain-Invariant Network of Yi et al., "Domain Aware Continual Zero-Shot Learning".

The paper comes first: its losses, its model (`PublishedDIN`) and Algorithm 1 (`train`). Our
additions follow, in `DIN`. The networks are CLIP's last projection, and read one vector per image.
With `whole_nets` they are whole image towers, and read pixels.

>>> import torch, clip_model, din
>>> clip, _ = clip_model.load("RN50")
>>> vectors, _ = clip.visual.trunk(torch.randn(2, 3, 224, 224))
>>> task = din.Task(vectors, labels=torch.tensor([0, 1]), domains=torch.tensor([0, 1]))
>>> settings = din.Settings(prompt_epochs=2, min_steps=2)
>>> model = din.DIN(clip, ["fox", "owl", "elk"], tasks=[[0, 1], [2]], domains=2, settings=settings)
>>> for finished in din.train(model, [task]):
...     print(finished, model.logits(vectors).shape)
0 torch.Size([2, 3])
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import ConcatDataset, DataLoader
from tqdm import trange

if TYPE_CHECKING or not __package__:
    import clip_model
else:  # inside din_cocoa
    from . import clip_model

WARMUP_STEPS = 5  # this and the next four are from Appendix A
WEIGHT_DECAY = 0.02
DISCRIMINATOR_WIDTH = 1024
DISCRIMINATOR_LR = 1e-3
DISCRIMINATOR_DECAY = 0.01
MOMENTUM = 0.9
TEXT_BATCH = 64  # classes encoded at once
Images = Any  # a tensor, or a Dataset of tensors
Losses = dict[str, Tensor]  # weighted terms, by name
Targets = dict[str, Tensor]  # each image's class, domain and task
FeatureCache = dict[nn.Module, Tensor]  # each network's features of one set of images


@dataclass(frozen=True)
class PublishedSettings:
    """The defaults are the `fast` recipe. A number after the help text is the minimum value."""

    whole_nets: Annotated[bool, "train whole image towers and the text tower"] = False
    prompts: Annotated[Literal["class", "shared", "none"], "CWP, GLP or the templates"] = "class"
    prompt_tokens: Annotated[int, "k in Eq. 1", 1] = 4
    name_position: Annotated[Literal["end", "middle"], "of the name in the prompt"] = "end"
    shots: Annotated[int, "K, the images per class and domain for the prompts", 1] = 16
    prompt_epochs: Annotated[int, "halved for K below 8, and again for K = 1"] = 10
    prompt_batch: Annotated[int, "the prompts' batch size", 1] = 4096
    prompt_lr: Annotated[float, "the prompts' learning rate"] = 3e-3
    local_nets: Annotated[bool, "a private network L_t for each task"] = True
    domain_discriminator: Annotated[bool, "D_D"] = True
    task_discriminator: Annotated[bool, "D_T"] = True
    disentangle_weight: Annotated[float, "lambda 1 in Eq. 7"] = 0.1
    adversarial_weight: Annotated[float, "lambda 2 in Eq. 7"] = 0.05
    contrastive_weight: Annotated[float, "lambda 3 in Eq. 7"] = 1.0
    replay: Annotated[int, "replay images per class and domain"] = 16
    epochs: Annotated[int, "passes over each task's images"] = 1
    min_steps: Annotated[int, "the minimum number of steps per task"] = 80
    batch_size: Annotated[int, "images per step", 1] = 128
    micro_batch: Annotated[int, "images in memory at once", 1] = field(default=64, compare=False)
    lr: Annotated[float, "the networks' learning rate"] = 3e-5
    seed: int = 0


class Task(NamedTuple):
    images: Images
    labels: Tensor
    domains: Tensor


# Losses. Each is a mean over the batch, where the paper writes a sum.


def compute_similarities(features: Tensor, text: Tensor, temperature: float) -> Tensor:
    """r(t, z) / tau. The text embedding is repeated to match [z_t, z_G], which is twice as wide."""
    text = text.repeat(1, features.shape[1] // text.shape[1])
    return F.normalize(features, dim=1) @ F.normalize(text, dim=1).T / temperature


def compute_contrastive_loss(z: Tensor, text: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Eqs. 2 and 6. The sum is over classes, not the batch, so no class is its own negative."""
    return F.cross_entropy(compute_similarities(z, text, temperature), labels)


def compute_disentangling_loss(local: Tensor, shared: Tensor) -> Tensor:
    """Eq. 5, on unit vectors, so that shrinking the features does not minimize it."""
    return F.cosine_similarity(local, shared).square().mean()


def reverse_gradient(x: Tensor, weight: float) -> Tensor:
    """The identity, with its gradient multiplied by `-weight`."""
    return x.detach() - weight * (x - x.detach())


def compute_adversarial_loss(
    discriminator: nn.Module, shared: Tensor, targets: Tensor, weight: float
) -> Tensor:
    """Eq. 4 for the discriminator and, through Appendix A's gradient reversal, Eq. 3 for G."""
    directions = F.normalize(reverse_gradient(shared, weight), dim=1)  # G cannot win by rescaling
    return F.cross_entropy(discriminator(directions * math.sqrt(shared.shape[1])), targets)


# The model


class Prompts(nn.Module):
    """Eq. 1. All classes' tokens W start as the same words, where Appendix A's differ."""

    def __init__(
        self, clip: clip_model.CLIP, names: Sequence[str], settings: PublishedSettings
    ) -> None:
        super().__init__()
        length = settings.prompt_tokens  # k
        before = length if settings.name_position == "end" else length // 2  # k'
        words = (["a", "photo", "of", "a"] * length)[:length]  # one token each
        texts = [" ".join([*words[:before], name, *words[before:], "."]) for name in names]
        tokens = clip_model.tokenize(texts, clip.merges)  # [C, 77]
        self.ends = tokens.argmax(1)
        positions = 1 + torch.arange(length).repeat(len(names), 1)  # [C, k]
        positions[:, before:] += self.ends[:, None] - length - 2  # the name's token count
        self.tokens = nn.Buffer(tokens, persistent=False)
        self.positions = nn.Buffer(positions, persistent=False)
        initial = clip.text.tokens[tokens[0, positions[0]]]  # [k, W]
        prompt_count = 1 if settings.prompts == "shared" else len(names)
        self.context = nn.Parameter(initial.repeat(prompt_count, 1, 1))

    def forward(self, tower: clip_model.TextTower, classes: Tensor) -> Tensor:
        indices = classes.to(self.context.device, non_blocking=True)
        context = self.context[indices % len(self.context)]  # [C, k, W]
        positions = self.positions[indices, :, None].expand_as(context)
        embeddings = F.embedding(self.tokens[indices], tower.tokens).scatter(1, positions, context)
        return F.normalize(tower(embeddings, self.ends[classes]).float(), dim=1)


class Templates(nn.Module):
    """The mean embedding of fixed prompts, for classes that have no learned prompt."""

    def __init__(self, clip: clip_model.CLIP, names: Sequence[str], texts: Sequence[str]) -> None:
        super().__init__()
        prompts = [text.format(name) for name in names for text in texts]
        self.tokens = clip_model.tokenize(prompts, clip.merges).unflatten(0, (len(names), -1))

    def forward(self, tower: clip_model.TextTower, classes: Tensor) -> Tensor:
        tokens = self.tokens[classes].flatten(0, 1)
        embeddings = F.embedding(tokens.to(tower.tokens.device, non_blocking=True), tower.tokens)
        features = F.normalize(tower(embeddings, tokens.argmax(1)).float(), dim=1)
        return F.normalize(features.unflatten(0, (len(classes), -1)).mean(1), dim=1)


def create_discriminator(input_width: int, class_count: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_width, DISCRIMINATOR_WIDTH),
        nn.LeakyReLU(),
        nn.Linear(DISCRIMINATOR_WIDTH, DISCRIMINATOR_WIDTH),
        nn.LeakyReLU(),
        nn.Linear(DISCRIMINATOR_WIDTH, class_count),
    )


class PublishedDIN(nn.Module):
    """`tasks` lists each task's labels, which index `names`. Untrained, it is frozen CLIP."""

    def __init__(
        self,
        clip: clip_model.CLIP,
        names: Sequence[str],
        tasks: Sequence[Sequence[int]],
        domains: int,
        settings: PublishedSettings,
        text: Tensor | None = None,  # clip.encode_classes(names, templates), if already computed
        runtime: "Runtime | None" = None,
        templates: Sequence[str] = clip_model.TEMPLATES,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.tasks = [list(classes) for classes in tasks]
        self.runtime = runtime or Runtime(clip.logit_scale.device, settings.micro_batch)
        self.temperature = 1 / clip.logit_scale.exp().item()  # tau
        self.training_temperature = self.temperature

        self.tower = deepcopy(clip.text) if settings.whole_nets else clip.text  # T
        self.prompts = Prompts(clip, names, settings)
        self.templates = Templates(clip, names, templates)
        text = clip.encode_classes(names, templates) if text is None else text  # [C, D]
        self.template_text = nn.Buffer(text.clone())
        self.text = nn.Buffer(text.clone())  # t_i: from the prompts, once a class is seen

        self.frozen_net = clip.visual if settings.whole_nets else clip.visual.projection
        self.global_net = deepcopy(self.frozen_net)  # G
        local_count = len(tasks) if settings.local_nets else 0
        self.local_nets = nn.ModuleList(deepcopy(self.frozen_net) for _ in range(local_count))
        self.discriminators = nn.ModuleDict()
        if settings.domain_discriminator:
            self.discriminators["domain"] = create_discriminator(text.shape[1], domains)
        if settings.task_discriminator:
            self.discriminators["task"] = create_discriminator(text.shape[1], len(tasks))

        self.seen = nn.Buffer(torch.zeros(len(names), dtype=torch.bool))
        self.finished = nn.Buffer(torch.tensor(0))  # tasks
        self.to(clip.logit_scale.device).requires_grad_(False)

    def get_seen_classes(self) -> Tensor:
        return self.seen.cpu().nonzero()[:, 0]

    def encode_class_prompts(self, classes: Tensor) -> Tensor:
        """t_i = T(PM(c_i)), for seen classes."""
        prompts = self.templates if self.settings.prompts == "none" else self.prompts
        with self.runtime.autocast():
            return prompts(self.tower, classes)

    def update_text_embeddings(self) -> None:
        if self.settings.whole_nets:  # T changes
            for classes in torch.arange(len(self.text)).split(TEXT_BATCH):
                self.template_text[classes] = self.templates(self.tower, classes)
        self.text[:] = self.template_text
        for classes in self.get_seen_classes().split(TEXT_BATCH):
            self.text[classes] = self.encode_class_prompts(classes)

    def train_prompts(self, sample: Task) -> None:
        """Eq. 2. G is frozen here, so the images are encoded once."""
        settings = self.settings
        (shared,) = self.encode_images([self.global_net], sample.images, {})  # z_G
        classes, labels = sample.labels.unique(return_inverse=True)
        labels = labels.to(shared.device)
        divisor = 1 if settings.shots >= 8 else 2 if settings.shots > 1 else 4  # Appendix A
        epochs = settings.prompt_epochs // divisor
        batches = shuffle_batches(len(labels), settings.prompt_batch, epochs)
        # SGD, because Adam would amplify the rounding noise of small gradients.
        optimizer = create_sgd(self.prompts.requires_grad_().parameters(), settings.prompt_lr)
        scheduler = create_scheduler(optimizer, len(batches))
        tau = self.training_temperature
        for step in self.runtime.track("prompts", len(batches)):
            indices = batches[step].to(shared.device, non_blocking=True)
            text = self.encode_class_prompts(classes)
            loss = compute_contrastive_loss(shared[indices], text, labels[indices], tau)
            self.runtime.step({"prompt": loss}, len(indices), optimizer)
            scheduler.step()
        self.requires_grad_(False)
        self.update_text_embeddings()

    def compute_losses(self, x: Tensor, z: list[Tensor], text: Tensor, targets: Targets) -> Losses:
        """Eq. 7, with Eq. 4. `z` is [z_t, z_G] of the images `x`, or [z_G] without local nets."""
        tau = self.training_temperature
        contrastive = compute_contrastive_loss(torch.cat(z, 1), text, targets["class"], tau)
        losses = {"contrastive": self.settings.contrastive_weight * contrastive}  # Eq. 6
        return losses | self.compute_regularizers(z, targets)

    def compute_regularizers(self, z: list[Tensor], targets: Targets) -> Losses:
        losses = {}
        if self.local_nets:  # Eq. 5
            weight = self.settings.disentangle_weight
            losses["disentangling"] = weight * compute_disentangling_loss(*z)
        for name, discriminator in self.discriminators.items():  # Eqs. 3 and 4
            weight = self.settings.adversarial_weight
            losses[name] = compute_adversarial_loss(discriminator, z[-1], targets[name], weight)
        return losses

    def sample_batches(self, labels: Tensor) -> list[Tensor]:
        size, epochs = self.settings.batch_size, self.settings.epochs
        return shuffle_batches(len(labels), size, epochs, self.settings.min_steps)

    def create_optimizers(self, nets: list[nn.Module]) -> list[Optimizer]:
        """Appendix A: AdamW for L_t, G and T, and SGD for the discriminators."""
        modules = [*nets, self.tower] if self.settings.whole_nets else nets
        groups = [{"params": list(module.requires_grad_().parameters())} for module in modules]
        adam = torch.optim.AdamW(groups, self.settings.lr, weight_decay=WEIGHT_DECAY, fused=True)
        if not self.discriminators:
            return [adam]
        parameters = self.discriminators.requires_grad_().parameters()
        return [adam, create_sgd(parameters, DISCRIMINATOR_LR, DISCRIMINATOR_DECAY)]

    def train_networks(self, tasks: Sequence[Task]) -> None:
        """Eq. 7 on the last of `tasks`, with the others as replay.

        The discriminators step with the networks, not after them as in Algorithm 1: otherwise G
        would face discriminators that were never trained on this task.
        """
        classes = self.get_seen_classes()
        images = ConcatDataset[Tensor]([task.images for task in tasks])
        labels = torch.cat([task.labels for task in tasks])
        all_targets = {
            "class": torch.searchsorted(classes, labels),  # indices into `classes`
            "domain": torch.cat([task.domains for task in tasks]),
            "task": torch.cat([torch.full_like(task.labels, t) for t, task in enumerate(tasks)]),
        }
        nets = [*self.local_nets[len(tasks) - 1 : len(tasks)], self.global_net]  # L_t and G
        batches = self.sample_batches(labels)
        optimizers = self.create_optimizers(nets)
        scheduler = create_scheduler(optimizers[0], len(batches))

        fixed_text = self.text[classes]
        steps = self.runtime.track("networks", len(batches))
        for _, (indices, x) in zip(steps, self.runtime.load(images, batches, True), strict=True):
            targets = {
                name: values[indices].to(x.device, non_blocking=True)
                for name, values in all_targets.items()
            }
            z = [self.runtime.encode(net, x) for net in nets]
            text = self.encode_class_prompts(classes) if self.settings.whole_nets else fixed_text
            self.runtime.step(self.compute_losses(x, z, text, targets), len(x), *optimizers)
            scheduler.step()
        self.requires_grad_(False)
        if self.settings.whole_nets:
            self.update_text_embeddings()

    @torch.no_grad()
    def encode_images(
        self, nets: Sequence[nn.Module], images: Images, cache: FeatureCache
    ) -> list[Tensor]:
        """Each network's features [N, D]. One pass over the images adds those not in `cache`."""
        if missing := [net for net in nets if net not in cache]:
            batches = torch.arange(len(images)).split(self.settings.micro_batch)
            loaded = self.runtime.load(images, batches, False)
            outputs = [[self.runtime.forward(net, x) for net in missing] for _, x in loaded]
            cache.update(zip(missing, map(torch.cat, zip(*outputs, strict=True)), strict=True))
        return [cache[net] for net in nets]

    def encode_for_tasks(
        self, images: Images, cache: FeatureCache
    ) -> tuple[Tensor, Iterable[Tensor]]:
        """z_G, and for each finished task [z_t, z_G], or z_G without local nets."""
        nets = [self.global_net, *self.local_nets[: int(self.finished)]]
        shared, *local = self.encode_images(nets, images, cache)
        joined = (torch.cat([z_t, shared], 1) for z_t in local)  # one in memory at a time
        return shared, joined if local else [shared] * int(self.finished)

    def compute_routed_logits(
        self, images: Images, task_ids: Tensor, cache: FeatureCache | None = None
    ) -> Tensor:
        """[N, C], as in Section 3.1: the task id selects the local net, and all classes compete."""
        shared, features = self.encode_for_tasks(images, {} if cache is None else cache)
        logits = compute_similarities(shared, self.text, self.temperature)
        for t, z in enumerate(features):
            logits[task_ids == t] = compute_similarities(
                z[task_ids == t], self.text, self.temperature
            )
        return logits

    def logits(self, images: Images, cache: FeatureCache | None = None) -> Tensor:
        """[N, C], without a task id: each local net scores its own classes, and G the unseen."""
        shared, features = self.encode_for_tasks(images, {} if cache is None else cache)
        logits = compute_similarities(shared, self.text, self.temperature)
        for classes, z in zip(self.tasks, features, strict=False):
            logits[:, classes] = compute_similarities(z, self.text[classes], self.temperature)
        return logits

    def get_learned_state(self) -> dict[str, Tensor]:
        """The state dict, without the modules that still equal CLIP's."""
        future_tasks = range(int(self.finished), len(self.tasks))
        unchanged = ("frozen_net.", *(f"local_nets.{t}." for t in future_tasks))
        if not self.settings.whole_nets:
            unchanged += ("tower.",)
        state = self.state_dict()
        return {name: state[name] for name in state if not name.startswith(unchanged)}

    def load_learned_state(self, state: dict[str, Tensor]) -> None:
        self.finished.copy_(state.get("finished", self.finished))
        if mismatched := state.keys() ^ self.get_learned_state().keys():
            raise RuntimeError(f"missing or unexpected keys in DIN's state: {sorted(mismatched)}")
        self.load_state_dict(self.state_dict() | state)


# Algorithm 1


def train(model: PublishedDIN, tasks: Iterable[Task]) -> Iterator[int]:
    """Yield each task's index once it is trained."""
    replay: list[Task] = []
    for t, task in enumerate(tasks):  # lines 1 and 2
        torch.manual_seed(1000 * model.settings.seed + t)
        train_task(model, task, replay)
        replay.append(sample_examples(task, model.settings.replay, model.settings.seed))  # line 9
        yield t


def train_task(model: PublishedDIN, task: Task, replay: Sequence[Task]) -> None:
    settings = model.settings
    if len(task.labels):
        model.seen[task.labels] = True
        if settings.prompts != "none":
            model.train_prompts(sample_examples(task, settings.shots, settings.seed))  # lines 3, 4
        model.train_networks([*replay, task])  # lines 5 to 8
    model.finished.add_(1)


def sample_examples(task: Task, count: int, seed: int) -> Task:
    """At most `count` random images of each class and domain, in one tensor."""
    keys = list(zip(task.labels.tolist(), task.domains.tolist(), strict=True))
    groups: dict[tuple[int, int], list[int]] = {}
    for index in torch.randperm(len(keys), generator=torch.Generator().manual_seed(seed)).tolist():
        groups.setdefault(keys[index], []).append(index)
    indices = sorted(index for group in groups.values() for index in group[:count])
    images = torch.stack([task.images[index] for index in indices]) if indices else torch.empty(0)
    return Task(images, task.labels[indices], task.domains[indices])


def shuffle_batches(count: int, size: int, epochs: int, min_steps: int = 0) -> list[Tensor]:
    """Each step's indices. All batches have one size, so that compiled code is reused."""
    size = min(size, count)
    steps = max(math.ceil(epochs * count / size), min_steps)
    order = torch.cat([torch.randperm(count) for _ in range(1 + steps * size // count)])
    return list(order.split(size)[:steps])


def create_sgd(parameters: Any, lr: float, decay: float = 0, nesterov: bool = False) -> Optimizer:
    """The fused kernel leaves the momentum uninitialized if the scaler skips the first step."""
    optimizer = torch.optim.SGD(parameters, lr, MOMENTUM, 0, decay, nesterov, fused=True)
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def create_scheduler(optimizer: Optimizer, step_count: int) -> torch.optim.lr_scheduler.LambdaLR:
    def compute_factor(step: int) -> float:
        warmup = min((step + 1) / WARMUP_STEPS, 1)
        return warmup * (1 + math.cos(math.pi * step / max(step_count, 1))) / 2

    return torch.optim.lr_scheduler.LambdaLR(optimizer, compute_factor)


class Runtime:
    """Executes steps, in mixed precision on CUDA. Subclass it to augment, compile or log."""

    def __init__(self, device: torch.device, micro_batch: int) -> None:
        self.device = device
        self.micro_batch = micro_batch
        self.dtype = torch.float16 if device.type == "cuda" else torch.float32

    def autocast(self) -> torch.autocast:
        device_type = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(device_type, self.dtype, enabled=self.dtype != torch.float32)

    def load(
        self, images: Images, batches: Sequence[Tensor], training: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's indices, and its images on the device."""
        loader = DataLoader(images, batch_sampler=[indices.tolist() for indices in batches])
        return zip(batches, (x.to(self.device, torch.float32) for x in loader), strict=True)

    def forward(self, net: nn.Module, x: Tensor) -> Tensor:
        with self.autocast():
            return net(x).float()  # the losses are computed in float32

    def encode(self, net: nn.Module, x: Tensor) -> Tensor:
        """Above `micro_batch` images, activations are recomputed in the backward pass."""
        if x.dim() == 2 or len(x) <= self.micro_batch:
            return self.forward(net, x)
        parts = x.split(self.micro_batch)
        return torch.cat(
            [checkpoint(self.forward, net, part, use_reentrant=False) for part in parts]
        )

    def reset_scaler(self) -> None:
        self.scaler = torch.GradScaler(self.device.type, 2**10, enabled=self.dtype == torch.float16)

    def track(self, phase: str, step_count: int) -> Iterable[int]:
        """Start a training loop."""
        self.reset_scaler()
        return trange(step_count, desc=phase, leave=False, disable=None, delay=1)

    def step(self, losses: Losses, image_count: int, *optimizers: Optimizer) -> None:
        self.backward(torch.stack(list(losses.values())).sum(), optimizers)
        for optimizer in optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.log(losses, image_count, optimizers[0].param_groups[-1]["lr"])

    def backward(self, loss: Tensor, optimizers: Sequence[Optimizer]) -> None:
        self.scaler.scale(loss).backward()

    def log(self, losses: Losses, image_count: int, lr: float) -> None:
        if not torch.stack(list(losses.values())).isfinite().all():
            raise FloatingPointError(f"Non-finite loss in {losses}; reduce lr (now {lr:g}).")


# Our additions, which make a short run on frozen features work. `PAPER` turns them all off.


@dataclass(frozen=True)
class Settings(PublishedSettings):
    softening: Annotated[float, "ours: multiplies tau in training", 1e-3] = 1.2
    balanced: Annotated[bool, "ours: sample classes uniformly; replay bypasses L_t"] = True
    centred: Annotated[bool, "ours: subtract the batch mean in Eqs. 3 to 5"] = True
    discriminator_adam: Annotated[bool, "ours: train the discriminators with AdamW"] = True
    local_speed: Annotated[float, "ours: L_t's learning rate relative to G's"] = 1.0
    global_weight: Annotated[float, "ours: of Eq. 6 on z_G and the templates"] = 3.0
    clip_weight: Annotated[float, "ours: of z_G's cosine distance to frozen CLIP"] = 100.0
    from_templates: Annotated[bool, "ours: prompts learn an offset from the templates"] = True
    gated: Annotated[bool, "ours: without a task id, G selects the task"] = True


PAPER = Settings(  # Appendix A. It gives no lambdas, so they are ACL's.
    whole_nets=True,
    prompt_tokens=16,
    prompt_epochs=200,
    prompt_batch=256,
    prompt_lr=2e-3,
    replay=1,
    epochs=25,
    min_steps=0,
    batch_size=256,
    micro_batch=32,
    lr=5e-7,
    softening=1.0,
    balanced=False,
    centred=False,
    discriminator_adam=False,
    local_speed=1.0,
    global_weight=0.0,
    clip_weight=0.0,
    from_templates=False,
    gated=False,
)


class DIN(PublishedDIN):
    settings: Settings

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.training_temperature *= self.settings.softening
        self.offsets = nn.Buffer(torch.zeros_like(self.text))

    def encode_class_prompts(self, classes: Tensor) -> Tensor:
        offsets = self.offsets[classes.to(self.offsets.device, non_blocking=True)]
        return super().encode_class_prompts(classes) + offsets

    def train_prompts(self, sample: Task) -> None:
        if self.settings.from_templates:  # one prompt is a worse start than the templates' mean
            classes = sample.labels.unique()
            initial_text = self.encode_class_prompts(classes)
            self.offsets[classes] += self.template_text[classes] - initial_text
        super().train_prompts(sample)

    def compute_losses(self, x: Tensor, z: list[Tensor], text: Tensor, targets: Targets) -> Losses:
        if self.settings.balanced and self.local_nets:  # keep L_t specific to its task
            z = [z[0].where(targets["task"][:, None] == self.finished, z[1]), z[1]]
        losses = super().compute_losses(x, z, text, targets)
        if self.settings.global_weight:
            templates, tau = self.template_text[self.seen], self.training_temperature
            loss = compute_contrastive_loss(z[-1], templates, targets["class"], tau)
            losses["global"] = self.settings.global_weight * loss
        if self.settings.clip_weight:  # G scores the unseen classes, so it must stay near CLIP
            cosines = F.cosine_similarity(z[-1], self.runtime.encode(self.frozen_net, x))
            losses["clip"] = self.settings.clip_weight * (1 - cosines).mean()
        return losses

    def compute_regularizers(self, z: list[Tensor], targets: Targets) -> Losses:
        if self.settings.centred:  # otherwise a constant offset minimizes Eq. 5
            z = [features - features.mean(0) for features in z]
        return super().compute_regularizers(z, targets)

    def sample_batches(self, labels: Tensor) -> list[Tensor]:
        batches = super().sample_batches(labels)
        if not self.settings.balanced:
            return batches
        weights = 1 / labels.bincount()[labels]  # replay examples are otherwise underrepresented
        size = self.settings.batch_size
        return list(torch.multinomial(weights, len(batches) * size, replacement=True).split(size))

    def create_optimizers(self, nets: list[nn.Module]) -> list[Optimizer]:
        optimizers = super().create_optimizers(nets)
        if self.local_nets:
            optimizers[0].param_groups[0]["lr"] *= self.settings.local_speed
        if self.discriminators and self.settings.discriminator_adam:  # SGD needs a longer run
            options: Any = {"lr": DISCRIMINATOR_LR, "weight_decay": DISCRIMINATOR_DECAY}
            parameters = self.discriminators.parameters()
            optimizers[1] = torch.optim.AdamW(parameters, fused=True, **options)
        return optimizers

    def logits(self, images: Images, cache: FeatureCache | None = None) -> Tensor:
        cache = {} if cache is None else cache
        logits = super().logits(images, cache)
        if not self.settings.gated:
            return logits
        score = partial(compute_similarities, text=self.template_text, temperature=self.temperature)
        reference = score(cache[self.global_net])
        for task in self.tasks[: int(self.finished)]:  # not calibrated against each other
            if classes := [label for label in task if self.seen[label]]:
                logits[:, classes] = align_max_logits(logits[:, classes], reference[:, classes])
        # Training raises the seen classes' logits, so frozen CLIP decides between seen and unseen.
        seen, unseen = self.seen, ~self.seen
        if seen.any() and unseen.any():
            frozen = score(*self.encode_images([self.frozen_net], images, cache))
            frozen += (reference[:, seen].amax(1) - frozen[:, seen].amax(1))[:, None]
            logits[:, unseen] = align_max_logits(reference[:, unseen], frozen[:, unseen])
        return logits


def align_max_logits(logits: Tensor, reference: Tensor) -> Tensor:
    """Shift each row of `logits` so that its maximum equals that of `reference`."""
    return logits - logits.amax(1, keepdim=True) + reference.amax(1, keepdim=True)
