"""One run: give a method its tasks, score it on the target, and checkpoint it."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from din_cocoa import data, methods, prototypes
from din_cocoa.classifier import model_file
from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.encoders.image_loader import BatchLoader
from din_cocoa.encoders.image_set import FeatureSet, ImageSet
from din_cocoa.encoders.pixel_cache import PixelCache
from din_cocoa.experiments import scoring
from din_cocoa.experiments.checkpoint import Checkpoint
from din_cocoa.inputs import splits
from din_cocoa.inputs.records import Record
from din_cocoa.inputs.splits import Split
from din_cocoa.interface import Examples, Method, Sample, Setup, trains_whole_nets
from din_cocoa.runtime import Runtime
from din_cocoa.sources import domainnet
from din_cocoa.utils import distributed, serialization
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
PROTOCOLS = scoring.PROTOCOLS
SAMPLE_COMPONENTS = 20  # of the features kept for a plot, so that they fit a result file


class Experiment:
    """One run's data. `extractor` is None for a data set without images."""

    def __init__(
        self,
        run: Run,
        settings: Any,
        split: Split,
        extractor: FeatureExtractor | None,
        runtime_config: RuntimeConfig,
    ) -> None:
        self.run = run
        self.settings = settings
        self.split = split
        self.extractor = extractor
        self.runtime_config = runtime_config
        self.pixel_cache = PixelCache(runtime_config.cache / "pixels", runtime_config.cache_gb / 2)
        self.is_continual = run.setting == "continual"
        self.reads_pixels = trains_whole_nets(settings)
        self.has_text_encoder = extractor is not None and extractor.backbone.has_text_encoder
        self.scores_frozen = self.has_text_encoder and (self.is_continual or not self.reads_pixels)
        if self.is_continual and not self.has_text_encoder:
            raise InputError(f"--setting continual needs a CLIP backbone; got {run.backbone}")
        needs_images = self.reads_pixels or getattr(settings, "encoder", None) == "rot"
        if needs_images and extractor is None:
            raise InputError(f"--whole-nets and --encoder rot need images, and {run.data} has none")

        class_count = len(split.classes)
        self.domains = sorted({record.domain for record in split.train})
        self.tasks = [sorted({record.label for record in split.train})]
        self.candidates = list(range(class_count))
        if self.is_continual:
            self.tasks = split.tasks or data.split_tasks(
                class_count, run.tasks or 1, run.class_seed
            )
        elif run.setting != "dg":
            self.candidates = list(split.unseen or ())
        self.target = self.load_images(split.test, self.scores_frozen or not self.reads_pixels)
        if not self.target.records:
            raise InputError(f"no image in target {run.target} can be read")
        self.seen_target = self.load_images(split.seen_test, not self.reads_pixels)
        self.counts = {"train": 0, "test": len(self.target.records), "also_in_target": 0}

    def load_images(self, records: list[Record], encode: bool) -> Any:
        if self.extractor is None:
            assert self.split.features is not None
            return FeatureSet(records, self.split.features)
        return ImageSet(self.extractor.extract(records, encode), self.extractor, self.pixel_cache)

    def load_source_examples(self, records: list[Record]) -> Examples:
        """Without the images that the target also has."""
        images = self.load_images(records, encode=not self.reads_pixels)
        if isinstance(images, ImageSet):
            in_target = {pixels for _, pixels in self.target.digests + self.seen_target.digests}
            indices = [i for i, (_, pixels) in enumerate(images.digests) if pixels not in in_target]
            self.counts["also_in_target"] += len(images) - len(indices)
            images = images.select(indices)
        domain_ids = {name: index for index, name in enumerate(self.domains)}
        domains = [domain_ids.get(record.domain, 0) for record in images.records]
        return Examples(images, get_labels(images), torch.tensor(domains, dtype=torch.long))

    def iterate_tasks(self) -> Iterator[Examples]:
        run = self.run
        parts = splits.split_records_by_task(
            self.split.train, self.tasks, not run.non_uniform, run.seed
        )
        for task in map(self.load_source_examples, parts):
            self.counts["train"] += len(task.labels)
            yield task

    def load_class_vectors(self, device: torch.device) -> Tensor:
        classes, templates = self.split.classes, self.split.templates
        if self.run.vectors == "one-hot":
            return torch.eye(len(classes))
        if self.run.vectors == "word2vec":
            return F.normalize(domainnet.load_word2vec(classes, self.runtime_config), dim=1)
        if self.run.vectors == "attributes":
            if self.split.attributes is None:
                raise InputError(f"{self.run.data} has no attributes; use --vectors clip")
            return F.normalize(self.split.attributes, dim=1)
        if self.extractor and self.has_text_encoder:
            return self.extractor.encode_classes(classes, templates)
        return Backbone("RN50", device).encode_classes(classes, templates)

    def create_runtime(self, device: torch.device, directory: Path) -> Runtime:
        encoder = self.extractor.backbone.first if self.extractor and self.reads_pixels else None
        augment = getattr(self.settings, "augment", True)
        use_compile = self.runtime_config.compile
        use_compile = device.type == "cuda" if use_compile is None else use_compile
        return Runtime(
            device,
            getattr(self.settings, "micro_batch", 64),
            self.run.precision,
            use_compile=use_compile and self.reads_pixels,
            loader=BatchLoader(device, encoder, augment, augment and self.run.setting == "dg"),
            is_data_parallel=distributed.is_cooperating,
            log_file=directory / "log.jsonl" if distributed.is_main_process() else None,
        )

    def create_setup(self, device: torch.device, directory: Path) -> Setup:
        validation = None
        if not self.is_continual and self.reads_pixels:
            seen = set(self.tasks[0])
            examples = self.load_source_examples(
                [r for r in self.split.validation if r.label in seen]
            )
            validation = examples if len(examples.labels) else None
        return Setup(
            name=self.run.method,
            setting=self.run.setting,
            classes=self.split.classes,
            tasks=self.tasks,
            candidates=self.candidates,
            domains=self.domains,
            vectors=self.load_class_vectors(device),
            are_text=self.run.vectors == "clip" and self.has_text_encoder,
            backbone=self.extractor.backbone if self.extractor else None,
            device=device,
            runtime=self.create_runtime(device, directory),
            adapt=self.run.adapt,
            templates=self.split.templates,
            validation=validation,
        )

    def compute_frozen_row(self, images: Any, classes: Any = slice(None)) -> dict[str, Tensor]:
        if not (self.extractor and self.scores_frozen):
            return {}
        text = self.extractor.encode_classes(self.split.classes, self.split.templates)[classes]
        scale = self.extractor.backbone.scale
        return {"frozen": prototypes.compute_zero_shot_logits(images.views[0], text, scale)}

    def compute_logits(self, method: Method) -> dict[str, Tensor]:
        rows = {name: logits.cpu() for name, logits in method.logits(self.target).items()}
        rows |= self.compute_frozen_row(self.target, self.candidates)
        if not rows:
            raise InputError("--method frozen needs images and a CLIP backbone")
        return rows

    def score_task(self, method: Method, scores: dict[str, Any]) -> None:
        labels = get_labels(self.target)
        task_ids = scoring.get_task_ids(labels, self.tasks)
        rows = self.compute_logits(method)
        routed = rows | method.compute_routed_logits(self.target, task_ids)
        for name, logits in rows.items():
            scoring.append_task_scores(scores, name, logits, routed[name].cpu(), labels, self.tasks)

    def score_stages(self, method: Method) -> dict[str, Any]:
        labels = get_labels(self.target)
        scores = {
            name: scoring.score_predictions(torch.tensor(self.candidates)[logits.argmax(1)], labels)
            for name, logits in self.compute_logits(method).items()
        }
        if self.seen_target.records:
            seen, unseen = (
                method.compute_generalized_logits(images) | self.compute_frozen_row(images)
                for images in (self.seen_target, self.target)
            )
            seen_labels = get_labels(self.seen_target)
            for name in seen:
                scores[name] |= scoring.score_generalized(
                    seen[name], seen_labels, unseen[name], labels
                )
        return {"tasks": [self.tasks[0], labels.unique().tolist()], "scores": scores}


