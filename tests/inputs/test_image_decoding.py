"""Image files as users save them."""

import io
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps
from synthetic_data import ROOT, encode_image, write_files

from din_cocoa.inputs import image_decoding
from din_cocoa.inputs.records import Record

RAMP = np.tile(np.arange(256), (8, 1))
ORIENTATION = 0x0112


def save_and_decode(image, path, **options):
    image.save(path, **options)
    return np.asarray(image_decoding.open_image(path))


@pytest.mark.parametrize("mode, transparent, black, options", [
    ("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), {}),
    ("LA", (0, 0), (0, 255), {}),
    ("P", 1, 0, {"transparency": 1}),
    ("L", 9, 0, {"transparency": 9}),
    ("RGB", (1, 2, 3), (0, 0, 0), {"transparency": (1, 2, 3)}),
    ("I;16", 7, 0, {"transparency": 7}),
])  # fmt: skip
def test_transparency_becomes_white(tmp_path, mode, transparent, black, options):
    image = Image.new(mode, (2, 1), transparent)
    if mode == "P":
        image.putpalette([0] * 6)
    image.putpixel((1, 0), black)
    assert save_and_decode(image, tmp_path / "a.png", **options).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("mode, color, name", [
    ("L", 128, "a.bmp"), ("CMYK", (0, 0, 0, 127), "a.tiff"), ("I;16", 32896, "a.png"),
    ("I;16", 32896, "a.tif"), ("F", 0.502, "a.tif"), ("RGB", (128,) * 3, "a.webp"),
])  # fmt: skip
def test_every_mode_becomes_rgb(tmp_path, mode, color, name):
    pixels = save_and_decode(Image.new(mode, (1, 1), color), tmp_path / name, lossless=True)
    assert pixels.tolist() == [[[128] * 3]]


def test_jpeg_orientation_is_applied(tmp_path):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[ORIENTATION] = 6  # clockwise: the left becomes the top
    pixels = save_and_decode(image, tmp_path / "a.jpg", exif=exif)
    assert (pixels.shape, pixels[2, 8, 0], pixels[-2, 8, 0]) == ((32, 16, 3), 255, 0)


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_every_orientation_matches_pillow(tmp_path, orientation, name):
    image, exif = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3)), Image.Exif()
    exif[ORIENTATION] = orientation
    pixels = save_and_decode(image, tmp_path / name, exif=exif, lossless=True)
    with Image.open(tmp_path / name) as file:
        assert np.array_equal(pixels, ImageOps.exif_transpose(file))
    with Image.open(tmp_path / name) as file:
        assert np.array_equal(pixels, image_decoding.standardize_image(file))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_malformed_exif_is_tolerated(tmp_path, name):
    image = Image.new("RGB", (4, 2))
    rotation = struct.pack("<HHII", ORIENTATION, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + rotation + resolution_as_text + bytes(4)
    assert save_and_decode(image, tmp_path / name, exif=exif).shape == (4, 2, 3)
    assert save_and_decode(image, tmp_path / name, exif=b"Exif\0\0no tags").shape == (2, 4, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_corrupt_file_gives_an_image_or_oserror(image_format, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**5)
    rng, outcomes = np.random.default_rng(0), set()
    original = encode_image("owl", kind=image_format)
    for _ in range(200):
        content = np.frombuffer(original, np.uint8).copy()
        content[rng.integers(0, 200, 2)] = rng.integers(0, 256, 2)
        try:
            outcomes.add(image_decoding.decode_image(bytes(content[: rng.choice([99, 9999])])).mode)
        except OSError:
            outcomes.add("error")
    assert "error" in outcomes and outcomes <= {"RGB", "error"}


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 4}])
@pytest.mark.parametrize("min_side", [None, 32])
def test_jpeg_may_lack_its_end_marker_but_no_pixel_data(options, min_side):
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", **options)
    content = file.getvalue()
    expected = image_decoding.decode_image(content, min_side)
    for missing_bytes in (1, 2):
        assert image_decoding.decode_image(content[:-missing_bytes], min_side) == expected
    for missing_bytes in (100, len(content) // 2):
        with pytest.raises(OSError, match="truncated"):
            image_decoding.decode_image(content[:-missing_bytes], min_side)


def test_device_and_oversized_file_are_refused_unread(tmp_path, monkeypatch):
    with pytest.raises(OSError, match="a device"):
        image_decoding.open_image(Path(os.devnull))
    monkeypatch.setattr(image_decoding, "MAX_FILE_BYTES", 9)
    with pytest.raises(OSError, match="10 bytes; the limit is 9"):
        image_decoding.open_image(write_files(tmp_path, {"a.png": bytes(10)}) / "a.png")


def test_corruption_depends_on_the_file_name_and_not_on_the_root(tmp_path):
    names = ["a/owl/1.png", "b/owl/1.png", "a/owl/2.png"]
    write_files(tmp_path, dict.fromkeys(names, encode_image("owl")))
    first, moved, other = (
        image_decoding.load_record(Record(tmp_path / name, 0, "snow", 5)) for name in names
    )
    assert first == moved != other


def make_png_chunk(chunk_type, body):
    checksum = zlib.crc32(chunk_type + body)
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)


