"""A text tower that skips padding, and computes a prefix shared by several prompts only once."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from din_cocoa import clip_model

TEXT_BATCH_SIZE = 128


def pack_tokens(x: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The flat indices of the tokens of [B, L, W] to compute, and each token's index among those.

    The mask is causal, so a row has the previous row's states along their common prefix.
    """
    is_computed = torch.arange(x.shape[1]) <= ends[:, None]  # [B, L]
    if not x.requires_grad:  # equal prompts still need separate gradients
        differs = (x[1:] != x[:-1]).any(2).cpu() | ~is_computed[:-1]
        is_computed[1:] &= differs.cumsum(1) > 0
    indices = (is_computed.flatten().cumsum(0) - 1).view_as(is_computed).where(is_computed, 0)
    return is_computed.flatten().nonzero()[:, 0], indices.cummax(0).values


class PackedTextTower(clip_model.TextTower):
    def __init__(self, tower: clip_model.TextTower) -> None:
        """It shares the layers and parameters of `tower`."""
        torch.nn.Module.__init__(self)
        for name, member in [*tower.named_parameters(recurse=False), *tower.named_children()]:
            setattr(self, name, member)

    def forward(self, embeddings: Tensor, ends: Tensor) -> Tensor:
        ends = ends.cpu()
        length = int(ends.max()) + 1
        x = embeddings[:, :length] + self.positions[:length]
        computed, sources = pack_tokens(x, ends)
        indices = (computed, sources, sources[torch.arange(len(ends)), ends])
        computed, sources, last = (index.to(x.device, non_blocking=True) for index in indices)
        x = x.flatten(0, 1)[computed]  # [T, W]
        for block in cast(list[clip_model.Block], self.blocks):
            qkv = F.embedding(sources, block.qkv(block.ln_1(x)))  # [B, L, 3W]
            attended = clip_model.apply_attention(qkv, block.head_width, causal=True)
            attended = attended.flatten(0, 1).index_select(0, computed)
            if block is self.blocks[-1]:  # only the end tokens are read
                x, attended = x[last], attended[last]
            x = block.apply_mlp(x + block.out(attended))
        # In float32, the rounding of this product would depend on the number of rows.
        return (self.ln_final(x).double() @ self.proj.double()).to(x.dtype)


class PackedCLIP(clip_model.CLIP):
    def __init__(self, model: clip_model.CLIP, text: clip_model.TextTower) -> None:
        """`model`, with a packed form of `text` as its text tower."""
        super().__init__(model.visual, PackedTextTower(text), model.config)
        self.logit_scale = model.logit_scale
        self.merges = model.merges
        self.train(model.training)

    def encode_text(self, tokens: Tensor) -> Tensor:
        """Texts are batched by length, since padding would change their rounding."""
        unique, inverse = tokens.unique(dim=0, return_inverse=True)  # sorted: prefixes are adjacent
        ends = unique.argmax(1)
        features = self.text.proj.new_empty(len(unique), self.text.proj.shape[1])
        for end in ends.unique():
            for rows in (ends == end).nonzero()[:, 0].split(TEXT_BATCH_SIZE):
                features[rows] = self.text(self.text.tokens[unique[rows]], ends[rows])
        return features[inverse]
