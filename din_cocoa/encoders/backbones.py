"""The pretrained encoders, behind one interface."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from din_cocoa import clip_model, data
from din_cocoa.encoders import cpu_kernels, dinov2, weights
from din_cocoa.encoders.text_packing import PackedCLIP
from din_cocoa.encoders.weights import NAMES as NAMES
from din_cocoa.encoders.weights import resolve_backbone_name as resolve_backbone_name
from din_cocoa.encoders.weights import split_backbone_name as split_backbone_name
from din_cocoa.utils.errors import InputError

logger = logging.getLogger(__name__)
MAX_SQUEEZED_ASPECT = 1.55  # frames up to 3:2 are resized to a square; wider ones keep their shape
MAX_ASPECT = 4
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def resize_with_torch(image: Image.Image, shape: tuple[int, int], whole: bool) -> np.ndarray:
    """Pillow's bicubic resize up to rounding, and over twice as fast: resizing limits a GPU."""
    width, height = shape if whole else (side * shape[0] // min(image.size) for side in image.size)
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)  # channels last
    pixels = F.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
    left, top = round((width - shape[0]) / 2), round((height - shape[1]) / 2)
    return pixels[0].permute(1, 2, 0).numpy()[top : top + shape[1], left : left + shape[0]]


class Encoder:
    """One frozen network. It maps each image to one row, whose parts have these `widths`."""

    size = 224
    stride: int | None = None  # if set, the longer side may be any multiple of it
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    cpu_batch_size = 4  # it suits one core's cache
    body: nn.Module | None = None  # the part that `cpu_kernels` can optimize
    model: Any
    widths: list[int]

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        self.name = name
        self.device = device
        self.requested_precision = precision
        self.file = weights.find_weights_file(name)
        self.is_pinned = name in (*NAMES, *weights.DINOV2_MODELS)  # the name implies the weights

    @cached_property
    def precision(self) -> str:
        """The precision that really runs. It becomes fp32 if `network` finds a kernel faulty."""
        requested = self.requested_precision
        if self.device.type != "cpu":
            return requested if requested in DTYPES else "fp32"
        precision = cpu_kernels.select_precision(self.body, requested) if self.body else "fp32"
        if requested not in (precision, "int8"):
            logger.warning(
                "this CPU cannot run %s in %s; using %s", self.name, requested, precision
            )
        return precision

    @cached_property
    def network(self) -> nn.Module:
        """`body`, optimized for the device on first use."""
        assert self.body is not None
        if self.device.type != "cpu":
            return fold_units(self.body, DTYPES[self.precision])
        network = cpu_kernels.optimize_network(self.body, self.size, self.precision)
        if network is self.body:
            self.precision = "fp32"
        return network

    def resize_to_square(self, image: Image.Image, whole: bool) -> Image.Image:
        if whole:
            return image.resize((self.size, self.size), Image.Resampling.BICUBIC)
        return clip_model.crop_center(image, self.size)

    def resize_to_array(self, image: Image.Image, whole: bool) -> np.ndarray:
        """uint8 [H, W, 3]. A wide or tall frame keeps its shape, if the network accepts that."""
        aspect = max(image.size) / min(image.size)
        shape = (self.size, self.size)
        if whole and self.stride and aspect > MAX_SQUEEZED_ASPECT:
            long_side = self.stride * round(min(aspect, MAX_ASPECT) * self.size / self.stride)
            shape = (long_side, self.size) if image.width > image.height else (self.size, long_side)
        # An encoder without a stride may define its own `resize_to_square`.
        if self.device.type == "cuda" and self.stride and aspect <= MAX_ASPECT:
            return resize_with_torch(image, shape, whole)
        if shape[0] == shape[1]:
            return np.asarray(self.resize_to_square(image, whole))
        return np.asarray(image.resize(shape, Image.Resampling.BICUBIC))

    def preprocess_to_square(self, image: Image.Image, whole: bool) -> Tensor:
        """`resize_to_square`, normalized to float32 [3, H, W]."""
        pixels = (np.asarray(self.resize_to_square(image, whole)) / 255 - self.mean) / self.std
        return torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C"))

    @cached_property
    def channel_statistics(self) -> Tensor:
        return torch.tensor([self.mean, self.std]).to(self.device).view(2, 3, 1, 1)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:  # uint8 [B, H, W, 3] to [B, 3, H, W]
        mean, std = self.channel_statistics
        pixels = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return pixels.div_(255).sub_(mean).div_(std)

    def compute_parts(self, pixels: Tensor) -> list[Tensor]:
        return [self.network(pixels)]

    @torch.no_grad()
    def encode_batch(self, pixels: Tensor) -> Tensor:
        """float16 rows from uint8 pixels [B, H, W, 3], both on the device."""
        is_mixed = self.device.type != "cpu" and self.precision != "fp32"
        dtype = DTYPES[self.precision] if is_mixed else None
        with torch.autocast(self.device.type, dtype, enabled=is_mixed):
            parts = self.compute_parts(self.normalize_pixels(pixels))
        return torch.cat([part.half() for part in parts], 1)

    def split_views(self, rows: Tensor) -> list[Tensor]:
        return list(rows.split(self.widths, 1))

    def create_trainable_network(self) -> nn.Module:
        """A new float32 network, from pixels to the first view."""
        raise InputError(f"backbone {self.name} supports only methods that read frozen features")

    def encode_class_prompts(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        raise InputError(f"{self.name} cannot read class names: this needs a CLIP backbone")


class FoldedConvNorm(clip_model.ConvNorm):
    """A frozen unit whose BatchNorm is folded once, into channels-last weights of `dtype`."""

    def __init__(self, unit: clip_model.ConvNorm, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        weight, bias = unit.fold_norm()
        self.conv = unit.conv
        self.folded = weight.to(dtype).contiguous(memory_format=torch.channels_last), bias.to(dtype)

    def fold_norm(self) -> tuple[Tensor, Tensor]:
        return self.folded

    def forward(self, x: Tensor, relu: bool = True, shortcut: Tensor | None = None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.folded[0].dtype), relu, shortcut)


def fold_units(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """The first units stay in float32: on flat backgrounds, their rounding errors add up."""
    float32_prefixes = "stem.0" if dtype == torch.float16 else ("stem", "stages.0")
    folded = cpu_kernels.copy_structure(network)
    for name, unit in network.named_modules():
        if isinstance(unit, clip_model.ConvNorm):
            unit_dtype = torch.float32 if name.startswith(float32_prefixes) else dtype
            folded.set_submodule(name, FoldedConvNorm(unit, unit_dtype))
    return folded


class CLIP(Encoder):
    """A row holds the last projection's input, then the mean tokens of two earlier layers."""

    model: clip_model.CLIP

    def __init__(
        self, name: str, device: torch.device, precision: str, config: clip_model.Config | None
    ) -> None:
        super().__init__(name, device, precision)
        self.model = weights.load_clip(self.file, config).to(device)
        visual = self.model.visual
        width = visual.projection.in_features
        self.body = visual.body
        self.size = visual.size
        self.mean = self.model.config.mean
        self.std = self.model.config.std
        self.scale = self.model.logit_scale.exp().item()
        if isinstance(visual.body, clip_model.ViTBody):
            self.stride = visual.body.patches.stride[0]
            self.widths = [width, width, width]
            self.cpu_batch_size = 8
        else:
            self.stride = 32
            self.widths = [width, width, width // 2]

    @cached_property
    def optimized_text_model(self) -> clip_model.CLIP:
        """`model` with a faster, frozen text tower. Gradients flow through it to prompts."""
        return PackedCLIP(self.model, cpu_kernels.optimize_text_tower(self.model.text))

    def compute_parts(self, pixels: Tensor) -> list[Tensor]:
        tokens, middle = self.network(pixels)
        tokens = tokens.float()
        # The pool's rounding depends on the batch size, so a partial batch is padded.
        padding = tokens.new_zeros(max(self.cpu_batch_size - len(tokens), 0), *tokens.shape[1:])
        with torch.autocast(self.device.type, enabled=False):  # pooling is cheap in float32
            pooled = self.model.visual.pool(torch.cat([tokens, padding]))[: len(tokens)]
        return [pooled, tokens.flatten(1, -2).mean(1), middle]

    def split_views(self, rows: Tensor) -> list[Tensor]:
        """The earlier layers have a few outlier channels, which a signed square root compresses."""
        vectors, *layers = rows.split(self.widths, 1)
        features = self.model.visual.projection(vectors.to(self.device, torch.float32))
        return [features.half().cpu(), *(layer.abs().sqrt_().copysign_(layer) for layer in layers)]

    def create_trainable_network(self) -> nn.Module:
        return deepcopy(self.model.visual).requires_grad_()

    def encode_class_prompts(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        try:
            return self.optimized_text_model.encode_classes(names, templates)
        except ValueError as error:  # a prompt exceeds the context length
            raise InputError(str(error)) from error


class OpenCLIP(Encoder):
    """Any other architecture that open_clip builds, such as SigLIP or CoCa."""

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        weights.fetch_tokenizer_files(name, self.file)
        source = f"local-dir:{self.file.parent}"
        # It would warn that the model is random, although the weights are loaded right after.
        logging.getLogger("open_clip.factory").setLevel(logging.ERROR)
        try:
            import open_clip

            with torch.random.fork_rng(devices=[]):
                model, _, transform = open_clip.create_model_and_transforms(
                    source, load_weights=False, pretrained_text=False
                )
            open_clip.load_checkpoint(model, str(self.file))
            self.tokenize = open_clip.get_tokenizer(source)
        except ImportError as error:
            hint = "pip install open_clip_torch transformers"
            raise ModuleNotFoundError(f"{name} is not a plain CLIP, and needs: {hint}") from error
        except Exception as error:  # an arbitrary file fails in arbitrary ways
            cause = weights.summarize_error(error)
            raise InputError(f"open_clip cannot load {name} ({cause})") from error
        self.network = self.model = model.to(device).eval().requires_grad_(False)
        self.resize_steps = transform.transforms[:-2]  # all but ToTensor and Normalize
        config = open_clip.get_model_preprocess_cfg(model)
        size = config["size"]
        self.shape = (size, size) if isinstance(size, int) else (size[1], size[0])
        self.size = max(self.shape)
        self.mean = config["mean"]
        self.std = config["std"]
        self.scale = model.logit_scale.exp().item()
        self.widths = [self.encode_class_prompts(["object"], ["{}"]).shape[1]]

    def resize_to_square(self, image: Image.Image, whole: bool) -> Image.Image:
        if whole:
            return image.resize(self.shape, Image.Resampling.BICUBIC)
        for step in self.resize_steps:
            image = step(image)
        return image

    def compute_parts(self, pixels: Tensor) -> list[Tensor]:
        return [self.model.encode_image(pixels, normalize=False)]

    def encode_class_prompts(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        texts = [template.format(name) for name in names for template in templates]
        batches = self.tokenize(texts).to(self.device).split(64)
        features = torch.cat([self.model.encode_text(tokens, normalize=True) for tokens in batches])
        return F.normalize(features.unflatten(0, (len(names), -1)).mean(1), dim=1)


class ImageNet(Encoder):
    stride = 32

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        self.widths = [load_file(self.file)["fc.weight"].shape[1]]

    @cached_property
    def network(self) -> nn.Module:
        return self.create_trainable_network().eval().requires_grad_(False)

    def create_trainable_network(self) -> nn.Module:
        from torchvision import models  # slow to import, and few runs need it

        with torch.device("meta"):  # no random initialization
            network = models.get_model(self.name)
        state = {name: tensor.clone() for name, tensor in load_file(self.file).items()}
        network.load_state_dict(state, assign=True)
        network.fc = nn.Identity()
        return network.to(self.device, memory_format=torch.channels_last)


class DINOv2(Encoder):
    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        self.body = self.model = dinov2.build_model(load_file(self.file)).to(device)
        self.stride = self.model.patches.stride[0]
        self.widths = [self.model.patches.out_channels] * 2

    def compute_parts(self, pixels: Tensor) -> list[Tensor]:
        return self.network(pixels)


def create_encoder(
    name: str, device: torch.device, precision: str, config: clip_model.Config | None = None
) -> Encoder:
    """`config` takes the place of the configuration file beside a CLIP's weights."""
    if name in weights.IMAGENET_MODELS:
        return ImageNet(name, device, precision)
    if name in weights.DINOV2_MODELS:
        return DINOv2(name, device, precision)
    config_file = weights.find_weights_file(name).with_name(weights.CONFIG_FILE)
    if name in clip_model.MODELS:
        config = clip_model.Config()
    elif not config and config_file.exists() and not (config := weights.read_config(config_file)):
        return OpenCLIP(name, device, precision)
    return CLIP(name, device, precision, config)


class Backbone:
    """One encoder, or a CLIP and a second encoder, whose views replace CLIP's earlier layers."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        config: clip_model.Config | None = None,
        precision: str = "fp32",
    ) -> None:
        self.name = resolve_backbone_name(name) if name.startswith(weights.HUB_PREFIX) else name
        self.device = device
        self.precision = precision  # as requested; each encoder has the one that it runs in
        first, second = split_backbone_name(self.name)
        self.first = create_encoder(first, device, precision, config)
        self.encoders = [self.first, DINOv2(second, device, precision)] if second else [self.first]
        self.has_text_encoder = isinstance(self.first, CLIP | OpenCLIP)

    @property
    def clip(self) -> CLIP:
        if not isinstance(self.first, CLIP):
            raise InputError(f"this method trains a plain CLIP, and {self.first.name} is not one")
        return self.first

    @property
    def scale(self) -> float:
        """CLIP's factor from cosines to logits."""
        return getattr(self.first, "scale", 1.0)

    def split_views(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """The views in each encoder's rows. The first is the one that text is compared with."""
        first, *second = (
            encoder.split_views(table) for encoder, table in zip(self.encoders, rows, strict=True)
        )
        return [first[0], *second[0]] if second else first

    @cached_property
    def widths(self) -> list[int]:
        """The width of each view."""
        rows = [torch.zeros(1, sum(encoder.widths)) for encoder in self.encoders]
        return [view.shape[1] for view in self.split_views(rows)]

    @torch.no_grad()
    def encode_classes(
        self, classes: Sequence[str], templates: Sequence[str] = clip_model.TEMPLATES
    ) -> Tensor:
        """Each class's unit text embedding, in float32 at every precision, on the CPU."""
        names = [data.readable(name) for name in classes]
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with no_autocast, cpu_kernels.use_ieee_float32(self.device):
            return self.first.encode_class_prompts(names, templates).cpu()
