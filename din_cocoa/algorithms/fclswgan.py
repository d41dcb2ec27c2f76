"""f-CLSWGAN (Xian et al., 2018), as another second stage for COCOA's encoder and classifier."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from din_cocoa import cocoa

FAST = cocoa.Settings(
    encoder="plain",
    variant="s2",
    gan_width=512,
    gan_min_steps=1000,
    gan_critic_steps=2,
    gan_penalty=10.0,
)
PAPER = replace(
    cocoa.PAPER,
    encoder="plain",
    variant="s2",
    gan_width=4096,
    gan_class_weight=0.01,
    gan_penalty=10.0,
    gan_decay=0.0,
    synthetic=300,
)


class MLP(nn.Module):
    """One hidden layer, on an input and its class vector, scaled to about the same norm."""

    def __init__(self, input_width: int, output_width: int, sizes: cocoa.Sizes) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(input_width + sizes.vectors, sizes.hidden),
            nn.LeakyReLU(cocoa.NEGATIVE_SLOPE),
            nn.Linear(sizes.hidden, output_width),
        )

    def forward(self, x: Tensor, vectors: Tensor, domain_weights: Tensor) -> Tensor:
        return self.layers(torch.cat([x, vectors * x.shape[1] ** 0.5], 1))


class Generator(MLP):
    def __init__(self, sizes: cocoa.Sizes) -> None:
        super().__init__(sizes.noise, sizes.features, sizes)


class Critic(MLP):
    def __init__(self, sizes: cocoa.Sizes) -> None:
        super().__init__(sizes.features, 1, sizes)


def compute_gradient_penalty(scores: Tensor, x: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return (gradient.norm(dim=1) - 1).square().mean()


class FCLSWGAN(cocoa.COCOA):
    """WGAN-GP, with the same averaging of G's weights as COCOA."""

    generator_class = Generator
    discriminator_class = Critic

    def compute_discriminator_losses(
        self, score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, step: int
    ) -> cocoa.Losses:
        between = fake.lerp(real, torch.rand_like(fake[:, :1])).requires_grad_()
        penalty = self.settings.gan_penalty * compute_gradient_penalty(score(between), between)
        return {"discriminator": score(fake).mean() - score(real).mean(), "penalty": penalty}
