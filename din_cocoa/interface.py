"""The base class of methods, and the data that a method receives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from din_cocoa import clip_model
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.runtime import Runtime

Stage = tuple[str, Callable[[], None]]  # a name, and the function that trains it


@dataclass(frozen=True)
class Examples:
    """One task's data."""

    images: Any  # an ImageSet, or a FeatureSet for a data set without images
    labels: Tensor
    domains: Tensor

    @cached_property
    def features(self) -> Tensor:
        """Frozen features of unit norm, on the labels' device."""
        return F.normalize(self.images.features.to(self.labels.device, torch.float32), dim=1)


class Setup(NamedTuple):
    name: str  # the method's, which labels its row of scores
    setting: str
    classes: list[str]
    tasks: list[list[int]]  # each task's labels
    candidates: list[int]  # the labels that are scored
    domains: list[str]  # the source domains
    vectors: Tensor  # [C, A], of unit norm
    are_text: bool  # whether `vectors` are the backbone's text embeddings
    backbone: Backbone | None  # None for a data set without images
    device: torch.device
    runtime: Runtime
    adapt: bool = False
    templates: tuple[str, ...] = clip_model.TEMPLATES
    validation: Examples | None = None  # of the source domains, to select an epoch


class Sample(NamedTuple):
    """Features for a t-SNE plot."""

    features: Tensor
    labels: list[int]
    domains: list[str]


@dataclass(frozen=True)
class Settings:
    seed: int = 0


class Method(nn.Module):
    """A continual run has several tasks, and the other settings have one."""

    fast: ClassVar[Any] = Settings()  # its settings in each recipe
    paper: ClassVar[Any] = None  # by default, the same as `fast`
    accepts_any_vectors: ClassVar[bool] = (
        False  # whether it accepts class vectors other than CLIP's text
    )
    supports_data_parallel: ClassVar[bool] = False  # whether its whole networks train data-parallel
    first_encoder_only: ClassVar[bool] = False  # whether its own row ignores a second encoder

    def __init__(self, setup: Setup, settings: Any) -> None:
        super().__init__()
        self.setup = setup
        self.settings = settings
        self.runtime = setup.runtime
        self.finished = nn.Buffer(torch.tensor(0))  # stages

    @classmethod
    def get_defaults(cls, recipe: str | None, changes: dict[str, Any]) -> Any:
        """The recipe's settings, with those of a data set's `changes` that the method has."""
        settings = (cls.paper or cls.fast) if recipe == "paper" else cls.fast
        names = {field.name for field in fields(settings)}
        return replace(settings, **{name: changes[name] for name in changes.keys() & names})

    def fit(self, tasks: Iterable[Examples]) -> Iterator[str]:
        """Yield each stage's name once it is trained. Stages of a loaded checkpoint are skipped."""
        for index, (name, train_stage) in enumerate(self.iterate_stages(tasks)):
            if index == self.finished:
                torch.manual_seed(1000 * self.settings.seed + index)
                self.runtime.stage = name
                train_stage()
                self.finished.add_(1)
                yield name

    def iterate_stages(self, tasks: Iterable[Examples]) -> Iterator[Stage]:
        for number, task in enumerate(tasks, 1):
            yield f"task {number}", partial(self.train_task, task)
            self.store_task(task)

    def train_task(self, task: Examples) -> None:
        """Update the state that the checkpoint holds."""

    def store_task(self, task: Examples) -> None:
        """Keep data for later tasks. This is also called for the tasks that a resumed run skips."""

    def logits(self, images: Any) -> dict[str, Tensor]:
        """Over the candidates, for each row of the table. A run always passes the same images."""
        return {}

    def compute_routed_logits(self, images: Any, task_ids: Tensor) -> dict[str, Tensor]:
        """For the rows whose networks depend on the task id."""
        return {}

    def compute_generalized_logits(self, images: Any) -> dict[str, Tensor]:
        """Over the seen and the unseen classes, in the zero-shot settings."""
        return {}

    def get_state(self) -> dict[str, Tensor]:
        return self.state_dict()

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.load_state_dict(state)

    def get_first_stage_settings(self) -> Any:
        """If not None, runs that agree in these settings share their first stage."""
        return None

    def sample_features(self, images: Any) -> Sample | None:
        return None

    def get_readout(self) -> Any:
        """Its `Readout`, if `predict` can use the finished run."""
        return None


def trains_whole_nets(settings: Any) -> bool:
    """Such a method reads pixels, so images are encoded for it only on demand."""
    return getattr(settings, "whole_nets", False)
