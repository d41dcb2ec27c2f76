import numpy as np
import pytest
import torch
import torch.nn.functional as F
from synthetic_data import load_demo_images

from din_cocoa import clip_model
from din_cocoa.encoders import backbones, cpu_kernels

CPU = torch.device("cpu")
requires_onednn = pytest.mark.skipif(not cpu_kernels.has_onednn(CPU), reason="no oneDNN kernels")


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 5, 7, 7), (3, 5, 14, 28), (1, 5, 9, 16)])
def test_winograd_convolution_matches_direct_convolution(shape):
    unit, x = clip_model.ConvNorm(5, 6, 3), torch.randn(shape)
    unit.norm.bias.fill_(0.25)
    expected = unit.norm.eval()(unit.conv(x)).relu()
    torch.testing.assert_close(cpu_kernels.WinogradConvNorm(unit)(x), expected, atol=1e-3, rtol=0)


@pytest.mark.pretrained
@requires_onednn
@torch.no_grad()
@pytest.mark.parametrize("name, precision, kernels, min_cosine", [
    ("RN50", "fp32", {"FusedConvNorm", "WinogradConvNorm"}, 0.99999),
    ("RN50", "bf16", {"FusedConvNorm"}, 0.997),
    ("ViT-B/32", "fp32", {"FrozenLinear"}, 0.99999),
    ("ViT-B/32", "bf16", {"BFloat16Block"}, 0.997),
    ("ViT-B/32", "int8", {"Int8Block"}, 0.997),
])  # fmt: skip
def test_kernels_run_and_match_the_plain_network(name, precision, kernels, min_cosine, monkeypatch):
    if precision == "bf16" and not cpu_kernels.supports_bfloat16():
        pytest.skip("this CPU has no bfloat16")
    monkeypatch.setattr(cpu_kernels, "supports_amx", lambda: False)
    encoder = backbones.Backbone(name, CPU, precision=precision).first
    layers = {type(layer).__name__ for layer in encoder.network.modules()}
    assert kernels <= layers and "ConvNorm" not in layers and encoder.precision == precision

    images = load_demo_images()[-3:]
    images[0] = images[0].resize((160, 90))
    arrays = [encoder.resize_to_array(image, whole=True) for image in images]
    assert [array.shape[:2] for array in arrays] == [(224, 384), (224, 224), (224, 224)]
    batches = [torch.tensor(np.stack(x)) for x in (arrays[:1], arrays[1:], arrays[2:])]
    wide, together, alone = (
        encoder.split_views(encoder.encode_batch(x))[0].float() for x in batches
    )
    expected = torch.cat([encoder.model.visual(encoder.normalize_pixels(x)) for x in batches[:2]])
    assert F.cosine_similarity(torch.cat([wide, together]), expected).min() >= min_cosine
    assert F.cosine_similarity(together[1:], alone) >= 0.9999


@pytest.mark.parametrize("has_bfloat16, has_amx, resnet, vit", [
    (False, False, ["fp32", "fp32", "fp32"], ["fp32", "fp32", "int8"]),
    (True, False, ["fp32", "bf16", "bf16"], ["fp32", "bf16", "int8"]),
    (True, True, ["fp32", "bf16", "bf16"], ["fp32", "bf16", "bf16"]),
])  # fmt: skip
def test_precision_on_each_type_of_cpu(
    create_tiny_clip, monkeypatch, has_bfloat16, has_amx, resnet, vit
):
    monkeypatch.setattr(cpu_kernels, "has_onednn", lambda device: True)
    monkeypatch.setattr(cpu_kernels, "supports_bfloat16", lambda: has_bfloat16)
    monkeypatch.setattr(cpu_kernels, "supports_amx", lambda: has_amx)
    for architecture, expected in {"resnet": resnet, "vit": vit}.items():
        body = clip_model.load(create_tiny_clip(architecture)[1])[0].visual.body
        actual = [cpu_kernels.select_precision(body, x) for x in ("fp32", "bf16", "int8")]
        assert actual == expected


@requires_onednn
def test_fp32_stays_float32_on_a_cpu_with_bfloat16(create_tiny_clip, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "supports_bfloat16", lambda: True)
    network = backbones.Backbone(create_tiny_clip()[1], CPU).first.network
    units = [unit for unit in network.modules() if isinstance(unit, cpu_kernels.FusedConvNorm)]
    assert {unit.dtype for unit in units} == {torch.float32}


@requires_onednn
@pytest.mark.parametrize("forward, cause", [
    (lambda self, x: x.flip(-1), "cosine"),
    (lambda self, x: torch.ops.onednn.no_such_kernel(x), "no_such_kernel"),
])  # fmt: skip
def test_faulty_or_missing_kernel_is_logged_and_not_used(
    create_tiny_clip, monkeypatch, caplog, forward, cause
):
    body = clip_model.load(create_tiny_clip("vit")[1])[0].visual.body
    assert cpu_kernels.optimize_network(body, 64, "int8") is not body
    monkeypatch.setattr(cpu_kernels.Int8Block, "forward", forward)
    assert cpu_kernels.optimize_network(body, 64, "int8") is body and cause in caplog.text


def test_torch_without_onednn_uses_plain_networks(create_tiny_clip, monkeypatch):
    expected = backbones.Backbone(create_tiny_clip("vit")[1], CPU).encode_classes(["fox"])
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    backbone = backbones.Backbone(create_tiny_clip("vit")[1], CPU, precision="int8")
    torch.testing.assert_close(backbone.encode_classes(["fox"]), expected)
    assert backbone.first.precision == "fp32" and backbone.first.network is backbone.first.body
