"""Plain image loading, task splits and corruptions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from din_cocoa import data


def test_load_image_applies_orientation_and_composites_on_white(tmp_path):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), (9, 8, 7, 255))
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise
    image.save(tmp_path / "a.png", exif=exif)
    assert np.asarray(data.load_image(tmp_path / "a.png")).tolist() == [[[255] * 3], [[9, 8, 7]]]


@given(st.integers(1, 400), st.integers(1, 20), st.integers(0, 2**31))
def test_tasks_partition_the_classes(class_count, task_count, seed):
    task_count = min(task_count, class_count)
    tasks = data.split_tasks(class_count, task_count, seed)
    assert sorted(sum(tasks, [])) == list(range(class_count))
    assert max(map(len, tasks)) - min(map(len, tasks)) <= 1
    assert tasks == data.split_tasks(class_count, task_count, seed)


@given(
    st.sampled_from(data.CORRUPTIONS),
    st.integers(1, 5),
    st.integers(0, 99),
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
)
def test_corruptions_keep_the_size_and_depend_only_on_the_seed(name, severity, seed, shape):
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8))
    corrupted = data.corrupt(image, name, severity, seed)
    np.random.seed(seed + 1)
    assert (corrupted.size, corrupted.mode) == (image.size, "RGB")
    assert corrupted == data.corrupt(image, name, severity, seed)


def test_motion_blur_keeps_a_flat_image_and_is_one_sided():
    flat = Image.new("RGB", (32, 32), (200,) * 3)
    assert data.corrupt(flat, "motion_blur", 5, 0) == flat
    weights = np.exp([-2, -0.5, 0])
    blurred = data.blur_along_line(np.float32([[0, 0, 0, 1, 0]]), radius=1, sigma=1, degrees=0)
    assert blurred[0] == pytest.approx([0, *weights / weights.sum(), 0])


def test_pixelate_averages_blocks():
    image = Image.fromarray(np.uint8([[0, 40, 100, 100], [40, 0, 200, 200]])).convert("RGB")
    pixels = np.asarray(data.corrupt(image, "pixelate", 2, 0))
    assert pixels[..., 0].tolist() == [[20, 20, 150, 150]] * 2


def test_fog_range_on_a_white_image():
    pixels = np.asarray(data.corrupt(Image.new("RGB", (64, 64), "white"), "fog", 5, 0))
    assert (pixels.min(), pixels.max()) == (255 // 4, 255)  # (1 + 3 * plasma) / 4


def test_edge_detector_finds_a_step():
    edges = data.detect_edges(np.float32([[0, 0, 0, 99, 99, 99]] * 3), 50, 150)
    assert edges.nonzero()[1].tolist() == [2, 2, 2]


@pytest.mark.parametrize("name, severity, expected", [
    ("snow", 1, [113.2, 161.1, 208.4, 16.0]),
    ("snow", 5, [193.9, 223.8, 246.7, 19.2]),
    ("spatter", 3, [66.5, 128.9, 188.5, 18.6]),
    ("spatter", 5, [60.4, 106.2, 151.8, 28.4]),
])  # fmt: skip
def test_snow_and_spatter_match_reference_statistics(name, severity, expected):
    """Channel means and the standard deviation, over 30 samples of imagecorruptions 1.1.2."""
    image = Image.new("RGB", (224, 224), (60, 120, 180))
    samples = np.array([data.corrupt(image, name, severity, seed) for seed in range(30)])
    statistics = [*samples.mean((0, 1, 2)), samples.std((1, 2)).mean()]
    assert statistics == pytest.approx(expected, abs=0.6)
