"""Backbone names, and the weights and configuration files that they refer to."""

import json
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from din_cocoa import clip_model
from din_cocoa.utils import serialization
from din_cocoa.utils.errors import InputError

IMAGENET_MODELS = {  # name: (hub repository, commit)
    "resnet50": ("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
    "resnet18": ("timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807"),
}
DINOV2_MODELS = {
    "dinov2-small": ("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "dinov2-base": ("facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
}
NAMES = (*clip_model.MODELS, *IMAGENET_MODELS)
HUB_PREFIX = "hf-hub:"
CONFIG_FILE = "open_clip_config.json"
WEIGHTS_FILES = (clip_model.WEIGHTS_FILE, "open_clip_pytorch_model.bin")
OPTIONAL_TOKENIZER_FILES = (
    "tokenizer.json",
    "special_tokens_map.json",
    "vocab.txt",
    "spiece.model",
)
PLAIN_KEYS = {  # of open_clip's configuration; any other key changes the architecture
    "model_cfg": {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"},
    "vision_cfg": {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"},
    "text_cfg": {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"},
}
PLAIN_VALUES = {
    "context_length": clip_model.CONTEXT_LENGTH,
    "interpolation": "bicubic",
    "resize_mode": "shortest",
}
OPENAI_CHECKSUMS = {3058624479, 1629097086, 1785658251}  # CRC-32 of the float16 text projections


def split_backbone_name(name: str) -> tuple[str, str | None]:
    """The first encoder's name, and the second's if there is one."""
    first, plus, second = name.rpartition("+")
    return (first, second) if plus and second in DINOV2_MODELS else (name, None)


def resolve_hub_name(name: str) -> tuple[str, str]:
    """The repository and the commit of `hf-hub:ORG/NAME` or `hf-hub:ORG/NAME@REVISION`."""
    repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    if not re.fullmatch("[0-9a-f]{40}", revision):
        revision = clip_model.download_file(repository, revision or None, CONFIG_FILE).parent.name
    return repository, revision


def resolve_backbone_name(name: str) -> str:
    """The name with a path made absolute, or a hub model pinned to its commit."""
    first, second = split_backbone_name(name)
    if first.startswith(HUB_PREFIX):
        first = HUB_PREFIX + "@".join(resolve_hub_name(first))
    elif first not in NAMES:
        if not os.path.exists(serialization.expand_path(first)):
            raise InputError(
                f"no backbone {name!r}: choose from {', '.join(NAMES)}, hf-hub:ORG/NAME or a "
                f"directory, optionally followed by +{' or +'.join(DINOV2_MODELS)}"
            )
        first = os.path.abspath(serialization.expand_path(first))
    return f"{first}+{second}" if second else first


def download_first_available(repository: str, commit: str, filenames: tuple[str, ...]) -> Path:
    errors = []
    for filename in filenames:
        try:
            return clip_model.download_file(repository, commit, filename)
        except OSError as error:
            errors.append(error)
    raise errors[0]


def find_weights_file(name: str) -> Path:
    """The weights of one encoder, downloaded if necessary."""
    if name in clip_model.MODELS:
        return clip_model.download_file(*clip_model.MODELS[name], clip_model.WEIGHTS_FILE)
    if source := (IMAGENET_MODELS | DINOV2_MODELS).get(name):
        return clip_model.download_file(*source, "model.safetensors")
    if name.startswith(HUB_PREFIX):
        repository, commit = resolve_hub_name(name)
        clip_model.download_file(repository, commit, CONFIG_FILE)
        return download_first_available(repository, commit, WEIGHTS_FILES)
    for file in (Path(name), *(Path(name, filename) for filename in WEIGHTS_FILES)):
        if file.is_file():
            return file
    raise InputError(
        f"no backbone {name!r}: it is no file, and has no {' or '.join(WEIGHTS_FILES)}"
    )


def fetch_tokenizer_files(name: str, weights_file: Path) -> list[Path]:
    config_file = weights_file.with_name(CONFIG_FILE)
    if name in clip_model.MODELS or not config_file.exists() or read_config(config_file):
        merges = weights_file.with_name("merges.txt")
        default = (*clip_model.MODELS["RN50"], merges.name)
        return [merges if merges.exists() else clip_model.download_file(*default)]
    if name.startswith(HUB_PREFIX) and b"hf_tokenizer_name" in config_file.read_bytes():
        source = resolve_hub_name(name)
        for filename in OPTIONAL_TOKENIZER_FILES:
            with suppress(OSError):
                clip_model.download_file(*source, filename)
        return [clip_model.download_file(*source, "tokenizer_config.json")]
    return []  # open_clip ships its default tokenizer


def fetch_backbone_files(name: str) -> list[Path]:
    """Download every file that the backbone reads, so that later work needs no network."""
    first, second = split_backbone_name(resolve_backbone_name(name))
    files = [find_weights_file(first)]
    if first not in IMAGENET_MODELS:
        files += fetch_tokenizer_files(first, files[0])
    return files + ([find_weights_file(second)] if second else [])


def read_config(file: Path) -> clip_model.Config | None:
    """From an `open_clip_config.json`, with open_clip's defaults. None if it is no plain CLIP."""
    try:
        document = json.loads(file.read_bytes())
        model = document["model_cfg"]
        vision, text = model["vision_cfg"], model["text_cfg"]
        preprocess = document.get("preprocess_cfg") or {}
        sections = {"model_cfg": model, "vision_cfg": vision, "text_cfg": text}
        size = vision.get("image_size", 224)
        height, width = size if isinstance(size, list) else (size, size)
        values = PLAIN_VALUES | text | preprocess
        if (
            height != width
            or any(section.keys() - PLAIN_KEYS[name] for name, section in sections.items())
            or any(values[key] != expected for key, expected in PLAIN_VALUES.items())
        ):
            return None
        return clip_model.Config(
            quick_gelu=model.get("quick_gelu", False),
            head_width=vision.get("head_width", 64),
            text_head_width=text.get("width", 512) // text.get("heads", 8),
            size=height,
            mean=preprocess.get("mean", clip_model.Config().mean),
            std=preprocess.get("std", clip_model.Config().std),
        )
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{file} is not an open_clip configuration ({error!r})") from error


def read_weights(file: Path) -> clip_model.Weights:
    """From safetensors, or a torch checkpoint as open_clip's training saves it."""
    is_pickle = file.suffix in (".bin", ".pt", ".pth")
    checkpoint = torch.load(file, "cpu", weights_only=True) if is_pickle else load_file(file)
    state: Any = checkpoint.get("state_dict", checkpoint)
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def load_clip(file: Path, config: clip_model.Config | None) -> clip_model.CLIP:
    """Without `config`, the weights must be those of one of `clip_model.MODELS`."""
    try:
        model = clip_model.build_model(read_weights(file), config or clip_model.Config())
    except (OSError, MemoryError):
        raise
    except Exception as error:  # an arbitrary file fails in arbitrary ways
        raise InputError(f"{file} does not hold CLIP weights ({summarize_error(error)})") from error
    if not config and zlib.crc32(model.text.proj.half().numpy().tobytes()) not in OPENAI_CHECKSUMS:
        raise InputError(
            f"the weights in {file} do not determine their activation, head width, mean or "
            f"standard deviation: put {CONFIG_FILE} beside them"
        )
    if (merges := file.with_name("merges.txt")).exists():
        model.merges = merges
    return model
