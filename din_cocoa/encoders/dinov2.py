"""DINOv2 (Oquab et al., 2023): a self-supervised ViT, used as a second encoder beside CLIP."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from din_cocoa import clip_model

HEAD_WIDTH = 64
EPS = 1e-6
LAYER_NAMES = {"ln_1": "norm1", "ln_2": "norm2", "up": "mlp.fc1"}  # ours: published
SCALED_LAYER_NAMES = {"out": "attention.output.dense", "down": "mlp.fc2"}
Weights = dict[str, Tensor]


class DINOv2(nn.Module):
    def __init__(self, width: int, depth: int, patch_size: int, token_count: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch_size, patch_size)
        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(token_count, width))  # for 518-pixel images
        blocks = [clip_model.Block(width, 4 * width, HEAD_WIDTH, False, EPS) for _ in range(depth)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width, EPS)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Two views [B, W]: the class token, and the patches weighted by its last attention."""
        patches = self.patches(pixels)  # [B, W, rows, columns]
        x = torch.cat([self.class_token.expand(len(patches), -1, -1), patches.flatten(2).mT], 1)
        x = x + clip_model.interpolate_positions(self.positions, *patches.shape[2:])  # [B, L, W]
        *blocks, last = cast(list[clip_model.Block], self.blocks)
        for block in blocks:
            x = block(x)
        _, attention = last.forward_class_token(x)
        x = self.norm(last(x))
        weights = F.normalize(attention.mean(1)[:, None, 1:], p=1, dim=2)  # [B, 1, L - 1]
        return [x[:, 0], (weights @ x[:, 1:])[:, 0]]


def convert_block_weights(published: Weights, prefix: str) -> Weights:
    """One block's weights under our names. Each LayerScale is folded into the preceding layer."""
    weights = {}
    for kind in ("weight", "bias"):
        names = [f"{prefix}attention.attention.{part}.{kind}" for part in ("query", "key", "value")]
        weights[f"qkv.{kind}"] = torch.cat([published[name] for name in names])
        for name, published_name in LAYER_NAMES.items():
            weights[f"{name}.{kind}"] = published[f"{prefix}{published_name}.{kind}"]
        for index, (name, published_name) in enumerate(SCALED_LAYER_NAMES.items(), 1):
            scale = published[f"{prefix}layer_scale{index}.lambda1"]
            scale = scale[:, None] if kind == "weight" else scale
            weights[f"{name}.{kind}"] = scale * published[f"{prefix}{published_name}.{kind}"]
    return weights


def build_model(published: Weights) -> DINOv2:
    """A frozen model from weights with the names that transformers uses."""
    width, _, _, patch_size = published["embeddings.patch_embeddings.projection.weight"].shape
    depth = clip_model.count_layers(published, "encoder.layer.")
    weights = {
        "class_token": published["embeddings.cls_token"],
        "positions": published["embeddings.position_embeddings"][0],
    }
    for kind in ("weight", "bias"):
        weights[f"patches.{kind}"] = published[f"embeddings.patch_embeddings.projection.{kind}"]
        weights[f"norm.{kind}"] = published[f"layernorm.{kind}"]
    for index in range(depth):
        block = convert_block_weights(published, f"encoder.layer.{index}.")
        weights |= {f"blocks.{index}.{name}": tensor for name, tensor in block.items()}
    with torch.device("meta"):
        model = DINOv2(width, depth, patch_size, len(weights["positions"]))
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)
