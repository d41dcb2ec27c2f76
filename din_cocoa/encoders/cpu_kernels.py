"""Faster CPU forms of frozen networks. All calls of private torch functions are in this file."""

import ctypes
import logging
import math
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import cache, cached_property
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from din_cocoa import clip_model

logger = logging.getLogger(__name__)
Network = TypeVar("Network", bound=nn.Module)
MIN_PROBE_COSINE = 0.99  # to the plain network; a faulty kernel falls far below it
TYPICAL_ROW_COUNT = 256  # of a matrix product; it guides the layout of packed weights
ZERO_POINT = 128
ROUNDING_OFFSET = 1.5 * 2**23  # added to a float32, it leaves the nearest integer in the low bits


def configure_allocator() -> None:
    """Stop glibc from returning large blocks to the kernel, which costs page faults each batch."""
    if platform.libc_ver()[0] == "glibc":
        mmap_max, trim_threshold, arena_max = -4, -1, -8
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 28)
        ctypes.CDLL(None).mallopt(arena_max, 1)


@contextmanager
def create_worker_pool(count: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that each run torch single-threaded, which avoids intra-operator synchronization."""
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)


def has_onednn(device: torch.device) -> bool:
    is_x86 = "AVX" in torch.backends.cpu.get_cpu_capability()
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


@cache
def supports_bfloat16() -> bool:
    return has_onednn(torch.device("cpu")) and torch.cpu._is_avx512_bf16_supported()


@cache
def supports_amx() -> bool:
    """Whether the CPU has Intel's matrix units, and lets this process use them."""
    return supports_bfloat16() and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


@contextmanager
def override_fp32_precision(backend: Any, precision: str) -> Iterator[None]:
    previous = backend.fp32_precision
    backend.fp32_precision = precision
    try:
        yield
    finally:
        backend.fp32_precision = previous


def use_reduced_precision_matmul() -> AbstractContextManager:
    """Round the inputs of matrix products to bfloat16, if the CPU supports it."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return override_fp32_precision(matmul, "bf16") if supports_bfloat16() else nullcontext()


def use_ieee_float32(device: torch.device) -> AbstractContextManager:
    """Suspend `use_reduced_precision_matmul` on a CPU, and cuDNN's default of TF32 on CUDA."""
    backends: Any = torch.backends
    backend = backends.cudnn.conv if device.type == "cuda" else backends.mkldnn.matmul
    return override_fp32_precision(backend, "ieee")


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear through oneDNN, which is twice as fast as the default on AMD processors."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def pack_linear_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROW_COUNT)


# Transformers in float32


class FrozenLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: "FrozenLinear") -> Tensor:
        context.layer = layer
        return apply_linear(x, layer.packed, layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return apply_linear(gradient, context.layer.packed_transpose), None


class FrozenLinear(nn.Module):
    """Gradients flow to its input, as prompts need, and not to its weights."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias

    @cached_property
    def packed(self) -> Tensor:
        return pack_linear_weight(self.weight)

    @cached_property
    def packed_transpose(self) -> Tensor:
        return pack_linear_weight(self.weight.T)

    def forward(self, x: Tensor) -> Tensor:
        return FrozenLinearFunction.apply(x.float(), self)


def replace_linear_layers(network: Network) -> Network:
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear):
            network.set_submodule(name, FrozenLinear(layer))
    return network


# Transformers in int8. A few outlier channels would use up the quantization range. Rotating inputs
# and weights by the same Hadamard matrix spreads them out, and leaves the product unchanged
# (Ashkboos et al., 2024).


@cache
def build_hadamard(size: int, dtype: torch.dtype) -> Tensor:
    """Entries of 1 and -1, which every dtype holds exactly. Its square is `size` times I."""
    if size == 1:
        return torch.ones(1, 1, dtype=dtype)
    base = torch.tensor([[1, 1], [1, -1]], dtype=dtype)
    return torch.kron(base, build_hadamard(size // 2, dtype))


def rotate_channels(x: Tensor, group_size: int) -> Tensor:
    """Rotate each group of `group_size` channels, into a new float32 tensor."""
    hadamard = build_hadamard(group_size, x.dtype)
    return apply_linear(x.reshape(-1, group_size), hadamard).view(x.shape).float()


def compute_absmax(rows: Tensor) -> Tensor:
    highest = rows.amax(-1, keepdim=True)
    lowest = rows.amin(-1, keepdim=True)
    return torch.maximum(highest, -lowest).clamp_(min=1e-20)


def round_to_integers(x: Tensor, offset: int, dtype: torch.dtype) -> Tensor:
    """Round `x + offset`, overwriting `x`. A plain cast is several times slower."""
    return x.add_(ROUNDING_OFFSET + offset).view(torch.int32).to(dtype)


def apply_int8_linear(x: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise(
        x, 1.0, ZERO_POINT, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def detect_max_int8_weight() -> int:
    """Without VNNI, pairs of products are summed in 16 bits. Smaller weights rarely overflow."""
    packed = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), 127, dtype=torch.int8), None)
    x = torch.full((64, 64), 255, dtype=torch.uint8)
    output = apply_int8_linear(x, packed, torch.ones(64), torch.zeros(64, dtype=torch.long))
    return 127 if output[0, 0] == 64 * 127 * 127 else 90


class Int8Linear(nn.Module):
    """It has a scale for each output and each token, so no image depends on its batch."""

    def __init__(
        self, layer: nn.Linear, group_size: int, input_gain: float = 1, output_gain: float = 1
    ) -> None:
        super().__init__()
        self.group_size = math.gcd(group_size, layer.in_features)
        weight = rotate_channels(layer.weight, self.group_size)
        step = compute_absmax(weight) / detect_max_int8_weight()
        quantized = round_to_integers(weight.div_(step), 0, torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(quantized, None)
        self.scales = step[:, 0] * input_gain * output_gain / self.group_size
        self.zero_points = torch.zeros(layer.out_features, dtype=torch.long)
        self.bias = layer.bias * output_gain

    def forward(self, x: Tensor) -> Tensor:
        x = rotate_channels(x.bfloat16() if supports_bfloat16() else x, self.group_size)
        step = compute_absmax(x) / 127
        quantized = round_to_integers(x.mul_(1 / step), ZERO_POINT, torch.uint8)
        output = apply_int8_linear(quantized, self.packed, self.scales, self.zero_points)
        return output.mul_(step).add_(self.bias)


def apply_bfloat16_attention(qkv: Tensor, head_width: int) -> Tensor:
    """The mean key cancels in the softmax. Without it, the scores are small enough for bfloat16."""
    heads = qkv.unflatten(-1, (3, -1, head_width)).permute(2, 0, 3, 1, 4)  # [3, B, H, L, E]
    heads[1].sub_(heads[1].mean(2, keepdim=True))
    q, k, v = heads.to(torch.bfloat16, memory_format=torch.contiguous_format)
    attention = (q.mul_(head_width**-0.5) @ k.mT).softmax(-1)
    return (attention @ v).transpose(1, 2).flatten(2)


class Int8Block(nn.Module):
    def __init__(self, block: clip_model.Block) -> None:
        super().__init__()
        gain = clip_model.QUICK_GELU if block.quick_gelu else 1  # QuickGELU is SiLU, rescaled
        self.plain = block
        self.forward_class_token = block.forward_class_token
        self.qkv = Int8Linear(block.qkv, group_size=128)
        self.out = Int8Linear(block.out, group_size=64)
        self.up = Int8Linear(block.up, group_size=128, output_gain=gain)
        self.down = Int8Linear(block.down, group_size=64, input_gain=1 / gain)

    def forward(self, x: Tensor) -> Tensor:
        plain = self.plain
        attend = apply_bfloat16_attention if supports_bfloat16() else clip_model.apply_attention
        x = self.out(attend(self.qkv(plain.ln_1(x)), plain.head_width)).add_(x)
        hidden = self.up(plain.ln_2(x))
        hidden = F.silu(hidden, inplace=True) if plain.quick_gelu else F.gelu(hidden)
        return self.down(hidden).add_(x)


# Transformers in bfloat16. The patches, the residual stream and its norms stay in float32.


class BFloat16Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.packed = pack_linear_weight(weight.bfloat16())
        self.bias = bias

    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        return linear(x.bfloat16(), self.packed, self.bias, activation, [], "none")


class BFloat16Block(nn.Module):
    def __init__(self, block: clip_model.Block) -> None:
        super().__init__()
        gain = clip_model.QUICK_GELU if block.quick_gelu else 1
        self.plain = block
        self.forward_class_token = block.forward_class_token
        self.qkv = BFloat16Linear(block.qkv.weight, block.qkv.bias)
        self.out = BFloat16Linear(block.out.weight, block.out.bias)
        self.up = BFloat16Linear(block.up.weight * gain, block.up.bias * gain)
        self.down = BFloat16Linear(block.down.weight / gain, block.down.bias)

    def forward(self, x: Tensor) -> Tensor:
        plain = self.plain
        attended = clip_model.apply_attention(self.qkv(plain.ln_1(x)), plain.head_width)
        x = self.out(attended).float().add_(x)
        hidden = self.up(plain.ln_2(x), "swish" if plain.quick_gelu else "gelu")
        return x.add_(self.down(hidden))


# ResNets, with each BatchNorm folded into its convolution


class FusedConvNorm(nn.Module):
    """The shortcut and the ReLU run inside oneDNN's convolution."""

    def __init__(self, unit: clip_model.ConvNorm, dtype: torch.dtype, sample: Tensor) -> None:
        super().__init__()
        weight, bias = unit.fold_norm()
        conv = unit.conv
        self.dtype = dtype
        self.weight = weight.to(dtype).contiguous(memory_format=torch.channels_last)
        mean_rounding_error = (weight - self.weight).sum((2, 3)) @ sample.mean((0, 2, 3))
        self.bias = bias + mean_rounding_error
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.sample_shape = sample.shape
        self.packed: dict[int, Tensor] = {}  # by thread count

    def get_weight(self, x: Tensor) -> Tensor:
        """A packed layout suits one input shape and thread count, and repacking it is very slow."""
        if x.shape[1:] != self.sample_shape[1:]:
            return self.weight
        if (thread_count := torch.get_num_threads()) not in self.packed:
            pack_weight = torch.ops.mkldnn._reorder_convolution_weight
            self.packed[thread_count] = pack_weight(self.weight, *self.geometry, self.sample_shape)
        return self.packed[thread_count]

    def forward(self, x: Tensor, relu: bool = True, shortcut: Tensor | None = None) -> Tensor:
        onednn = torch.ops.mkldnn
        x = x.to(self.dtype)
        weight = self.get_weight(x)
        arguments: tuple
        if shortcut is None:
            arguments = (x, weight, self.bias, *self.geometry)
            return onednn._convolution_pointwise(*arguments, "relu" if relu else "none", [], "")
        arguments = (shortcut.to(x.dtype), x, weight, self.bias.to(x.dtype), *self.geometry)
        return onednn._convolution_pointwise_.binary(*arguments, "add", 1.0, "relu", [], "")


class WinogradConvNorm(nn.Module):
    """A 3x3 unit, with 81 products for each 7x7 tile in place of 441 (Lavin and Gray, 2016).

    A convolution is a product of polynomials: evaluate both at nine points, multiply, interpolate.
    """

    def __init__(self, unit: clip_model.ConvNorm) -> None:
        super().__init__()
        points = torch.tensor(
            [0, 0.4, -0.4, 0.8, -0.8, 1.25, -1.25, 2.5, -2.5]
        )  # low rounding error
        powers = torch.vander(points, increasing=True)
        self.input_transform = powers.double().inverse().T.float().contiguous()  # [9, 9]
        self.output_transform = powers[:, :7].T.contiguous()  # [7, 9]
        weight, self.bias = unit.fold_norm()
        taps = weight.permute(2, 3, 1, 0)  # [3, 3, in, out]
        weight_transform = powers[:, :3].contiguous()
        transformed = torch.kron(weight_transform, weight_transform) @ taps.reshape(9, -1)
        self.weight = transformed.view(81, *taps.shape[2:])

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 7, 1, 1 + -height % 7))
        tiles = padded.unfold(1, 9, 7).unfold(2, 9, 7)  # [B, h, w, C, 9, 9]
        x = self.input_transform @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(9, -1)
        x = self.input_transform @ x.view(9, 9, -1)
        x = x.view(81, -1, channels) @ self.weight
        x = self.output_transform @ x.view(9, -1)
        x = (self.output_transform @ x.view(7, 9, -1)).view(7, 7, *tiles.shape[:3], -1)
        x = x.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)[:, :height, :width]
        return (x + self.bias).relu_().permute(0, 3, 1, 2)


