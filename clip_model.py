"""A plain CLIP: the ResNet and ViT image towers, the text tower and the tokenizer.

>>> import clip_model
>>> from PIL import Image
>>> model, preprocess = clip_model.load("RN50")
>>> image = model.encode_image(preprocess(Image.new("RGB", (640, 480), "red"))[None])
>>> text = model.encode_text(clip_model.tokenize(["plain blue", "plain red"]))
>>> (image @ (text / text.norm(dim=1, keepdim=True)).T).argmax().item()
1
"""

import html
import math
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import ftfy
import numpy as np
import regex
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

MODELS = {  # name: (hub repository, commit)
    "RN50": ("timm/resnet50_clip.openai", "ec3d92cf63a5f9d591f0d611b736895966c73076"),
    "ViT-B/32": (
        "timm/vit_base_patch32_clip_224.openai",
        "a6f597a30f7b82c51704746581f9a4e41421e878",
    ),
    "ViT-B/16": (
        "timm/vit_base_patch16_clip_224.openai",
        "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    ),
}
WEIGHTS_FILE = "open_clip_model.safetensors"
TEMPLATES = (
    "a photo of a {}.",
    "a drawing of a {}.",
    "a painting of a {}.",
    "an icon of a {}.",
    "a blurry photo of the {}.",
    "a close-up photo of the {}.",
    "a {} in its surroundings.",
)
CONTEXT_LENGTH = 77
START_TOKEN = 49406
END_TOKEN = 49407
QUICK_GELU = 1.702  # x * sigmoid(1.702 x)
Weights = dict[str, Tensor]


class Config(NamedTuple):
    """What the weights' shapes do not determine. The defaults are those of OpenAI's models."""

    quick_gelu: bool = True
    head_width: int = 64
    text_head_width: int = 64
    size: int | None = None  # of the images; by default, that of the position embeddings
    mean: Sequence[float] = (0.48145466, 0.4578275, 0.40821073)
    std: Sequence[float] = (0.26862954, 0.26130258, 0.27577711)


# Tokenizer: byte-pair encoding

WORD = regex.compile(r"'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+", regex.IGNORECASE)
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = sorted(set(range(256)) - set(PRINTABLE))
SYMBOLS = {byte: chr(byte) for byte in PRINTABLE}  # a visible character for each byte
SYMBOLS |= {byte: chr(256 + i) for i, byte in enumerate(UNPRINTABLE)}


@cache
def load_vocabulary(merges: Path | None) -> tuple[dict[tuple[str, ...], int], dict[str, int]]:
    """The rank of each merge, and the id of each token. All CLIPs share one `merges.txt`."""
    file = merges or download_file(*MODELS["RN50"], "merges.txt")
    pairs = [tuple(line.split()) for line in file.read_text("utf-8").splitlines()[1:]]
    word_ends = [symbol + "</w>" for symbol in SYMBOLS.values()]
    tokens = [*SYMBOLS.values(), *word_ends, *map("".join, pairs)]
    return {pair: i for i, pair in enumerate(pairs)}, {token: i for i, token in enumerate(tokens)}


@lru_cache(maxsize=65536)
def tokenize_word(word: str, merges: Path | None) -> list[int]:
    ranks, ids = load_vocabulary(merges)
    parts = [SYMBOLS[byte] for byte in word.encode()]
    parts[-1] += "</w>"
    while ranked := [(ranks[pair], i) for i, pair in enumerate(pairwise(parts)) if pair in ranks]:
        _, i = min(ranked)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return [ids[part] for part in parts]


def tokenize(texts: str | Sequence[str], merges: Path | None = None) -> Tensor:
    """Token ids [B, 77], padded with zeros."""
    texts = [texts] if isinstance(texts, str) else texts
    rows = np.zeros((len(texts), CONTEXT_LENGTH), np.int64)
    for row, text in zip(rows, texts, strict=True):
        cleaned = html.unescape(html.unescape(ftfy.fix_text(text))).lower()
        words = WORD.findall(" ".join(cleaned.split()))
        ids = [START_TOKEN, *(i for word in words for i in tokenize_word(word, merges)), END_TOKEN]
        if len(ids) > CONTEXT_LENGTH:
            raise ValueError(f"{text!r} is too long: {len(ids)} tokens; the limit is {len(row)}")
        row[: len(ids)] = ids
    return torch.from_numpy(rows)


# Transformer. Shapes: batch B, length L, width W, heads H, head width E.


def apply_attention(qkv: Tensor, head_width: int, causal: bool = False) -> Tensor:  # [B, L, 3W]
    q, k, v = qkv.unflatten(-1, (3, -1, head_width)).permute(2, 0, 3, 1, 4)  # each [B, H, L, E]
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def attend_single_query(
    query: Tensor, tokens: Tensor, key_weight: Tensor, value_weight: Tensor, head_width: int
) -> tuple[Tensor, Tensor]:
    """The output [B, W], less the value bias, and the attention [B, H, L] of one query [B, W].

    No token is projected: the key weights are applied to the query (the key bias cancels in the
    softmax), and the value weights to the weighted mean of the tokens.
    """
    heads = (-1, head_width)
    query = query.unflatten(1, heads).transpose(0, 1) / math.sqrt(head_width)  # [H, B, E]
    attention = ((query @ key_weight.unflatten(0, heads)).transpose(0, 1) @ tokens.mT).softmax(-1)
    output = (attention @ tokens).transpose(0, 1) @ value_weight.unflatten(0, heads).mT
    return output.transpose(0, 1).flatten(1), attention


class Block(nn.Module):
    def __init__(
        self, width: int, hidden_width: int, head_width: int, quick_gelu: bool, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.head_width = head_width
        self.quick_gelu = quick_gelu
        self.ln_1 = nn.LayerNorm(width, eps)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width, eps)
        self.up = nn.Linear(width, hidden_width)
        self.down = nn.Linear(hidden_width, width)

    def forward(self, x: Tensor, causal: bool = False) -> Tensor:  # [B, L, W]
        attended = apply_attention(self.qkv(self.ln_1(x)), self.head_width, causal)
        return self.apply_mlp(x + self.out(attended))

    def apply_mlp(self, x: Tensor) -> Tensor:
        hidden = self.up(self.ln_2(x))
        hidden = F.silu(QUICK_GELU * hidden) / QUICK_GELU if self.quick_gelu else F.gelu(hidden)
        return x + self.down(hidden)

    def forward_class_token(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output [B, W] and the attention [B, H, L] of the first token alone."""
        tokens = self.ln_1(x)
        query_weight, key_weight, value_weight = self.qkv.weight.chunk(3)
        query_bias, _, value_bias = self.qkv.bias.chunk(3)
        query = F.linear(tokens[:, 0], query_weight, query_bias)
        y, attention = attend_single_query(query, tokens, key_weight, value_weight, self.head_width)
        return self.apply_mlp(x[:, 0] + self.out(y + value_bias)), attention


class TextTower(nn.Module):
    def __init__(self, blocks: list[Block], token_count: int, width: int, out_width: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(token_count, width))
        self.positions = nn.Parameter(torch.empty(CONTEXT_LENGTH, width))
        self.blocks = nn.ModuleList(blocks)
        self.ln_final = nn.LayerNorm(width)
        self.proj = nn.Parameter(torch.empty(width, out_width))

    def forward(self, embeddings: Tensor, ends: Tensor) -> Tensor:
        """Features of embeddings [B, L, W]. `ends` [B], on the CPU, indexes the end tokens."""
        length = int(ends.max()) + 1  # the mask is causal, so later tokens have no effect
        x = embeddings[:, :length] + self.positions[:length]
        for block in self.blocks:
            x = block(x, causal=True)
        x = x[torch.arange(len(x), device=x.device), ends.to(x.device, non_blocking=True)]
        return self.ln_final(x) @ self.proj


# Image towers. A body maps pixels to tokens, and also returns the mean token of a middle layer.
# A pool maps the tokens to one vector, which a linear layer projects into the text space.


def interpolate_positions(positions: Tensor, row_count: int, column_count: int) -> Tensor:
    """Resize position embeddings [1 + n * n, W], of a class token and a square grid."""
    side = math.isqrt(len(positions))
    if row_count == side and column_count == side:
        return positions
    grid = positions[1:].T.reshape(1, -1, side, side)
    resized = F.interpolate(grid, (row_count, column_count), mode="bicubic")
    return torch.cat([positions[:1], resized[0].flatten(1).T])


class ViTBody(nn.Module):
    def __init__(self, blocks: list[Block], width: int, patch_size: int, token_count: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch_size, patch_size, bias=False)
        self.class_token = nn.Parameter(torch.empty(width))
        self.positions = nn.Parameter(torch.empty(token_count, width))
        self.ln_pre = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(blocks)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.patches(pixels)  # [B, W, rows, columns]
        x = torch.cat([self.class_token.expand(len(patches), 1, -1), patches.flatten(2).mT], 1)
        x = self.ln_pre(x + interpolate_positions(self.positions, *patches.shape[2:]))  # [B, L, W]
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index == len(self.blocks) * 2 // 3:
                middle = x.mean(1)
        return x, middle


class ViTPool(nn.Module):
    """The last block, of which only the class token is computed."""

    def __init__(self, block: Block, width: int) -> None:
        super().__init__()
        self.block = block
        self.ln_post = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.ln_post(self.block.forward_class_token(tokens)[0])


class ConvNorm(nn.Module):
    """A convolution, a BatchNorm with frozen statistics, an optional shortcut and a ReLU."""

    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def fold_norm(self) -> tuple[Tensor, Tensor]:
        """One equivalent convolution's weight and bias. It halves the stored activations."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.conv.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale

    def forward(self, x: Tensor, relu: bool = True, shortcut: Tensor | None = None) -> Tensor:
        x = F.conv2d(x, *self.fold_norm(), self.conv.stride, self.conv.padding)
        if shortcut is not None:
            x += shortcut
        return x.relu_() if relu else x


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.unit1 = ConvNorm(in_channels, width, 1)
        self.unit2 = ConvNorm(width, width, 3)
        self.unit3 = ConvNorm(width, 4 * width, 1)
        self.pool = nn.AvgPool2d(stride) if stride > 1 else nn.Identity()
        self.shortcut = ConvNorm(in_channels, 4 * width, 1) if in_channels != 4 * width else None

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.shortcut is None else self.shortcut(self.pool(x), relu=False)
        return self.unit3(self.pool(self.unit2(self.unit1(x))), shortcut=shortcut)


class ResNetBody(nn.Module):
    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        half = width // 2
        units = [ConvNorm(3, half, 3, stride=2), ConvNorm(half, half, 3), ConvNorm(half, width, 3)]
        self.stem = nn.Sequential(*units, nn.AvgPool2d(2))
        self.stages = nn.ModuleList()
        in_channels = width
        for index, depth in enumerate(depths):
            blocks = [Bottleneck(in_channels, width, stride=2 if index else 1)]
            blocks += [Bottleneck(4 * width, width, stride=1) for _ in range(depth - 1)]
            self.stages.append(nn.Sequential(*blocks))
            in_channels, width = 4 * width, 2 * width

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = self.stem
        with torch.autocast(pixels.device.type, enabled=False):  # rounding shifts flat backgrounds
            x = first(pixels.contiguous(memory_format=torch.channels_last))
        for layer in others:
            x = layer(x)
        for index in range(3):
            x = self.stages[index](x)
        return self.stages[3](x).permute(0, 2, 3, 1), x.mean((2, 3))  # [B, 7, 7, 2048] in RN50


class AttentionPool(nn.Module):
    def __init__(self, token_count: int, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.positions = nn.Parameter(torch.empty(token_count, width))
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = interpolate_positions(self.positions, *tokens.shape[1:3])
        tokens = tokens.flatten(1, 2)  # [B, L - 1, W]
        tokens = torch.cat([tokens.mean(1, keepdim=True), tokens], 1) + positions
        weights = (self.k_proj.weight, self.v_proj.weight)
        y, _ = attend_single_query(self.q_proj(tokens[:, 0]), tokens, *weights, self.head_width)
        return y + self.v_proj.bias


class ImageTower(nn.Module):
    def __init__(self, body: nn.Module, pool: nn.Module, projection: nn.Linear, size: int) -> None:
        super().__init__()
        self.body = body
        self.pool = pool
        self.projection = projection
        self.size = size

    def trunk(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The projection's input, and the mean tokens of two earlier layers."""
        tokens, middle = self.body(pixels)
        return self.pool(tokens), [tokens.flatten(1, -2).mean(1), middle]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projection(self.pool(self.body(pixels)[0]))


class CLIP(nn.Module):
    def __init__(self, visual: ImageTower, text: TextTower, config: Config) -> None:
        super().__init__()
        self.visual = visual
        self.text = text
        self.logit_scale = nn.Parameter(torch.empty(()))
        self.config = config
        self.merges: Path | None = None  # the tokenizer's file, if it came with the weights

    def preprocess(self, image: Image.Image) -> Tensor:
        pixels = np.asarray(crop_center(image.convert("RGB"), self.visual.size)) / 255
        pixels = (pixels - self.config.mean) / self.config.std
        return torch.from_numpy(pixels).permute(2, 0, 1).float()

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self.visual(pixels)

    def encode_text(self, tokens: Tensor) -> Tensor:
        batches = tokens.split(256)
        return torch.cat([self.text(self.text.tokens[x], x.argmax(1).cpu()) for x in batches])

    def encode_classes(self, names: Sequence[str], templates: Sequence[str] = TEMPLATES) -> Tensor:
        """One unit vector for each name: the mean over the templates."""
        texts = [template.format(name) for name in names for template in templates]
        tokens = tokenize(texts, self.merges).to(self.logit_scale.device)
        features = F.normalize(self.encode_text(tokens), dim=1)
        return F.normalize(features.unflatten(0, (len(names), -1)).mean(1), dim=1)


def crop_center(image: Image.Image, size: int) -> Image.Image:
    """Resize the short side to `size` and crop the center. Only that region is resampled."""
    width, height = (int(side * size / min(image.size)) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    x_scale, y_scale = image.width / width, image.height / height
    right = min((left + size) * x_scale, image.width)
    bottom = min((top + size) * y_scale, image.height)
    box = (left * x_scale, top * y_scale, right, bottom)
    return image.resize((size, size), Image.Resampling.BICUBIC, box)


# Weights

RENAMES = {  # from the published parameter names to ours, applied in this order
    r"attn\.in_proj_": "qkv.",
    r"attn\.out_proj": "out",
    r"mlp\.c_fc": "up",
    r"mlp\.c_proj": "down",
    r"transformer\.resblocks": "blocks",
    r"positional_embedding": "positions",
    r"^token_embedding\.weight": "text.tokens",
    r"^text_projection": "text.proj",
    r"^(blocks|positions|ln_final)": r"text.\1",
    r"^visual\.attnpool\.c_proj": "visual.projection",
    r"^visual\.(?:attnpool\.|(?=ln_post))": "visual.pool.",
    r"^visual\.(?!pool|proj)": "visual.body.",
    r"class_embedding": "class_token",
    r"conv(\d)": r"unit\1.conv",
    r"bn(\d)": r"unit\1.norm",
    r"downsample\.0": "shortcut.conv",
    r"downsample\.1": "shortcut.norm",
    **{rf"body\.unit{i + 1}": f"body.stem.{i}" for i in range(3)},
    **{f"layer{i + 1}": f"stages.{i}" for i in range(4)},
}


def count_layers(weights: Weights, prefix: str) -> int:
    return len({name[len(prefix) :].split(".")[0] for name in weights if name.startswith(prefix)})


def build_blocks(weights: Weights, prefix: str, head_width: int, quick_gelu: bool) -> list[Block]:
    hidden_width, width = weights[f"{prefix}0.up.weight"].shape
    depth = count_layers(weights, prefix)
    return [Block(width, hidden_width, head_width, quick_gelu) for _ in range(depth)]


def build_vit(weights: Weights, config: Config) -> ImageTower:
    """It also renames the entries of `weights` that only a ViT has."""
    prefix = "visual.body.blocks."
    *blocks, last = build_blocks(weights, prefix, config.head_width, config.quick_gelu)
    for name in last.state_dict():
        weights[f"visual.pool.block.{name}"] = weights.pop(f"{prefix}{len(blocks)}.{name}")
    weights["visual.body.patches.weight"] = weights.pop("visual.body.stem.0.conv.weight")
    weights["visual.projection.weight"] = weights.pop("visual.proj").T.contiguous()
    token_count, width = weights["visual.body.positions"].shape
    patch_size = weights["visual.body.patches.weight"].shape[-1]
    body = ViTBody(blocks, width, patch_size, token_count)
    projection = nn.Linear(width, len(weights["visual.projection.weight"]), bias=False)
    size = config.size or patch_size * math.isqrt(token_count)
    return ImageTower(body, ViTPool(last, width), projection, size)


def build_resnet(weights: Weights, config: Config) -> ImageTower:
    del weights["visual.pool.k_proj.bias"]  # it cancels in the softmax
    token_count, width = weights["visual.pool.positions"].shape
    depths = [count_layers(weights, f"visual.body.stages.{i}.") for i in range(4)]
    pool = AttentionPool(token_count, width, config.head_width)
    projection = nn.Linear(width, len(weights["visual.projection.weight"]))
    size = config.size or 32 * math.isqrt(token_count)
    return ImageTower(ResNetBody(width // 32, depths), pool, projection, size)


def build_model(published_weights: Weights, config: Config) -> CLIP:
    """A frozen float32 model from weights with OpenAI's names. Their shapes give the sizes."""
    weights = {}
    for name, tensor in published_weights.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor.float() if tensor.is_floating_point() else tensor
    with torch.device("meta"):
        blocks = build_blocks(weights, "text.blocks.", config.text_head_width, config.quick_gelu)
        text = TextTower(blocks, len(weights["text.tokens"]), *weights["text.proj"].shape)
        build_tower = build_vit if "visual.body.class_token" in weights else build_resnet
        model = CLIP(build_tower(weights, config), text, config)
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def download_file(repository: str, revision: str | None, filename: str) -> Path:
    """If `revision` is a commit, a file that is already cached needs no network."""
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the hub's exception types differ between its versions
        raise OSError(f"cannot download {filename} of {repository}: {error}") from error


def load(
    name: str = "RN50", device: str | torch.device = "cpu", config: Config | None = None
) -> tuple[CLIP, Callable[[Image.Image], Tensor]]:
    """A frozen model and its preprocessing.

    `name` is one of MODELS, or a safetensors file, which needs `config` unless it is OpenAI's.
    """
    if name not in MODELS and not Path(name).is_file():
        raise ValueError(f"unknown model {name!r}: give a file, or one of {', '.join(MODELS)}")
    file = download_file(*MODELS[name], WEIGHTS_FILE) if name in MODELS else Path(name)
    model = build_model(load_file(file), config or Config())
    if (merges := file.with_name("merges.txt")).exists():
        model.merges = merges
    return model.to(device), model.preprocess