@pytest.mark.parametrize("factor", [4, 16, 64, 257])
def test_sensor_that_fills_part_of_16_bits(tmp_path, factor):
    gray = save_and_decode(Image.fromarray((RAMP * factor).astype(np.uint16)), tmp_path / "a.tif")
    assert abs(gray[..., 0] - RAMP).max() <= 1

    rows = b"".join(b"\0" + (row * factor).repeat(3).astype(">u2").tobytes() for row in RAMP)
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 256, 8, 16, 2, 0, 0, 0))
    body = make_png_chunk(b"IDAT", zlib.compress(rows)) + make_png_chunk(b"IEND", b"")
    color = np.asarray(image_decoding.decode_image(b"\x89PNG\r\n\x1a\n" + header + body))
    assert abs(color - RAMP[..., None]).max() <= 1


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1.01, 9999, -9999])
def test_one_outlier_does_not_darken_a_float_image(tmp_path, outlier):
    values = np.float32(RAMP / 255)
    values[0, 0] = outlier
    pixels = save_and_decode(Image.fromarray(values), tmp_path / "a.tif")
    assert abs(pixels[1:, :, 0] - RAMP[1:]).max() <= 1


def test_color_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    pixels = save_and_decode(
        Image.new("RGB", (1, 1), "red"), tmp_path / "a.png", icc_profile=swapped
    )
    assert abs(pixels[0, 0] - np.array([0, 255, 0])).max() <= 2


def test_heic_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    heif = pillow_heif.from_pillow(Image.new("RGB", (64, 32), (200, 90, 20)))
    heif.save(tmp_path / "a.heic", exif=exif.tobytes())
    pixels = np.asarray(image_decoding.open_image(tmp_path / "a.heic"))
    assert pixels.shape == (64, 32, 3) and abs(pixels[9, 9] - np.array([200, 90, 20])).max() < 6


def test_other_formats_import_neither_pillow_heif_nor_torchvision():
    script = """
import sys
from din_cocoa.encoders import feature_extraction
feature_extraction.image_decoding.decode_image(sys.stdin.buffer.read())
print(sorted({"pillow_heif", "torchvision"} & sys.modules.keys()))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=encode_image("owl"), cwd=ROOT
    )
    assert output.strip() == b"[]"


def test_tiff_with_only_a_preview_is_refused(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "raw.tif", tiffinfo={254: 1})
    with pytest.raises(OSError, match="only a preview"):
        image_decoding.open_image(tmp_path / "raw.tif")


def test_image_beyond_max_pixels_is_subsampled(tmp_path, monkeypatch):
    monkeypatch.setattr(image_decoding, "MAX_PIXELS", 100)
    pixels = save_and_decode(Image.new("RGB", (40, 20), (1, 2, 3)), tmp_path / "a.png")
    assert pixels.shape == (7, 14, 3) and pixels[0, 0].tolist() == [1, 2, 3]


def test_box_expands_to_a_square_within_the_frame():
    crop = image_decoding.crop_to_box(
        Image.fromarray(np.uint8(RAMP[:, :16])), (0.875, 0, 0.125, 0.5)
    )
    assert np.asarray(crop)[0].tolist() == [12, 13, 14, 15]
