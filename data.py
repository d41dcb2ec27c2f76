"""Images from disk, task splits, and the corruptions of CUB-Corruptions.

>>> import data
>>> from PIL import Image
>>> data.readable("001.Black_footed_Albatross")
'Black footed Albatross'
>>> [len(classes) for classes in data.split_tasks(classes=7, tasks=3, seed=0)]
[3, 2, 2]
>>> data.corrupt(Image.new("RGB", (224, 224), "teal"), "fog", severity=5, seed=0).size
(224, 224)
"""

import math
import re
import unicodedata
from pathlib import Path

import numpy as np
import scipy
from numpy.random import Generator
from PIL import Image, ImageOps

CLASS_NUMBER = re.compile(r"^(\d+\.\s*|\d+(\.\d+)+[-_.]\s*|0\d+[-_ ]+)(?=[^\W\d])")


def readable(name: str) -> str:
    """A class directory's name as prompt text."""
    words = CLASS_NUMBER.sub("", unicodedata.normalize("NFC", name).strip())
    return " ".join(re.sub(r"[_-]", " ", words).split()) or name


def load_image(path: str | Path) -> Image.Image:
    """An upright RGB image, with any transparency composited onto white."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def split_tasks(classes: int, tasks: int, seed: int) -> list[list[int]]:
    """Partition the labels into tasks whose sizes differ by at most one."""
    if not 1 <= tasks <= classes:
        raise ValueError(f"tasks={tasks} must be from 1 to the number of classes, {classes}")
    order = np.random.RandomState(seed).permutation(classes)  # the same stream in every NumPy
    return [sorted(part.tolist()) for part in np.array_split(order, tasks)]


# Corruptions (Hendrycks and Dietterich, 2019). Each maps floats in [0, 1], [H, W, 3], to the same.

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
MUD_COLOR = np.array([63, 42, 20], np.float32) / 255
WATER_COLOR = np.array([175, 238, 238], np.float32) / 255


def blur_along_line(x: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    """A one-sided Gaussian blur along a line, with the edges repeated."""
    height, width = x.shape[:2]
    margin = 2 * radius
    angle = math.radians(degrees)
    weights = np.exp(-(np.arange(margin + 1, dtype=np.float32) ** 2) / (2 * sigma**2))
    padded = np.pad(x, [(margin, margin)] * 2 + [(0, 0)] * (x.ndim - 2), mode="edge")
    blurred = np.zeros_like(x)
    for i, weight in enumerate(weights / weights.sum()):
        top = margin + math.ceil(i * math.sin(angle) - 0.5)
        left = margin + math.ceil(i * math.cos(angle) - 0.5)
        blurred += weight * padded[top : top + height, left : left + width]
    return blurred


def apply_motion_blur(x: np.ndarray, severity: int, rng: Generator) -> np.ndarray:
    radius, sigma = [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)][severity - 1]
    return blur_along_line(x, radius, sigma, rng.uniform(-45, 45))


def pixelate_image(image: Image.Image, severity: int) -> Image.Image:
    scale = [0.6, 0.5, 0.4, 0.3, 0.25][severity - 1]
    width, height = (max(1, int(side * scale)) for side in image.size)
    small = image.resize((width, height), Image.Resampling.BOX)
    return small.resize(image.size, Image.Resampling.NEAREST)


def generate_plasma(side: int, decay: float, rng: Generator) -> np.ndarray:
    """A wrap-around diamond-square map in [0, 1]. The side is a power of two."""
    grid = np.zeros((1, 1), np.float32)
    roughness = 100.0

    def perturb_mean(neighbor_sum: np.ndarray) -> np.ndarray:
        return neighbor_sum / 4 + roughness * rng.uniform(-roughness, roughness, neighbor_sum.shape)

    while len(grid) < side:
        x_sums = grid + np.roll(grid, -1, 1)
        y_sums = grid + np.roll(grid, -1, 0)
        centers = perturb_mean(x_sums + np.roll(x_sums, -1, 0))
        refined = np.empty((2 * len(grid),) * 2, np.float32)
        refined[::2, ::2] = grid
        refined[1::2, 1::2] = centers
        refined[::2, 1::2] = perturb_mean(x_sums + centers + np.roll(centers, 1, 0))
        refined[1::2, ::2] = perturb_mean(y_sums + centers + np.roll(centers, 1, 1))
        grid = refined
        roughness /= decay
    return (grid - grid.min()) / np.ptp(grid)


def add_fog(x: np.ndarray, severity: int, rng: Generator) -> np.ndarray:
    density, decay = [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)][severity - 1]
    height, width = x.shape[:2]
    side = 1 << max(height - 1, width - 1, 1).bit_length()
    fog_map = generate_plasma(side, decay, rng)[:height, :width, None]
    peak = x.max()
    return (x + density * fog_map) * (peak / (peak + density))


def add_snow(x: np.ndarray, severity: int, rng: Generator) -> np.ndarray:
    mean, zoom, threshold, radius, sigma, image_weight = [
        (0.1, 3, 0.5, 10, 4, 0.8),
        (0.2, 2, 0.5, 12, 4, 0.7),
        (0.55, 4, 0.9, 12, 8, 0.7),
        (0.55, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 2.5, 0.85, 12, 12, 0.55),
    ][severity - 1]
    height, width = x.shape[:2]
    noise = rng.normal(mean, 0.3, (math.ceil(height / zoom), math.ceil(width / zoom)))
    flakes = scipy.ndimage.zoom(noise.astype(np.float32), zoom, order=1)[:height, :width]
    flakes = np.where(flakes < threshold, 0, flakes.clip(0, 1))
    flakes = blur_along_line(flakes, radius, sigma, rng.uniform(-135, -45))
    whitened = image_weight * x + (1 - image_weight) * np.maximum(x, 1.5 * (x @ LUMA) + 0.5)
    return whitened + (flakes + flakes[::-1, ::-1])[..., None]


def detect_edges(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Canny edges: ridges of the gradient above `low` that are joined to a point above `high`."""
    dy = scipy.ndimage.sobel(values, 0, mode="nearest")
    dx = scipy.ndimage.sobel(values, 1, mode="nearest")
    strength = np.pad(abs(dx) + abs(dy), 1)
    rows, columns = np.nonzero(strength > low)
    angles = np.arctan2(dy[rows - 1, columns - 1], dx[rows - 1, columns - 1])
    directions = (angles / (np.pi / 4)).round().astype(int) % 4
    row_step, column_step = np.array([[0, 1, 1, 1], [1, 1, 0, -1]])[:, directions]
    magnitude = strength[rows, columns]
    before = strength[rows - row_step, columns - column_step]
    after = strength[rows + row_step, columns + column_step]
    ridges = np.zeros(strength.shape, bool)
    ridges[rows, columns] = (magnitude > before) & (magnitude >= after)
    components, _ = scipy.ndimage.label(ridges, np.ones((3, 3)))
    return np.isin(components[1:-1, 1:-1], components[ridges & (strength > high)])


