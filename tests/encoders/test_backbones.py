"""The encoders, with open_clip, transformers and torchvision as oracles."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from synthetic_data import load_demo_images

from din_cocoa import clip_model
from din_cocoa.encoders import backbones, cpu_kernels, weights
from din_cocoa.utils.errors import InputError

CPU = torch.device("cpu")
VISION = {"layers": 2, "width": 64, "patch_size": 16, "image_size": 32}
TEXT = {"layers": 1, "width": 64, "heads": 1}
CONFIG = {"embed_dim": 16, "vision_cfg": VISION, "text_cfg": TEXT}


def save_open_clip(directory, config, **preprocess):
    model_class = open_clip.CoCa if "multimodal_cfg" in config else open_clip.CLIP
    oracle = model_class(**{key: config[key] for key in config if key != "custom_text"}).eval()
    directory.mkdir(parents=True, exist_ok=True)
    save_file(oracle.state_dict(), directory / clip_model.WEIGHTS_FILE)
    document = {"model_cfg": config, "preprocess_cfg": preprocess}
    (directory / weights.CONFIG_FILE).write_text(json.dumps(document))
    return oracle


def encode_views(encoder, images, whole=False):
    arrays = [encoder.resize_to_array(image, whole) for image in images]
    rows = encoder.encode_batch(torch.tensor(np.stack(arrays), device=encoder.device))
    return [view.float() for view in encoder.split_views(rows.cpu())]


@torch.no_grad()
def assert_matches_open_clip(backbone, oracle, size, **statistics):
    image = load_demo_images()[0]
    pixels = open_clip.image_transform(size, is_train=False, **statistics)(image)[None]
    expected = oracle.encode_image(pixels, normalize=False)
    torch.testing.assert_close(
        encode_views(backbone.first, [image])[0], expected, atol=5e-3, rtol=2e-3
    )
    expected = oracle.encode_text(
        open_clip.tokenize("a fox", oracle.context_length), normalize=True
    )
    torch.testing.assert_close(
        backbone.encode_classes(["fox"], ["a {}"]), expected, atol=1e-4, rtol=0
    )


@pytest.mark.pretrained
@torch.no_grad()
@pytest.mark.parametrize("name, oracle_name", [("RN50", "RN50"), ("ViT-B/32", "ViT-B-32")])
def test_openai_weights_match_open_clip(name, oracle_name):
    backbone = backbones.Backbone(name, CPU)
    oracle = open_clip.create_model(f"{oracle_name}-quickgelu", str(backbone.first.file)).eval()
    assert_matches_open_clip(backbone, oracle, 224)
    pixels = backbone.first.model.preprocess(load_demo_images()[0])[None]
    actual = backbone.first.model.encode_image(pixels)
    torch.testing.assert_close(actual, oracle.encode_image(pixels), atol=2e-4, rtol=0)


@pytest.mark.pretrained
@torch.no_grad()
def test_dinov2_matches_transformers_on_square_and_wide_frames():
    from transformers import Dinov2Config, Dinov2Model

    encoder = backbones.DINOv2("dinov2-small", CPU, "fp32")
    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    oracle = Dinov2Model.from_pretrained(
        encoder.file.parent, config=config, attn_implementation="eager"
    )
    for size in [(160, 160), (320, 180)]:
        image = load_demo_images()[0].resize(size)
        pixels = encoder.normalize_pixels(torch.tensor(encoder.resize_to_array(image, True))[None])
        output = oracle(pixels, output_attentions=True)
        attention = output.attentions[-1][:, :, 0, 1:].mean(1)[..., None]
        patches = (attention * output.last_hidden_state[:, 1:]).sum(1) / attention.sum(1)
        expected = [output.pooler_output, patches]
        torch.testing.assert_close(encoder.model(pixels), expected, atol=1e-3, rtol=0)
        for precision, min_cosine in {"fp32": 0.99999, "int8": 0.997}.items():
            views = encode_views(backbones.DINOv2("dinov2-small", CPU, precision), [image], True)
            assert F.cosine_similarity(torch.cat(views), torch.cat(expected)).min() >= min_cosine


@pytest.mark.pretrained
@torch.no_grad()
def test_imagenet_network_matches_torchvision_and_draws_no_random_numbers():
    from torchvision.models import resnet18

    state = torch.get_rng_state()
    encoder = backbones.Backbone("resnet18", CPU).first
    next(encoder.create_trainable_network().parameters()).zero_()
    (actual,) = encode_views(encoder, load_demo_images()[:1])
    assert torch.equal(torch.get_rng_state(), state)
    oracle = resnet18().eval()
    oracle.load_state_dict(load_file(encoder.file))
    oracle.fc = torch.nn.Identity()
    transform = open_clip.image_transform(224, False, encoder.mean, encoder.std)
    torch.testing.assert_close(
        actual, oracle(transform(load_demo_images()[0])[None]), atol=5e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", ["ViT-B-16", "ViT-L-14-336-quickgelu", "ViT-H-14", "RN50x4"])
def test_open_clip_configurations_with_fewer_layers(tmp_path, name):
    config = open_clip.get_model_config(name)
    config["vision_cfg"] |= {"layers": [1] * 4, "width": 16} if name[:2] == "RN" else {"layers": 2}
    config["text_cfg"] |= {"layers": 1, "width": 40, "heads": 2}
    statistics = {"mean": (0.5, 0.4, 0.3), "std": (0.1, 0.2, 0.3)}
    oracle = save_open_clip(tmp_path, config, **statistics)
    backbone = backbones.Backbone(str(tmp_path), CPU)
    assert_matches_open_clip(backbone, oracle, config["vision_cfg"]["image_size"], **statistics)


COCA = {
    "custom_text": True,
    "vision_cfg": VISION
    | {"attentional_pool": True, "attn_pooler_heads": 2, "output_tokens": True},
    "text_cfg": TEXT | {"embed_cls": True, "output_tokens": True, "context_length": 76},
    "multimodal_cfg": TEXT | {"context_length": 76},
    "embed_dim": 64,
}


@pytest.mark.parametrize("changes, size, encoder_class", [
    ({}, 32, backbones.CLIP),
    ({"vision_cfg": VISION | {"image_size": [32, 32]}}, 32, backbones.CLIP),
    ({"vision_cfg": VISION | {"image_size": [48, 32]}}, (48, 32), backbones.OpenCLIP),
    ({"vision_cfg": VISION | {"pool_type": "avg"}}, 32, backbones.OpenCLIP),
    (COCA, 32, backbones.OpenCLIP),
])  # fmt: skip
def test_architectures_in_a_training_checkpoint(tmp_path, changes, size, encoder_class):
    oracle = save_open_clip(tmp_path, CONFIG | changes)
    (tmp_path / clip_model.WEIGHTS_FILE).unlink()
    state = {f"module.{name}": tensor for name, tensor in oracle.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "open_clip_pytorch_model.bin")
    rng_state = torch.get_rng_state()
    backbone = backbones.Backbone(str(tmp_path), CPU)
    assert type(backbone.first) is encoder_class
    assert_matches_open_clip(backbone, oracle, size)
    assert encode_views(backbone.first, load_demo_images()[:1], whole=True)[0].shape[0] == 1
    assert torch.equal(torch.get_rng_state(), rng_state)
    if encoder_class is backbones.OpenCLIP:
        with pytest.raises(InputError, match="trains a plain CLIP"):
            _ = backbone.clip


@pytest.mark.parametrize("pooling", [{}, {"pool_type": "avg"}])
@pytest.mark.parametrize("content", [b"", b"not weights", [1, 2], {"weight": torch.zeros(1)}])
def test_invalid_weights_give_one_line(tmp_path, pooling, content):
    document = {"model_cfg": CONFIG | {"vision_cfg": VISION | pooling}}
    (tmp_path / weights.CONFIG_FILE).write_text(json.dumps(document))
    file = tmp_path / "open_clip_pytorch_model.bin"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(InputError, match="does not hold CLIP weights|cannot load") as error:
        backbones.Backbone(str(tmp_path), CPU)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("text", ["", "[]", '{"model_cfg": {"vision_cfg": 1, "text_cfg": {}}}'])
def test_invalid_configuration_is_named(create_tiny_clip, tmp_path, text):
    shutil.copy(create_tiny_clip()[1], tmp_path)
    (tmp_path / weights.CONFIG_FILE).write_text(text)
    with pytest.raises(InputError, match="open_clip_config.json is not an open_clip configuration"):
        backbones.Backbone(str(tmp_path), CPU)


def test_unknown_weights_need_a_configuration(create_tiny_clip, tmp_path):
    with pytest.raises(InputError, match="do not determine their activation.*open_clip_config"):
        backbones.Backbone(str(shutil.copy(create_tiny_clip()[1], tmp_path)), CPU)


@pytest.mark.pretrained
def test_openai_weights_need_no_configuration(tmp_path):
    (tmp_path / "rn50.safetensors").symlink_to(weights.find_weights_file("RN50"))
    assert backbones.Backbone(str(tmp_path / "rn50.safetensors"), CPU).widths == [1024, 2048, 1024]


def test_long_class_name_is_an_input_error(create_tiny_clip):
    with pytest.raises(InputError, match="is too long"):
        backbones.Backbone(create_tiny_clip()[1], CPU).encode_classes(["fox " * 80])


def test_local_directory_with_merges_needs_no_hub(create_tiny_clip, tmp_path, monkeypatch):
    shutil.copytree(Path(create_tiny_clip()[1]).parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(weights.fetch_backbone_files(create_tiny_clip()[1])[1], tmp_path)
    expected = backbones.Backbone(create_tiny_clip()[1], CPU).encode_classes(["fox"])
    monkeypatch.setattr(clip_model, "hf_hub_download", None)
    assert {file.parent for file in weights.fetch_backbone_files(str(tmp_path))} == {tmp_path}
    assert torch.equal(backbones.Backbone(str(tmp_path), CPU).encode_classes(["fox"]), expected)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """An empty hub cache, with no network. The value maps a repository to its directory."""

    def download_file(*arguments, **options):
        options |= {"cache_dir": tmp_path, "local_files_only": True}
        return huggingface_hub.hf_hub_download(*arguments, **options)

    monkeypatch.setattr(clip_model, "hf_hub_download", download_file)
    return lambda repository: tmp_path / f"models--{repository.replace('/', '--')}"


def test_hub_name_is_pinned_and_survives_an_update(offline_hub):
    directory = offline_hub("org/clip")
    old_commit, new_commit = "a" * 40, "b" * 40
    oracle = save_open_clip(directory / "snapshots" / old_commit, CONFIG)
    save_open_clip(directory / "snapshots" / new_commit, CONFIG)
    (directory / "refs").mkdir()
    for reference in ("main", "v1"):
        (directory / "refs" / reference).write_text(old_commit)
    name = backbones.Backbone("hf-hub:org/clip", CPU).name
    assert name == f"hf-hub:org/clip@{old_commit}"

    (directory / "refs/main").write_text(new_commit)
    assert torch.equal(backbones.Backbone(name, CPU).clip.model.text.proj, oracle.text_projection)
    assert weights.resolve_backbone_name("hf-hub:org/clip@v1") == name
    resolved = weights.resolve_backbone_name("hf-hub:org/clip+dinov2-base")
    assert resolved == f"hf-hub:org/clip@{new_commit}+dinov2-base"


def test_fetch_needs_exactly_the_weights_the_tokenizer_and_the_second_encoder(offline_hub):
    files = []
    for (repository, commit), filename in [
        (clip_model.MODELS["ViT-B/32"], "open_clip_model.safetensors"),
        (clip_model.MODELS["RN50"], "merges.txt"),
        (weights.DINOV2_MODELS["dinov2-base"], "model.safetensors"),
    ]:
        with pytest.raises(OSError, match=f"cannot download {filename} of {repository}"):
            weights.fetch_backbone_files("ViT-B/32+dinov2-base")
        files.append(offline_hub(repository) / "snapshots" / commit / filename)
        files[-1].parent.mkdir(parents=True)
        files[-1].touch()
    assert weights.fetch_backbone_files("ViT-B/32+dinov2-base") == files


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["resnet", "vit"])
def test_folded_float16_network_matches_float32(create_tiny_clip, architecture):
    """The network that CUDA runs, on whichever device there is."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    body = clip_model.load(create_tiny_clip(architecture)[1], device)[0].visual.body
    pixels = torch.randn(2, 3, 64, 64, device=device)
    folded = backbones.fold_units(body, torch.float16)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())
    with torch.autocast(device.type, torch.float16):
        outputs = folded(pixels)
    for actual, expected in zip(outputs, body(pixels), strict=True):
        assert F.cosine_similarity(actual.flatten(1).float(), expected.flatten(1)).min() > 0.9999


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("size", [(64, 64), (640, 427), (301, 1000), (50, 77), (900, 30)])
def test_resize_for_cuda_matches_pillow(create_tiny_clip, size, whole):
    encoder = backbones.Backbone(create_tiny_clip()[1], CPU).first
    image = load_demo_images()[0].resize(size)
    expected = encoder.resize_to_array(image, whole)
    encoder.device = torch.device("cuda")
    actual = encoder.resize_to_array(image, whole)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert abs(actual.astype(int) - expected).mean() < 0.2


