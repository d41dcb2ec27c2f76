"""Augmentation against torchvision and hand-computed values, and the pixel cache."""

import pytest
import torch
import torchvision.transforms.v2.functional as reference
from PIL import Image
from synthetic_data import CLASSES

from din_cocoa.cache import Cache
from din_cocoa.encoders import image_loader, pixel_cache
from din_cocoa.encoders.backbones import Backbone
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.encoders.image_set import ImageSet
from din_cocoa.inputs.records import Record

CPU = torch.device("cpu")


def test_crop_of_the_top_left_quarter_mirrored():
    pixels = torch.arange(4.0).expand(1, 1, 4, 4) + 10 * torch.arange(4.0)[:, None]
    crop = torch.tensor([[[-0.5, 0, -0.5], [0, 0.5, -0.5]]])
    coordinates = torch.tensor([0, 0.25, 0.75, 1.25])  # of the output pixels' centres, clamped
    expected = coordinates.flip(0) + 10 * coordinates[:, None]
    torch.testing.assert_close(image_loader.apply_crops(pixels, crop)[0, 0], expected)


def test_sampled_crops_stay_inside_the_image_and_half_are_mirrored():
    crops = image_loader.sample_crops(2000)
    sides = crops[:, :, :2].diagonal(dim1=1, dim2=2)
    assert (sides.abs() + crops[:, :, 2].abs()).max() <= 1 + 1e-6
    assert 0.74 < sides.abs().prod(1).min() < 0.8 and (sides[:, 1] > 0).all()
    assert (sides[:, 0] < 0).float().mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("index, name", [(0, "brightness"), (1, "contrast"), (2, "saturation")])
@pytest.mark.parametrize("factor", [0, 0.6, 1.4])
def test_jitter_matches_torchvision(index, name, factor):
    pixels, jitter = torch.rand(2, 3, 8, 8), torch.tensor([1.0, 1, 1, 0]).repeat(2, 1)
    jitter[:, index] = factor
    expected = getattr(reference, f"adjust_{name}")(pixels, factor)
    torch.testing.assert_close(
        image_loader.apply_jitter(pixels, jitter), expected, atol=1e-3, rtol=0
    )


def test_a_third_of_a_hue_turn_maps_red_to_green():
    red = torch.tensor([0.6, 0.3, 0.3]).view(1, 3, 1, 1)
    r, g, b = image_loader.apply_jitter(red, torch.tensor([[1, 1, 1, 1 / 3]])).flatten().tolist()
    assert (g - r, b - r) == pytest.approx((0.3, 0), abs=1e-5)


@pytest.fixture
def load_images(create_tiny_clip, photo_directory, tmp_path):
    extractor = FeatureExtractor(Backbone(create_tiny_clip()[1], CPU), Cache(tmp_path / "cache"))

    def load(gigabytes=1, **changes):
        records = [Record(photo_directory / d / c / "0.png", 0, d) for c in CLASSES for d in "ab"]
        encoded = extractor.extract([r._replace(**changes) for r in records], encode=False)
        return ImageSet(encoded, extractor, pixel_cache.PixelCache(tmp_path / "pixels", gigabytes))

    return load


def test_loaded_batches_equal_clip_s_preprocessing(load_images):
    images = load_images(whole=False)
    encoder = images.extractor.backbone.first
    loader = image_loader.BatchLoader(CPU, encoder, crop=True)
    batches = torch.arange(12).flip(0).split(2)
    expected = [encoder.model.preprocess(Image.open(r.path)) for r in images.records[::-1]]
    actual = torch.cat(list(loader.load(images.pixels, batches, training=False)))
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-5, rtol=0)
    assert not torch.allclose(next(loader.load(images.pixels, batches, training=True)), actual[:2])


def test_corruptions_are_computed_once(load_images, monkeypatch):
    first = torch.stack(load_images(domain="fog", severity=5).pixels)
    assert not torch.equal(first, torch.stack(load_images(domain="fog", severity=1).pixels))
    monkeypatch.setattr(pixel_cache, "decode_record", None)
    assert torch.equal(first, torch.stack(load_images(domain="fog", severity=5).pixels))


def test_pixel_cache_keeps_its_size_limit_and_replaces_truncated_files(load_images, tmp_path):
    expected = torch.stack(load_images().pixels).clone()
    next(tmp_path.glob("pixels/*.rgb")).write_bytes(b"truncated")
    pixels = load_images(gigabytes=1e-4).pixels  # room for one of the two domains
    assert torch.equal(torch.stack(pixels), expected)
    assert len(list(tmp_path.glob("pixels/*.rgb"))) == 1


def test_too_little_disk_space_raises_before_decoding(load_images, monkeypatch):
    usage = pixel_cache.shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(pixel_cache.shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(pixel_cache, "decode_record", None)
    with pytest.raises(OSError, match="move --cache"):
        len(load_images().pixels)
