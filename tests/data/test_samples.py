import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kdtool.data.evaluation_split import TrainingHistory, load_calibration_split, load_evaluation_split
from kdtool.data.records import ImageRecord
from kdtool.data.samples import validate_images
from kdtool.utils.console import collect_notes
from kdtool.utils.errors import InputError
from tests.support import load_test_dataset

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
RAMP = np.arange(256).reshape(16, 16)


def load_pixels(*arrays):
    """Save `arrays` as one data set, and return the decoded red channel of each."""
    paths = [Path(f"{index}.tif") for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        Image.fromarray(array).save(path)
    samples = {sample.path: sample for sample in validate_images([ImageRecord(path, None) for path in paths])}
    return [np.asarray(samples[path].load_image(), int)[..., 0] for path in paths]


def write_16_bit_rgb_png(path, pixels):
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_images_are_scaled_by_their_bit_depth(bits):
    assert np.array_equal(load_pixels((RAMP * (2**bits - 1) / 255).round().astype(np.uint16))[0], RAMP)


@pytest.mark.parametrize("bits", [12, 16])
def test_16_bit_rgb_images_are_scaled_by_their_bit_depth(bits):
    write_16_bit_rgb_png(Path("a.png"), (np.dstack([RAMP] * 3) * (2**bits - 1) / 255).round())
    [sample] = validate_images([ImageRecord(Path("a.png"), None)])
    assert np.array_equal(np.asarray(sample.load_image())[..., 1], RAMP)


@pytest.mark.parametrize(
    ("white_level", "dtype"),
    [
        (4095, np.uint16),
        (65535, np.uint16),
        (4095, np.int32),
        (1, np.float32),
        (255, np.float32),
        (3300, np.float32),
    ],
)
def test_dark_image_shares_white_level_of_its_data_set(white_level, dtype):
    bright, dark = load_pixels(*((RAMP * white_level / divisor).astype(dtype) for divisor in (255, 5100)))
    assert np.abs(bright - RAMP).max() <= 1 and np.abs(dark - RAMP / 20).max() <= 1


@pytest.mark.parametrize("outlier", [1.02, 40, 1e6, np.inf])
def test_float_outlier_is_clipped(outlier):
    pixels = np.float32(RAMP / 255)
    pixels[-1, -1] = outlier
    assert np.array_equal(load_pixels(pixels)[0], RAMP)


@pytest.mark.parametrize("pixels", [RAMP / 127.5 - 1, RAMP / 50, RAMP / 1e5], ids=["signed", "to_5", "tiny"])
def test_float_range_is_inferred(pixels):
    assert np.array_equal(load_pixels(np.float32(pixels))[0], RAMP)


def test_skipped_validation_images_are_counted_in_one_note(writable_data):
    for path in sorted(writable_data.glob("val/*/*"))[::3]:
        path.write_text(LFS_POINTER)
    with collect_notes() as notes:
        assert load_evaluation_split(writable_data).skipped_count == 4
    assert len(notes) == 1 and "Skipped 4 unreadable file(s) of 12" in notes[0]
    assert (
        load_test_dataset(writable_data).skipped_count
        == load_calibration_split(writable_data, TrainingHistory(), 4).skipped_count
        == 4
    )


def test_unreadable_mask_counts_as_skipped_image(segmentation_data):
    root = Path(shutil.copytree(segmentation_data, "d"))
    (root / "masks/val/val0.png").write_text(LFS_POINTER)
    assert load_evaluation_split(root).skipped_count == 1


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("val/*/[012].png", "9 of 12 validation images are unreadable.*Git LFS"),
        ("train/[bg]*/*", "16 of 24 training images are unreadable.*Git LFS"),
        ("train/red/*", "no readable training image: 'red'"),
    ],
)
def test_mostly_unreadable_split_is_rejected(writable_data, pattern, message):
    for path in writable_data.glob(pattern):
        path.write_text(LFS_POINTER)
    with pytest.raises(InputError, match=message):
        load_test_dataset(writable_data)


def test_load_image_rejects_swapped_file(writable_data):
    first, second = load_test_dataset(writable_data).train[:2]
    shutil.copy(second.path, first.path)
    os.utime(second.path, (0, 0))
    assert second.load_image().size == (52, 40)
    with pytest.raises(InputError, match="changed after it was validated"):
        first.load_image()


def test_load_indices_rejects_swapped_mask(segmentation_data):
    first, second = load_test_dataset(Path(shutil.copytree(segmentation_data, "d"))).train[:2]
    shutil.copy(second.mask.path, first.mask.path)
    with pytest.raises(InputError, match="changed after it was validated"):
        first.mask.load_indices()


def test_fifo_is_rejected(writable_data):
    os.mkfifo(writable_data / "train/red/pipe.png")
    for path in (writable_data, writable_data / "train/red/pipe.png"):
        with pytest.raises(InputError, match=r"pipe\.png' is not a regular file"):
            load_test_dataset(path)


def test_large_file_is_rejected_by_size():
    Path("data.zip").touch()
    os.truncate("data.zip", 3 << 30)  # sparse
    with pytest.raises(InputError, match=r"3\.0 GiB"):
        load_test_dataset(Path("data.zip"))


def test_hot_pixel_does_not_change_bit_depth():
    pixels = (RAMP * 4095 / 255).round().astype(np.uint16)
    pixels[-1, -1] = 65535
    assert np.abs(load_pixels(pixels)[0] - RAMP).max() <= 1


def test_outlier_of_float_pixel_values_is_clipped():
    pixels = np.float32(RAMP)
    pixels[-1, -1] = 3e38
    assert np.array_equal(load_pixels(pixels)[0], RAMP)


def test_validation_and_unlabelled_images_use_white_level_of_training_images():
    for index, name in enumerate(("d/train/a", "d/train/b", "d/val/a", "extra")):
        Path(name).mkdir(parents=True)
        gain = 16 if "train" in name else 2
        Image.fromarray(np.uint16(np.rot90(RAMP, index) * gain + 1)).save(f"{name}/0.png")
    dataset = load_test_dataset(Path("d"), unlabelled=Path("extra"))
    assert dataset.white_level == 4095
    assert [np.max(sample.load_image()) for sample in dataset.val] == [32]
    assert [np.max(sample.load_image()) for sample in dataset.unlabelled] == [32]