def fuse_units(body: nn.Module, size: int, precision: str) -> None:
    units = {
        name: unit for name, unit in body.named_modules() if isinstance(unit, clip_model.ConvNorm)
    }
    samples: dict[nn.Module, Tensor] = {}
    for unit in units.values():
        unit.register_forward_pre_hook(lambda unit, args: samples.update({unit: args[0].clone()}))
    body(torch.zeros(1, 3, size, size))  # a gray image, as a typical input
    for name, unit in units.items():
        is_early = name.startswith(("stem", "stages.0"))  # bfloat16 loses sketches and fog here
        dtype = torch.float32 if is_early or precision == "fp32" else torch.bfloat16
        _, channels, side, _ = samples[unit].shape
        is_winograd_faster = name.endswith("unit2") and channels >= 128 and side in (14, 28, 56)
        if is_winograd_faster and dtype == torch.float32:
            body.set_submodule(name, WinogradConvNorm(unit))
        else:
            body.set_submodule(name, FusedConvNorm(unit, dtype, samples[unit]))


# Whole networks


def copy_structure(network: Network) -> Network:
    """A copy whose layers can be replaced, and which shares the weights."""
    tensors = chain(network.parameters(), network.buffers())
    return deepcopy(network, {id(tensor): tensor for tensor in tensors})


