"""Convert models and DIN runs of formats 1 and 2 when they are opened."""

import json
import math
import re
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from din_cocoa import clip_model, prototypes
from din_cocoa.algorithms import din_adapter
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.encoders.feature_extraction import batched
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.inputs.image_decoding import load_record
from din_cocoa.utils import serialization
from din_cocoa.utils.serialization import Header

Tensors = dict[str, Tensor]
CENTER_CROP_DATASETS = ("domainnet", "domainnet126", "domainnet-ls", "cub-c", "pacs")
READOUT_KEYS = {r"^fitted\.taught$": "fitted.seen", r"\.factor$": ".cholesky_factor"}
TOWER_KEYS = {  # of format 1's image towers and heads
    r"^trunk\.": "body.",
    r"^(head\.)?c_proj\.": "projection.",
    r"^(head\.)?proj$": "projection.weight",
    r"^(head\.|(?!body|projection))": "pool.",
}
PIXEL_BATCH_SIZE = 8


def rename_key(key: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        key = re.sub(pattern, replacement, key, count=1)
    return key


def compute_prior(moments: list[prototypes.Moments], text: Tensor) -> Tensor:
    """Format 1's fixed rule for the read-out's log weights."""
    means, text = moments[0].means().float(), text[moments[0].seen]
    count = max(float(moments[0].counts.sum()), 1)
    reliability = math.exp(-2 * len(means) / count) * count / (count + 60)
    agreement = F.cosine_similarity(means - means.mean(0), text - text.mean(0)).mean().nan_to_num()
    chance_agreement = 4 / math.sqrt(max(means.numel(), 1))
    name_fit = float(((agreement - chance_agreement) / 0.05).clamp(0, 1))
    text_weight = max(name_fit * (1 - 0.65 * reliability), 0.02)
    view_weight = max(50 * reliability, prototypes.PRIOR_WEIGHT) / len(moments)
    return torch.tensor([text_weight, *[view_weight] * len(moments)]).log()


def synthesize_features(moments: prototypes.Moments, labels: Tensor) -> Tensor:
    """[N, D] features, for `labels`, that have exactly these class means and this scatter."""
    counts = moments.counts.clamp(min=1)[:, None]
    means = moments.sums / counts
    eigenvalues, eigenvectors = torch.linalg.eigh(moments.products - moments.sums.T @ means)
    rank = min(len(labels) - int(moments.seen.sum()), len(eigenvalues))
    factor = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).flip(1)[:, :rank].float()
    noise = torch.randn(len(labels), rank, generator=torch.Generator().manual_seed(0))
    noise -= (torch.zeros(len(means), rank).index_add_(0, labels, noise) / counts.float())[labels]
    return means.float()[labels] + torch.linalg.qr(noise).Q @ factor.T


def expand_sums(tensors: Tensors, header: Header, sums: Header) -> list[list[str]]:
    """Replace format 1's sums by a synthetic vector for each photo. Returns the photos' rows."""
    moments = [prototypes.Moments(len(sums["classes"]), width) for width in header["widths"]]
    nn.ModuleList(moments).load_state_dict(serialization.strip_prefix("moments.", tensors))
    if "prior" not in tensors:
        tensors["prior"] = compute_prior(moments, tensors["text"])
    counts = moments[0].counts.round().long()
    labels = torch.arange(len(counts)).repeat_interleave(counts)
    vectors = prototypes.quantize_views([synthesize_features(view, labels) for view in moments])
    tensors["vectors"] = torch.cat([tensors.get("vectors", vectors[:0]), vectors])

    digests: dict[str, list[str]] = {name: [] for name in sums["classes"]}
    for digest, names in sums["files"].items():
        for name in names:
            digests[name].append(digest)
    names = [sums["classes"][label] for label in labels.tolist()]
    return [[name, "", "", "", (digests[name] or [""]).pop(), ""] for name in names]


