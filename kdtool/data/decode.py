"""Decode an image file to the RGB pixels that an image viewer shows."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin, UnidentifiedImageError

from kdtool.data.file_content import ImageDecodeError, read_content
from kdtool.data.value_range import WhiteLevels, infer_white_levels, scale_to_8_bit
from kdtool.utils.errors import get_first_line

MAX_PIXELS = 250_000_000  # above the 200 megapixels of the largest phone cameras
BACKGROUND_COLOR = "white"
# Pillow's other formats include some that run external programs (EPS).
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
GIT_LFS_PREFIX = b"version https://git-lfs"
# Pillow keeps the high byte of 16-bit RGB. Decoding with the opposite byte order gives the low byte.
_LOW_BYTE_RAW_MODES = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
_ORIENTATION_KEYS = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns above this limit and raises above twice the limit.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # XMP edit history can take megabytes
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class DecodedImage(NamedTuple):
    image: Image.Image
    white_levels: WhiteLevels | None = None  # for more than 8 bits per channel


@contextmanager
def _open_content(content: bytes, path: Path, formats: tuple[str, ...]) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(io.BytesIO(content), formats=formats) as image:
            yield image
    except UnidentifiedImageError as error:
        if content.startswith(GIT_LFS_PREFIX):
            raise ImageDecodeError(f"'{path}' is a Git LFS pointer (run `git lfs pull`)") from error
        raise ImageDecodeError(
            f"'{path}' is not an image in a known format ({', '.join(formats)})"
        ) from error
    except Exception as error:  # each decoder raises its own exception types
        raise ImageDecodeError(f"'{path}' cannot be read: {get_first_line(error)}") from error


def _load_upright(image: Image.Image) -> Image.Image:
    image.load()
    if image.format in ("JPEG", "PNG") and _ORIENTATION_KEYS.isdisjoint(image.info):
        return image  # `getexif` takes a tenth of the time to decode a small image
    transpose = None
    # `ImageOps.exif_transpose` also serializes the EXIF, and fails on a tag of the wrong type.
    with suppress(SyntaxError, struct.error):  # viewers ignore corrupt EXIF
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


@contextmanager
def open_image(
    path: Path, formats: tuple[str, ...] = FORMATS, content: bytes | None = None
) -> Iterator[Image.Image]:
    """Yield the image in its stored mode, with its EXIF orientation applied. `content` is the file's, if it was read."""
    with _open_content(read_content(path) if content is None else content, path, formats) as image:
        yield _load_upright(image)


def _select_low_bytes(tile: ImageFile._Tile) -> ImageFile._Tile | None:
    """Return a tile that decodes the low bytes of 16-bit RGB, or `None` for any other pixel format."""
    raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
    if raw_mode not in _LOW_BYTE_RAW_MODES:
        return None
    return tile._replace(args=(_LOW_BYTE_RAW_MODES[raw_mode], *arguments))


def decode_content(
    content: bytes, path: Path, min_side: int | None = None, white_level: float | None = None
) -> DecodedImage:
    """`white_level` is that of the data set, and applies to an image with more than 8 bits per channel."""
    with _open_content(content, path, FORMATS) as file:
        if min_side:
            file.draft(None, (min_side, min_side))
        low_byte_tiles = (
            [] if file.format == "JPEG" else list(filter(None, map(_select_low_bytes, file.tile)))
        )
        image, levels = _load_upright(file), None
        if image.mode.startswith(("I", "F")):
            pixels = np.asarray(image, np.float32)
            # Pillow has already scaled a PGM from its declared maximum to 16 bits.
            is_scaled = (file.format, image.mode) == ("PPM", "I")
            levels = WhiteLevels(65535, 65535) if is_scaled else infer_white_levels(pixels, image.mode)
            image = _convert_to_8_bit(image, pixels, levels.select_level(white_level))
        elif low_byte_tiles:
            with Image.open(io.BytesIO(content), formats=FORMATS) as low_bytes:
                low_bytes.tile = low_byte_tiles
                pixels = 256 * np.asarray(image, np.float32) + np.asarray(_load_upright(low_bytes))
            levels = infer_white_levels(pixels, "I;16")
            if (white_level := levels.select_level(white_level)) != levels.nominal:
                image = _convert_to_8_bit(image, pixels, white_level)
        return DecodedImage(_convert_to_rgb(image), levels)


def _convert_to_8_bit(image: Image.Image, pixels: np.ndarray, white_level: float) -> Image.Image:
    """Return `pixels` as 8 bits, with the profile and transparency of `image`. `Image.convert` would clip at 255."""
    converted = Image.fromarray(scale_to_8_bit(pixels, white_level))
    converted.info["icc_profile"] = image.info.get("icc_profile")
    if "transparency" in image.info:
        converted.putalpha(Image.fromarray(np.atleast_3d(pixels != image.info["transparency"]).any(axis=2)))
    return converted


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode in ("L", "LA"):  # a grayscale profile accepts only mode L
        image = image.getchannel("L")
    elif image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGBA").convert("RGB") if alpha else image.convert("RGB")
    transform = _build_srgb_transform(profile, image.mode) if profile else None
    image = transform.apply(image) if transform else image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, BACKGROUND_COLOR), alpha) if alpha else image


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in (source.profile.profile_description or ""):
            return None
        # Without its one-pixel cache, a transform is thread-safe.
        target = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):  # viewers ignore a corrupt or mismatched profile
        return None
