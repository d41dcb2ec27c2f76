"""Multiple processes under torchrun. Without torchrun, every function acts for one process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PROCESS_GROUP_TIMEOUT = timedelta(days=30)  # a rank may wait for all of another rank's runs
FAILURE_TIMEOUT = timedelta(minutes=2)
control_group: Any = None  # a process group on the CPU, apart from training's collectives
is_cooperating = False  # whether the ranks are working on one job


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def open_process_group(device: torch.device) -> Iterator[None]:
    """On leaving, wait for every rank: torchrun kills the others when one exits with an error."""
    global control_group
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    control_group = dist.new_group(timeout=PROCESS_GROUP_TIMEOUT, backend="gloo")
    yield
    dist.barrier(control_group)
    dist.destroy_process_group()


@contextmanager
def cooperate() -> Iterator[None]:
    """Within this block, all ranks work on one job. Outside it, each acts as a single process."""
    global is_cooperating
    is_cooperating = True
    try:
        dist.barrier(control_group)
        yield
    finally:
        is_cooperating = False


def get_rank_slice() -> slice:
    """This process's part of any list."""
    return (
        slice(dist.get_rank(), None, dist.get_world_size()) if is_cooperating else slice(0, None, 1)
    )


def is_main_process() -> bool:
    return get_rank_slice().start == 0


def synchronize_processes() -> None:
    if is_cooperating:
        dist.barrier()


def synchronize_after_failure() -> None:
    """Continue if every rank failed. Otherwise the others are blocked in a collective: raise."""
    if is_cooperating:
        dist.monitored_barrier(control_group, FAILURE_TIMEOUT)


def all_reduce_sum(tensors: list[Tensor]) -> None:
    """In place, and in one message."""
    if is_cooperating:
        total = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(total)
        parts = total.split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))