def migrate_model(tensors: Tensors, header: Header, run_result: Path | None) -> None:
    """Convert a model to the current format in place. Its calibration is left to be fitted."""
    if header["format"] == serialization.FORMAT:
        return
    if header["format"] == 1:
        is_named = header["backbone"] in clip_model.MODELS
        header["weights"] = {} if is_named else {"crc32": header["weights"], "config": {}}
        header["sums"] = {"classes": header["classes"], "files": {}}
        for *digest, label in tensors["images"].tolist():
            names = header["sums"]["files"].setdefault(bytes(digest).hex(), [])
            names.append(header["classes"][label])

    photos = json.loads(tensors["photos"].numpy().tobytes()) if "photos" in tensors else []
    photos = [[*photo, f"{photo[5]}/{photo[2]}"] for photo in photos]  # the path is a guess
    if "sums" in header:
        photos += expand_sums(tensors, header, header["sums"])
    tensors["photos"] = torch.frombuffer(bytearray(json.dumps(photos).encode()), dtype=torch.uint8)
    for key in list(tensors):
        tensor = tensors.pop(key)
        tensors["background_text" if key == "rivals" else rename_key(key, READOUT_KEYS)] = tensor

    header["renames"] = {}
    header["preprocessing"] = "unknown"
    if run_result:
        is_cropped = serialization.load_result(run_result)["config"]["data"] in CENTER_CROP_DATASETS
        header["preprocessing"] = "center" if is_cropped else "whole"


def load_din_run(
    result: Header, state: Tensors, backbone: Backbone
) -> Callable[[ImageSet], Tensor]:
    """A function from images to a finished DIN run's task-free logits."""
    if result["format"] > 1:
        return din_adapter.load_trained_din(result, state, backbone)

    # Format 1's networks began at the pooling layer or were whole, and a matrix merged z_t and z_G.
    clip = backbone.clip.model
    state = {name: tensor.to(backbone.device) for name, tensor in state.items()}
    is_whole = any(name.startswith("networks.global_net.trunk.") for name in state)

    def load_network(prefix: str) -> nn.Module:
        weights = {
            rename_key(name, TOWER_KEYS): tensor.T if name in ("proj", "head.proj") else tensor
            for name, tensor in serialization.strip_prefix(f"networks.{prefix}.", state).items()
        }
        visual = clip.visual
        body = deepcopy(visual.body) if is_whole else nn.Identity()
        tower = clip_model.ImageTower(
            body, *deepcopy((visual.pool, visual.projection)), visual.size
        )
        tower.load_state_dict(weights)
        return tower if is_whole else nn.Sequential(tower.pool, tower.projection)

    global_network = load_network("global_net")
    task_count = len(serialization.strip_prefix("networks.merges.", state))
    local_networks = [load_network(f"local_nets.{task}") for task in range(task_count)]
    text = F.normalize(state["text"], dim=1)

    def compute_batch_logits(pixels: Tensor) -> Tensor:
        inputs = pixels if is_whole else clip.visual.body(pixels)[0]
        shared = global_network(inputs)
        logits = prototypes.compute_zero_shot_logits(shared, text, backbone.scale)
        for task, local_network in enumerate(local_networks):
            labels = [label for label in result["tasks"][task] if state["seen"][label]]
            features = torch.cat([local_network(inputs), shared], 1)
            merged = F.linear(features, state[f"networks.merges.{task}"])
            task_logits = prototypes.compute_zero_shot_logits(merged, text, backbone.scale)
            logits[:, labels] = task_logits[:, labels]
        return logits

    @torch.no_grad()
    def compute_logits(images: ImageSet) -> Tensor:
        batches = []
        for records in batched(images.records, PIXEL_BATCH_SIZE):
            pixels = [
                backbone.first.preprocess_to_square(load_record(record), record.whole)
                for record in records
            ]
            batches.append(compute_batch_logits(torch.stack(pixels).to(backbone.device)))
        return torch.cat(batches)

    return compute_logits