def select_precision(network: nn.Module, requested: str) -> str:
    """The precision that this CPU uses for `network`. int8 asks for the fastest one."""
    if requested == "fp32" or not has_onednn(torch.device("cpu")):
        return "fp32"
    is_transformer = not isinstance(network, clip_model.ResNetBody)
    if requested == "int8" and is_transformer and not supports_amx():  # AMX makes bfloat16 faster
        return "int8"
    return "bf16" if supports_bfloat16() else "fp32"


def optimize_network(network: nn.Module, size: int, precision: str) -> nn.Module:
    """A faster copy of a ResNetBody or of a network with `blocks`, in a `select_precision`.

    It returns `network` itself if a kernel is missing, or disagrees with it on a probe image.
    """
    if not has_onednn(torch.device("cpu")):
        return network
    optimized = copy_structure(network)
    noise = torch.randn(1, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    probe = F.interpolate(noise, size, mode="bilinear")
    try:
        if isinstance(optimized, clip_model.ResNetBody):
            fuse_units(optimized, size, precision)
        else:
            converters: Any = {
                "fp32": replace_linear_layers,
                "bf16": BFloat16Block,
                "int8": Int8Block,
            }
            blocks = optimized.get_submodule("blocks").children()
            optimized.blocks = nn.ModuleList(map(converters[precision], blocks))
        cosine = F.cosine_similarity(optimized(probe)[-1].float(), network(probe)[-1]).item()
        if cosine >= MIN_PROBE_COSINE:
            return optimized
        cause = f"cosine {cosine:.3f} to the plain network"
    except (AttributeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
    logger.warning("the %s CPU kernels failed (%s); using plain fp32", precision, cause)
    return network


def optimize_text_tower(tower: clip_model.TextTower) -> clip_model.TextTower:
    """It stays in float32, so that a class's embedding does not depend on the other classes."""
    return replace_linear_layers(copy_structure(tower)) if has_onednn(tower.proj.device) else tower
