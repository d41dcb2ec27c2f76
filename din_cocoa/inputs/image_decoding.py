"""Decode users' image files into upright sRGB images."""

import io
import math
import os
import stat
import struct
import threading
import zlib
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from din_cocoa import data
from din_cocoa.inputs.records import Box, Record

MIN_DECODED_SIDE = 336  # a large JPEG is decoded at a reduced size, with no side below this
MAX_PIXELS = 30_000_000  # larger images are decoded one at a time, and subsampled at once
MAX_FILE_BYTES = 2**31
LARGE_IMAGE_LOCK = threading.Lock()
JPEG_START = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_heif_header(header: bytes) -> bool:
    return header[4:8] == b"ftyp" and header[8:12].startswith((b"hei", b"hev", b"mif1", b"msf1"))


def open_heif(file: IO[bytes], filename: str | bytes) -> ImageFile.ImageFile:
    from pillow_heif import HeifImageFile  # loaded only if a HEIC file is read

    return HeifImageFile(file, filename)


Image.register_open("HEIF", open_heif, is_heif_header)


def read_file(path: Path) -> bytes:
    """The content of a regular file or a pipe."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise OSError("a device is not an image file")
        if status.st_size > MAX_FILE_BYTES:
            raise OSError(f"the file has {status.st_size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
        return file.read()


def open_image(source: Path | io.BytesIO, min_side: int | None = None) -> Image.Image:
    """`decode_image` of a file."""
    content = source.getvalue() if isinstance(source, io.BytesIO) else read_file(source)
    return decode_image(content, min_side)


def decode_image(content: bytes, min_side: int | None = None) -> Image.Image:
    """Upright sRGB on white, or an OSError. A JPEG may be reduced as far as `min_side`."""
    try:
        return decode_complete_file(content, min_side)
    except OSError:
        if not content.startswith(JPEG_START):
            raise
        # If only the end marker is missing, the decoder ignores filler bytes before a new one.
        # If pixel data are missing too, it decodes the filler, and the two images differ.
        scan = content.removesuffix(b"\xff")
        image = decode_complete_file(scan + JPEG_END, min_side)
        if image != decode_complete_file(scan + bytes(range(1, 255)) + JPEG_END, min_side):
            raise
        return image


def decode_complete_file(content: bytes, min_side: int | None) -> Image.Image:
    try:
        with Image.open(io.BytesIO(content)) as file:
            skip_previews(file)
            file.draft(None, (min_side, min_side) if min_side else None)
            is_16_bit_rgb = file.mode == "RGB" and ";16" in str(file.tile)
            image = load_pixels(file)
            if is_16_bit_rgb:
                image = decode_16_bit_rgb(image, content)
            return standardize_image(image, file)
    except UnidentifiedImageError as error:
        raise OSError("cannot identify image file") from error
    except Exception as error:  # Pillow's decoders raise many types
        raise OSError(str(error) or repr(error)) from error


def skip_previews(file: ImageFile.ImageFile) -> None:
    """Seek to the first TIFF page that is not marked as a reduced copy."""
    while getattr(file, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & 1:
        try:
            file.seek(file.tell() + 1)
        except EOFError:
            raise OSError("only a preview can be read, as in a raw file") from None


def load_pixels(file: ImageFile.ImageFile) -> Image.Image:
    stride = math.ceil(math.sqrt(file.width * file.height / MAX_PIXELS))
    with LARGE_IMAGE_LOCK if stride > 1 else nullcontext():
        file.load()
        if stride == 1:
            return file
        size = (math.ceil(file.width / stride), math.ceil(file.height / stride))
        subsampled = file.resize(size, Image.Resampling.NEAREST)
        file.im = subsampled.im  # free the full image before releasing the lock
        return subsampled


def standardize_image(image: Image.Image, metadata: Image.Image | None = None) -> Image.Image:
    """Upright sRGB on white, by the colour profile and orientation of `metadata`, or its own."""
    metadata = image if metadata is None else metadata
    image = convert_to_srgb(image, metadata.info.get("icc_profile"))
    # ImageOps.exif_transpose rewrites the other tags, and fails on malformed ones.
    with suppress(SyntaxError, struct.error, KeyError):
        return image.transpose(EXIF_TRANSPOSES[metadata.getexif()[ExifTags.Base.Orientation]])
    return image


def scale_to_8_bits(values: np.ndarray) -> Image.Image:
    """Sensors often fill only 10, 12 or 14 bits of 16, and floats have no fixed range."""
    is_float = values.dtype.kind == "f"
    low, high = np.percentile(values[np.isfinite(values)], [0.1, 99.9])  # ignore outliers
    black = min(low, 0)
    bit_count = max(8, 2 * math.ceil(math.log2(high - black + 1) / 2))
    white = max(high - black, 1) if is_float and high - black < 16 else 2**bit_count - 1
    above_black = values.astype(np.float32) - np.float32(black)
    scaled = np.nan_to_num(above_black * np.float32(255 / white))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def decode_16_bit_rgb(high_bytes: Image.Image, content: bytes) -> Image.Image:
    """Pillow keeps only the high bytes. Decoding in the other byte order gives the low ones."""
    with Image.open(io.BytesIO(content)) as file:
        skip_previews(file)
        for index, tile in enumerate(file.tile):
            mode, *options = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            swapped_mode = "RGB;16L" if mode == "RGB;16B" else "RGB;16B"
            file.tile[index] = tile._replace(args=(swapped_mode, *options))
        low_bytes = np.asarray(load_pixels(file))
        return scale_to_8_bits(np.asarray(high_bytes, np.uint16) * 256 + low_bytes)


@lru_cache(maxsize=16)
def build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(ImageCms.PyCMSError, OSError):  # an invalid profile is ignored
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (mode == "RGB" and ImageCms.getProfileDescription(source).startswith("sRGB IEC")):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        is_transparent = values == image.info.get("transparency")
        white = Image.new("L", image.size, 255)
        image = Image.composite(white, scale_to_8_bits(values), Image.fromarray(is_transparent))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode not in ("L", "CMYK", "RGB"):
        image = image.convert("RGB")
    transform = build_srgb_transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else image.convert("RGB")


def crop_to_box(image: Image.Image, box: Box) -> Image.Image:
    """The smallest square that contains the box, as far as the frame allows."""
    left, top, width, height = box
    side = max(width * image.width, height * image.height, 1)

    def compute_span(center: float, length: int) -> tuple[int, int]:
        start = max(0, min(center * length - side / 2, length - side))
        return int(start), min(length, math.ceil(start + side))

    x0, x1 = compute_span(left + width / 2, image.width)
    y0, y1 = compute_span(top + height / 2, image.height)
    return image.crop((x0, y0, x1, y1))


def get_corruption_seed(record: Record) -> int:
    """It depends on the file's name, and not on the data set's location."""
    return zlib.crc32(os.fsencode(f"{record.path.parent.name}/{record.path.name}/{record.domain}"))


def decode_region(content: bytes, box: Box | None) -> Image.Image:
    """The whole frame, or the square around `box`, at a resolution that suffices for encoding."""
    if not box:
        return decode_image(content, MIN_DECODED_SIDE)
    fraction = max(*box[2:], 0.01)
    return crop_to_box(decode_image(content, math.ceil(MIN_DECODED_SIDE / fraction)), box)


def transform_image(image: Image.Image, record: Record) -> Image.Image:
    """Apply the record's corruption and rotation."""
    if record.severity:  # as ImageNet-C: the central 224 of 256, corrupted, then saved as JPEG
        center = ImageOps.fit(image, (256, 256), Image.Resampling.BILINEAR).crop((16, 16, 240, 240))
        seed = get_corruption_seed(record)
        file = io.BytesIO()
        data.corrupt(center, record.domain, record.severity, seed).save(file, "JPEG", quality=85)
        image = Image.open(file).convert("RGB")
    return image.rotate(90 * record.turns, expand=True) if record.turns else image


def load_record(record: Record) -> Image.Image:
    return transform_image(decode_region(read_file(record.path), record.box), record)