@pytest.mark.pretrained
@torch.no_grad()
def test_float16_rn50_is_accurate_on_a_white_background():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    encoder = backbones.Backbone("RN50", device, precision="fp16").first
    image = load_demo_images()[2]
    pixels = torch.tensor(encoder.resize_to_array(image, True))[None]
    expected = backbones.Backbone("RN50", CPU).clip.model.visual(
        encoder.normalize_pixels(pixels.to(device)).cpu()
    )
    if device.type == "cpu":
        encoder.network = backbones.fold_units(encoder.body, torch.float16)
    with cpu_kernels.use_ieee_float32(device):
        (actual, *_) = encode_views(encoder, [image], whole=True)
    assert F.cosine_similarity(actual, expected) > 0.999


@pytest.mark.parametrize("architecture", ["resnet", "vit"])
@torch.no_grad()
def test_pooled_features_do_not_depend_on_the_batch_size(create_tiny_clip, architecture):
    encoder = backbones.Backbone(create_tiny_clip(architecture)[1], CPU).first
    tokens, _ = encoder.network(torch.randn(encoder.cpu_batch_size, 3, 64, 64))
    encoder.network = lambda tokens: (tokens, None)
    expected = encoder.compute_parts(tokens)[0]
    for count in (1, 2, 3):
        assert torch.equal(encoder.compute_parts(tokens[-count:])[0], expected[-count:])