def get_labels(images: ImageSet | FeatureSet) -> Tensor:
    return torch.tensor([record.label for record in images.records], dtype=torch.long)


def train_method(
    experiment: Experiment, method: Method, checkpoint: Checkpoint, shared_stage: Path | None
) -> None:
    """`shared_stage` holds the first stage, for all runs that would train the same one."""
    state = checkpoint.load() or (checkpoint.load(shared_stage) if shared_stage else {})
    if state:
        method.load_state(state)
        shared_stage = None
    del state
    start_time = time.monotonic()
    for stage_count, stage in enumerate(method.fit(experiment.iterate_tasks()), 1):
        message = f"  {stage} trained"
        if experiment.is_continual:
            experiment.score_task(method, checkpoint.scores)
            remaining = len(experiment.tasks) - scoring.count_scored_tasks(checkpoint.scores)
            seconds = round((time.monotonic() - start_time) / stage_count * remaining)
            message += f"; about {timedelta(seconds=seconds)} left" if remaining else ""
        checkpoint.save(method.get_state(), shared_stage if stage_count == 1 else None)
        if distributed.is_main_process():
            logger.info(message)
    if not experiment.counts["train"]:
        raise InputError("every training image is unreadable, or is also in the target")


def compress_sample(sample: Sample, classes: list[str]) -> dict[str, Any]:
    features = F.normalize(sample.features.cpu().double(), dim=1)
    left, singular_values, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    points = (left * singular_values)[:, :SAMPLE_COMPONENTS].round(decimals=3)
    names = [classes[label] for label in sample.labels]
    return {"points": points.tolist(), "classes": names, "domains": sample.domains}


def run_experiment(
    run: Run,
    settings: Any,
    split: Split,
    extractor: FeatureExtractor | None,
    runtime_config: RuntimeConfig,
    device: torch.device,
    directory: Path,
    inputs_digest: str,
    code: str,
) -> dict[str, Any]:
    """Train and score, and return those entries of the result file."""
    experiment = Experiment(run, settings, split, extractor, runtime_config)
    setup = experiment.create_setup(device, directory)
    torch.manual_seed(run.seed)
    method = methods.get_method_class(run)(setup, settings).to(device)
    shared_stage = None
    if stage_settings := method.get_first_stage_settings():
        parts = (replace(run, method="", changes={}), stage_settings, inputs_digest, code)
        name = f"{serialization.compute_digest(*parts)}.safetensors"
        shared_stage = runtime_config.out / "encoders" / name
    path = directory / "checkpoint.safetensors"
    checkpoint = Checkpoint(path, lambda: extractor.seconds if extractor else 0)
    train_method(experiment, method, checkpoint, shared_stage)

    if experiment.is_continual:
        result = {"tasks": experiment.tasks} | checkpoint.scores
    else:
        result = experiment.score_stages(method)
    result["seconds"] = round(checkpoint.seconds, 1)
    result["images"] = experiment.counts
    tested = {record.label for record in experiment.target.records}
    result["classes_without_test_images"] = len(set(experiment.candidates) - tested)
    if sample := method.sample_features(experiment.target):
        result["sample"] = compress_sample(sample, split.classes)
    if (readout := method.get_readout()) and distributed.is_main_process():
        model_file.create_from_readout(readout).save(directory / "model.safetensors")
    return result
