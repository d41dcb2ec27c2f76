"""The plain CLIP, with open_clip as the oracle."""

import open_clip
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from din_cocoa import clip_model


@pytest.mark.pretrained
@given(st.text(max_size=12) | st.text("ab l'sS-9é \n", max_size=30))
@example("Don't  SHOUT at the café's 3,141 naïve piñatas!!")
@example("&amp;lt;b&amp;gt; Ã©tÃ© ﬁsh “quoted” 日本語 🦊\u00a0\t")
@example("aaaaaaaaaaaaaaaaaaaaaaaaa lllllll ......")
def test_tokens_match_open_clip(text):
    assert torch.equal(clip_model.tokenize(text), open_clip.tokenize(text))


def test_text_beyond_context_length_is_named_in_error():
    assert clip_model.tokenize("fox " * 75)[0, -1] == clip_model.END_TOKEN
    with pytest.raises(ValueError, match="'fox fox .* is too long: 78 tokens"):
        clip_model.tokenize(["owl", "fox " * 76])


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["resnet", "vit"])
def test_features_match_open_clip(create_tiny_clip, architecture):
    oracle, file = create_tiny_clip(architecture)
    model, _ = clip_model.load(file)
    pixels = torch.randn(3, 3, 64, 64)
    tokens = clip_model.tokenize([f"{'big ' * (i % 7)}fox {i}" for i in range(20)])
    actual = model.encode_image(pixels), model.encode_text(tokens)
    expected = oracle.encode_image(pixels), oracle.encode_text(tokens)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["resnet", "vit"])
def test_image_tower_traces_as_one_graph_and_trains_in_float16(create_tiny_clip, architecture):
    tower = clip_model.load(create_tiny_clip(architecture)[1])[0].visual.requires_grad_()
    pixels = torch.randn(2, 3, 64, 64)
    compiled = torch.compile(tower, backend="eager", fullgraph=True)
    with torch.autocast("cpu", torch.float16):
        features = compiled(pixels)
    features.float().square().mean().backward()
    assert features.dtype == torch.float16
    assert F.cosine_similarity(features.float(), tower(pixels)).min() > 0.999
    assert all(parameter.grad.isfinite().all() for parameter in tower.parameters())


@pytest.mark.parametrize("size", [(224, 224), (640, 427), (301, 1000), (50, 77)])
def test_preprocess_matches_open_clip(create_tiny_clip, size):
    image = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB")
    expected = open_clip.image_transform(224, is_train=False)(image)
    _, preprocess = clip_model.load(create_tiny_clip()[1], config=clip_model.Config(size=224))
    torch.testing.assert_close(preprocess(image), expected, atol=0.031, rtol=0)  # 2 of 255


def test_unknown_name_lists_the_models():
    with pytest.raises(ValueError, match="'RN51'.*RN50, ViT-B/32"):
        clip_model.load("RN51")
