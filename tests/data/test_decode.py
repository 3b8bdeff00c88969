import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from kdtool.data.decode import decode_content
from kdtool.utils.errors import InputError


def decode_image(path):
    return decode_content(path.read_bytes(), path).image


def save_and_decode(image, name="image.png", **options):
    image.save(name, **options)
    return decode_image(Path(name))


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "a.png", (127, 127, 127)),
        (Image.new("I;16", (4, 4), 32896), "a.png", (128, 128, 128)),
        (Image.new("F", (4, 4), 0.2), "a.tif", (51, 51, 51)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.tif", (255, 0, 0)),
        (Image.new("RGB", (4, 4), (0, 0, 255)).convert("P"), "a.gif", (0, 0, 255)),
        (Image.new("1", (4, 4), 1), "a.bmp", (255, 255, 255)),
    ],
)
def test_decode_converts_mode_to_rgb(image, name, expected):
    assert save_and_decode(image, name).getpixel((0, 0)) == expected


@pytest.mark.parametrize(("mode", "value"), [("P", 0), ("I;16", 7)])
def test_decode_composites_transparent_value_on_white(mode, value):
    assert save_and_decode(Image.new(mode, (4, 4), value), transparency=value).getpixel((0, 0)) == (
        255,
        255,
        255,
    )


def test_decode_detects_format_from_content():
    image = save_and_decode(Image.new("RGB", (8, 4)), "photo.PNG", format="JPEG", exif=create_exif(6))
    assert image.size == (4, 8)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_applies_exif_orientation(orientation, suffix):
    image = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    actual = save_and_decode(image, f"a.{suffix}", exif=create_exif(orientation))
    assert np.array_equal(actual, ImageOps.exif_transpose(Image.open(f"a.{suffix}")))


@pytest.mark.parametrize("row", [np.int32([0, 51, 255]), np.float32([0, 660, 3300])])
def test_decode_scales_32_bit_images(row):
    assert np.asarray(save_and_decode(Image.fromarray(row[None]), "a.tif"))[0, :, 0].tolist() == [0, 51, 255]


def test_decode_uses_declared_range_of_pgm():
    Path("dark.pgm").write_bytes(b"P5 1 1 65535\n" + struct.pack(">H", 200))
    assert decode_image(Path("dark.pgm")).getpixel((0, 0)) == (1, 1, 1)


def test_decode_ignores_corrupt_or_large_metadata():
    red, text = Image.new("RGB", (4, 4), (255, 0, 0)), PngImagePlugin.PngInfo()
    text.add_text("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    for options in ({"exif": b"Exif\0\0not a tiff"}, {"exif": b"Exif\0\0II*\0"}, {"pnginfo": text}):
        assert save_and_decode(red, **options).getpixel((0, 0)) == (255, 0, 0)


def test_decode_applies_icc_profile():
    """The profile is linear grayscale, and a linear 0.5 is 188 in sRGB."""
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x3I48x", 156, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp", 63190, 65536, 54061
    )
    profile = header + struct.pack(">I4sII4s8x", 1, b"kTRC", 144, 12, b"curv")
    image = save_and_decode(Image.new("L", (4, 4), 128), icc_profile=profile)
    assert image.getpixel((0, 0))[0] == pytest.approx(188, abs=1)


def test_decode_rejects_pixel_count_from_header():
    Image.new("1", (1, 1)).save("large.png")
    content = bytearray(Path("large.png").read_bytes())
    content[16:24] = struct.pack(">II", 16_000, 16_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("large.png").write_bytes(content)
    with pytest.raises(InputError, match="exceeds limit of 250000000 pixels"):
        decode_image(Path("large.png"))