def apply_box_filter(x: np.ndarray) -> np.ndarray:
    padded = np.pad(x, 1, mode="reflect")
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9


def render_highlights(water: np.ndarray) -> np.ndarray:
    """Highlights on water drops: bands along their edges, equalized and embossed."""
    distances = scipy.ndimage.distance_transform_edt(~detect_edges(water, 50, 150)).clip(max=20)
    bands = apply_box_filter(distances.astype(np.float32)).astype(np.uint8)
    cdf = np.bincount(bands.ravel()).cumsum()
    cdf -= cdf[bands.min()]
    equalized = (255 * cdf / max(1, cdf[-1])).round().astype(np.float32)[bands]
    relief = scipy.ndimage.correlate(equalized, [[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], mode="mirror")
    return apply_box_filter(relief.clip(0, 255))


def add_spatter(x: np.ndarray, severity: int, rng: Generator) -> np.ndarray:
    mean, std, smoothing, threshold, strength = [
        (0.65, 0.3, 4, 0.69, 0.6),
        (0.65, 0.3, 3, 0.68, 0.6),
        (0.65, 0.3, 2, 0.68, 0.5),
        (0.65, 0.3, 1, 0.65, 1.5),
        (0.67, 0.4, 1, 0.65, 1.5),
    ][severity - 1]
    noise = mean + std * rng.standard_normal(x.shape[:2], np.float32)
    liquid = scipy.ndimage.gaussian_filter(noise, smoothing, mode="nearest")
    if severity >= 4:
        splashes = np.float32(liquid > threshold)
        mud = scipy.ndimage.gaussian_filter(splashes, strength, mode="nearest")[..., None]
        return x + np.where(mud < 0.8, 0, mud) * (MUD_COLOR - x)
    water = np.where(liquid < threshold, 0, np.floor(255 * liquid))
    highlights = water * render_highlights(water)
    return x + (strength / max(1, highlights.max()) * highlights)[..., None] * WATER_COLOR


STOCHASTIC_CORRUPTIONS = {
    "fog": add_fog,
    "snow": add_snow,
    "motion_blur": apply_motion_blur,
    "spatter": add_spatter,
}
CORRUPTIONS = (*STOCHASTIC_CORRUPTIONS, "pixelate")


def corrupt(image: Image.Image, name: str, severity: int, seed: int) -> Image.Image:
    """Corrupt an RGB image. The result depends on the arguments alone."""
    if name not in CORRUPTIONS or severity not in range(1, 6):
        raise ValueError(
            f"invalid {name=} or {severity=}: expected one of {CORRUPTIONS}, and 1 to 5"
        )
    if name == "pixelate":
        return pixelate_image(image, severity)
    x = np.asarray(image, np.float32) / 255
    x = STOCHASTIC_CORRUPTIONS[name](x, severity, np.random.default_rng(seed))
    return Image.fromarray((x.clip(0, 1) * 255 + 1e-3).astype(np.uint8))  # 1e-3 offsets round-off
