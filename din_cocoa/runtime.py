"""Training steps for every method: precision, compilation, CUDA graphs, processes and the log."""

import json
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import trange

from din_cocoa import din
from din_cocoa.encoders import cpu_kernels
from din_cocoa.encoders.image_loader import BatchLoader
from din_cocoa.utils import distributed

logger = logging.getLogger(__name__)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
LOG_INTERVAL = 20  # steps; reading the losses waits for the GPU
GRAPH_WARMUP_CALLS = 3


def call_network(net: nn.Module, x: Tensor) -> Tensor:
    return net(x)


@cache
def compile_network_call(device: torch.device) -> Callable[[nn.Module, Tensor], Tensor] | None:
    """The weights are inputs of the compiled graph, so all copies of a network share it."""
    try:
        probe = torch.ones(2, device=device, requires_grad=True)
        torch.compile(torch.sin)(probe).sum().backward()
    except Exception as error:  # no C compiler, no Triton, or an unsupported card or Python
        cause = str(error).strip().partition("\n")[0]
        logger.warning("torch.compile failed on %s (%s); training without it", device, cause)
        return None
    return torch.compile(call_network, dynamic=False)


class Runtime(din.Runtime):
    """It also has every method of `cocoa.Runtime`."""

    def __init__(
        self,
        device: torch.device,
        micro_batch: int = 64,
        precision: str = "fp32",
        use_compile: bool = False,
        loader: BatchLoader | None = None,
        is_data_parallel: bool = False,
        log_file: Path | None = None,
    ) -> None:
        super().__init__(device, micro_batch)
        self.dtype = DTYPES.get(precision, torch.float32)
        self.compiled_call = compile_network_call(device) if use_compile else None
        self.loader = loader or BatchLoader(device)
        self.is_data_parallel = is_data_parallel
        self.log_file = log_file
        self.stage = ""  # the task or stage, for the log
        self.shard_fraction: float | None = None  # this process's fraction of the current batch

    def load(
        self, images: Any, batches: Sequence[Tensor], training: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if not (training and self.is_data_parallel):
            yield from zip(batches, self.loader.load(images, batches, training), strict=True)
            return
        shards = [batch[distributed.get_rank_slice()] for batch in batches]
        loaded = self.loader.load(images, shards, training)
        for batch, shard, x in zip(batches, shards, loaded, strict=True):
            self.shard_fraction = len(shard) / len(batch)
            yield shard, x
        self.shard_fraction = None

    def forward(self, net: nn.Module, x: Tensor) -> Tensor:
        """Only training runs long enough to repay compilation and cuDNN's autotuning."""
        is_training = torch.is_grad_enabled()
        torch.backends.cudnn.benchmark = is_training and self.compiled_call is not None
        if not is_training:
            with cpu_kernels.use_ieee_float32(self.device):  # as for frozen features
                return super().forward(net, x)
        with self.autocast():
            return (self.compiled_call or call_network)(net, x).float()

    def backward(self, loss: Tensor, optimizers: Sequence[Optimizer]) -> None:
        if self.shard_fraction is None:
            return super().backward(loss, optimizers)
        super().backward(loss * self.shard_fraction, optimizers)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        gradients = [weight.grad for group in groups for weight in group["params"]]
        distributed.all_reduce_sum([gradient for gradient in gradients if gradient is not None])

    @contextmanager
    def round_matmuls(self) -> Iterator[None]:
        """TF32 in place of autocast, for a GAN: its gradient penalty underflows in float16."""
        matmul: Any = torch.backends.cuda.matmul
        previous = matmul.fp32_precision
        if self.device.type == "cuda" and self.dtype != torch.float32:
            matmul.fp32_precision = "tf32"
        try:
            yield
        finally:
            matmul.fp32_precision = previous

    def capture(self, function: Callable[[], din.Losses]) -> Callable[[], din.Losses]:
        """Replay `function` as a CUDA graph: a GAN's small kernels are bound by their launches."""
        if self.device.type != "cuda":
            return function
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()

        def iterate_outputs() -> Iterator[din.Losses]:
            for _ in range(GRAPH_WARMUP_CALLS):
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*capturable=True")
                    losses = function()
                torch.cuda.current_stream().wait_stream(stream)
                yield losses
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                losses = function()
            while True:
                graph.replay()
                yield losses

        return iterate_outputs().__next__

    def track(self, phase: str, step_count: int) -> Iterable[int]:
        self.reset_scaler()
        self.phase = phase
        self.progress = trange(step_count, desc=phase, leave=False, disable=None, delay=1)
        self.step_index = 0
        self.pending: list[Tensor] = []  # each step's losses since the last record
        self.image_count = 0
        self.interval_start = time.monotonic()
        return self.progress

    def log(self, losses: din.Losses, image_count: int, lr: float) -> None:
        """Record the mean losses of each interval."""
        self.step_index += 1
        self.pending.append(torch.stack(list(losses.values())).detach())
        self.image_count += round(image_count / (self.shard_fraction or 1))
        if self.step_index % LOG_INTERVAL and self.step_index not in (1, self.progress.total):
            return
        values = torch.stack(self.pending).mean(0)
        if self.shard_fraction is not None:
            distributed.all_reduce_sum([values.mul_(self.shard_fraction)])
        means = dict(zip(losses, values.tolist(), strict=True))
        if not math.isfinite(sum(means.values())):
            remedy = ", or use --precision bf16" if self.dtype == torch.float16 else ""
            raise FloatingPointError(
                f"Non-finite loss {means} at step {self.step_index} of {self.phase}; "
                f"reduce the learning rate (now {lr:g}){remedy}."
            )
        now = time.monotonic()
        rate = round(self.image_count / max(now - self.interval_start, 1e-6), 1)
        self.progress.set_postfix(means | {"lr": lr, "images/s": rate}, refresh=False)
        if self.log_file:
            record = {"stage": self.stage, "phase": self.phase, "step": self.step_index, "lr": lr}
            with self.log_file.open("a") as file:
                file.write(json.dumps(record | {"images_per_second": rate, "losses": means}) + "\n")
        self.pending = []
        self.image_count = 0
        self.interval_start = now
