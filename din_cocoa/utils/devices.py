"""Select a device and a precision, and diagnose an unusable GPU."""

import logging
import os
import platform
import shutil
import warnings
from pathlib import Path

import torch

from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8")
CUDA_ERROR_HINT = (
    "Update the driver, or install a torch that suits it (pytorch.org/get-started) and name that "
    "Python in PYTHON. To run without the GPU, add --device cpu"
)
RESERVED_GB = 8  # of a card, for weights, optimizers and the text tower
IMAGE_GB = 0.2  # of activations in two ResNet-50s, in float32


def has_nvidia_driver() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and bool(Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi"))


def diagnose_unusable_gpu() -> str | None:
    """A message, if there is an NVIDIA driver and this torch cannot use it."""
    if not has_nvidia_driver():
        return None
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return None
    try:
        torch.cuda.init()
        cause = "it finds no card"
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
    problem = f"there is an NVIDIA driver, but torch {torch.__version__} cannot use CUDA"
    return f"{problem}: {cause}. {CUDA_ERROR_HINT}"


def select_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda":
            if device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        torch.ones(1, device=device, dtype=torch.float64).sum().item()  # Apple's GPUs lack float64
    except (RuntimeError, AssertionError, AttributeError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        remedy = CUDA_ERROR_HINT if name.startswith("cuda") else "Choose from cpu, cuda, cuda:1"
        raise InputError(f"no device {name!r} can be used here: {cause}. {remedy}") from error
    return device


def resolve_precision(requested: str, device: torch.device, allow_int8: bool = False) -> str:
    """One of PRECISIONS other than auto. `allow_int8` lets auto choose int8 on a CPU."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        supported = ["fp32", *["fp16"] * (major >= 7), *["bf16"] * (major >= 8)]  # tensor cores
        preferred = "fp16"
    else:
        supported = ["fp32", "bf16", "int8"]
        preferred = "int8" if allow_int8 else "fp32"
    precision = preferred if requested == "auto" else requested
    if precision in supported:
        return precision
    logger.warning("%s does not support --precision %s; using fp32", device, precision)
    return "fp32"


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device} ({platform.machine()}, {torch.get_num_threads()} threads)"


def estimate_micro_batch(device: torch.device) -> int:
    """The largest power of two of images that should fit a card, from 4 to 512."""
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
    image_count = max(4, min(512, int((gigabytes - RESERVED_GB) / IMAGE_GB)))
    return 1 << image_count.bit_length() - 1
