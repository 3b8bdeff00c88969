"""Read a segmentation data set: validate every mask, and resolve the mask encoding."""

import hashlib
import io
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from kdtool.data.class_names import read_classes
from kdtool.data.file_content import ImageDecodeError, compute_checksum, read_content
from kdtool.data.masks import Mask, MaskEncoding
from kdtool.data.readers.mask_classes import parse_encoding
from kdtool.data.readers.mask_pairs import MaskPair, find_segmentation_layout
from kdtool.data.readers.mask_statistics import MaskStatistics
from kdtool.data.records import ImageRecord
from kdtool.data.scan import scan_files
from kdtool.utils.errors import InputError

MASK_LABEL = "mask"  # the label of every image that has a mask


def _read_palette(content: bytes) -> bytes:
    """Return three bytes per index, or none if the mask has no palette. Only the header is decoded."""
    with Image.open(io.BytesIO(content), formats=("PNG",)) as image:
        return bytes(image.palette.palette) if image.mode == "P" and image.palette else b""


def _inspect_mask(encoding: MaskEncoding, pair: MaskPair) -> tuple[Mask, np.ndarray, bytes]:
    """Return the mask, the pixel count of each value, and the palette."""
    content = read_content(pair.mask)
    indices = encoding.read_indices(pair.mask, content)
    digest = hashlib.sha256(indices.tobytes()).digest()[:16]
    mask = Mask(pair.mask, encoding, digest, (indices.shape[1], indices.shape[0]), compute_checksum(content))
    palette = b"" if encoding.colors else _read_palette(content)
    return mask, np.bincount(indices.ravel(), minlength=256), palette


def read_segmentation(path: Path) -> list[ImageRecord]:
    """Return no records if `path` is not a segmentation data set."""
    layout = find_segmentation_layout(path)
    if not layout.pairs:
        return []
    candidates = (child for child in layout.root.iterdir() if child.name.lower() == "classes.txt")
    classes_file = next(candidates, layout.root / "classes.txt")
    encoding = layout.default_encoding
    if classes_file.exists():
        encoding = parse_encoding(read_classes(classes_file), classes_file)

    records, statistics = [], MaskStatistics(encoding, classes_file)
    with closing(scan_files(partial(_inspect_mask, encoding), layout.pairs, "Checking masks")) as results:
        for pair, result in results:
            if isinstance(result, ImageDecodeError):  # `validate_images` skips and counts these records
                records.append(ImageRecord(pair.image, MASK_LABEL, pair.split, mask_error=result))
            else:
                mask, pixel_counts, palette = result
                records.append(ImageRecord(pair.image, MASK_LABEL, pair.split, mask=mask))
                statistics.add_mask(mask.path, pixel_counts, palette)
    if not any(record.mask for record in records):
        raise InputError(f"None of the masks in '{layout.root}' can be read as PNG: {records[0].mask_error}.")
    encoding = statistics.resolve_encoding()
    return [
        replace(record, mask=record.mask and replace(record.mask, encoding=encoding)) for record in records
    ]
