"""Samples: images that have been decoded once and are identified by their pixels."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from kdtool.data.decode import decode_content
from kdtool.data.file_content import ArchiveMember, ImageDecodeError, compute_checksum, read_content
from kdtool.data.image_size import ImageSize
from kdtool.data.masks import Mask
from kdtool.data.parallel import map_in_threads
from kdtool.data.preprocess import Preprocess
from kdtool.data.records import ImageRecord
from kdtool.data.scan import scan_files
from kdtool.data.signature import compute_signature
from kdtool.data.value_range import WhiteLevels
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

DIGEST_BYTES = 16
MIN_KEPT_IMAGES, MAX_KEPT_BYTES = 5000, 1 << 29


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    label: str | None
    digest: bytes  # of the decoded pixels; runs store it
    size: ImageSize
    archive_member: ArchiveMember | None = None
    mask: Mask | None = None
    checksum: int | None = field(default=None, compare=False)  # of the file's bytes when they were validated
    signature: bytes = field(default=b"", compare=False, repr=False)  # see `compute_signature`
    white_level: float | None = field(default=None, compare=False)  # of the data set; None for 8-bit images
    pixels: bytes | None = field(
        default=None, compare=False, repr=False
    )  # RGB, if they were kept at validation
    copy_of: bytes | None = field(default=None, compare=False)  # set by `group_duplicates`

    @property
    def group(self) -> bytes:
        """The digest that identifies this image together with its resized and recompressed copies."""
        return self.copy_of or self.digest

    def load_image(self, min_side: int | None = None) -> Image.Image:
        """With `min_side`, a JPEG may be decoded at a reduced scale that keeps both sides at least that long.

        Raises `InputError` if the file has changed, because its pixels would no longer match `digest`.
        """
        if self.pixels:
            return Image.frombytes("RGB", self.size[::-1], self.pixels)
        content = read_content(self.path, self.archive_member, self.checksum)
        return decode_content(content, self.path, min_side, self.white_level).image


class _Inspection(NamedTuple):
    digest: bytes
    size: ImageSize
    checksum: int
    signature: bytes
    white_levels: WhiteLevels | None
    pixels: bytes | None


def _inspect_image(
    record: ImageRecord, white_level: float | None = None, max_kept_bytes: int = 0
) -> _Inspection:
    if record.mask_error:
        raise record.mask_error
    content = read_content(record.path, record.archive_member)
    image, white_levels = decode_content(content, record.path, white_level=white_level)
    if record.mask and record.mask.size != image.size:
        raise InputError(
            f"'{record.path}' has {image.size} pixels, but '{record.mask.path}' has {record.mask.size}."
        )
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(pixels := image.tobytes())
    size = ImageSize(image.height, image.width)
    return _Inspection(
        digest.digest()[:DIGEST_BYTES],
        size,
        compute_checksum(content),
        compute_signature(image),
        white_levels,
        pixels if len(pixels) <= max_kept_bytes and not white_levels else None,
    )


def _create_sample(record: ImageRecord, inspection: _Inspection, white_level: float | None) -> Sample:
    digest, size, checksum, signature, white_levels, pixels = inspection
    return Sample(
        record.path,
        record.label,
        digest,
        size,
        record.archive_member,
        record.mask,
        checksum,
        signature,
        white_level if white_levels else None,
        pixels,
    )


def _share_white_level(images: list[tuple[ImageRecord, _Inspection, WhiteLevels]]) -> list[Sample]:
    """Scale high-bit-depth images alike: a dark image takes the white level of the brighter ones."""
    shared_level = np.percentile([levels.inferred for _, _, levels in images], 90, method="higher").item()

    def create_scaled_sample(image: tuple[ImageRecord, _Inspection, WhiteLevels]) -> Sample:
        record, inspection, levels = image
        if levels.select_level(shared_level) != levels.inferred:
            inspection = _inspect_image(record, shared_level)
        return _create_sample(record, inspection, shared_level)

    if paths := [
        record.path for record, _, levels in images if levels.select_level(shared_level) != levels.nominal
    ]:
        logger.warning(
            f"{len(paths)} image(s), such as '{paths[0]}', do not span the range of their pixel type. "
            f"The white level is assumed to be {shared_level:g}."
        )
    return map_in_threads(create_scaled_sample, images)


def validate_images(
    records: Sequence[ImageRecord],
    split_name: str | None = None,
    white_level: float | None = None,
    keep_pixels: bool = False,
) -> list[Sample]:
    """Return the readable images in digest order, so that a run does not depend on file names or row order.

    With `split_name`, such as "validation", it is an error if most of the images are unreadable.
    Without `white_level`, it is inferred from the images that have more than 8 bits per channel.
    With `keep_pixels`, many small images are kept in memory, which spares training a second decode.
    """
    max_kept_bytes = MAX_KEPT_BYTES // len(records) if keep_pixels and len(records) >= MIN_KEPT_IMAGES else 0
    samples, errors, high_depth_images = [], [], []
    for record, result in scan_files(
        partial(_inspect_image, white_level=white_level, max_kept_bytes=max_kept_bytes),
        records,
        "Checking images",
    ):
        if isinstance(result, ImageDecodeError):
            errors.append(str(result))
        elif result.white_levels and not white_level:
            high_depth_images.append((record, result, result.white_levels))
        else:
            samples.append(_create_sample(record, result, white_level))
    if errors:
        causes = "; ".join(errors[:3]) + (f"; and {len(errors) - 3} more" if len(errors) > 3 else "")
        if split_name and 2 * len(errors) > len(records):
            raise InputError(
                f"{len(errors)} of {len(records)} {split_name} images are unreadable: {causes}. Restore or remove them."
            )
        logger.warning(f"Skipped {len(errors)} unreadable file(s) of {len(records)}: {causes}.")
    if high_depth_images:
        samples += _share_white_level(high_depth_images)
    return sorted(samples, key=lambda sample: (sample.digest, sample.label or ""))


def get_white_level(samples: Iterable[Sample]) -> float | None:
    """Return the white level that `samples` share, or None if all have 8 bits per channel."""
    return next((sample.white_level for sample in samples if sample.white_level), None)


def rescale_samples(samples: Sequence[Sample], white_level: float | None) -> list[Sample]:
    """Return `samples`, in order, as they decode with `white_level`. None changes nothing."""

    def rescale_sample(sample: Sample) -> Sample:
        if not sample.white_level:
            return sample
        record = ImageRecord(sample.path, sample.label, archive_member=sample.archive_member)
        digest, _, _, signature, *_ = _inspect_image(record, white_level)
        return replace(sample, digest=digest, signature=signature, white_level=white_level)

    is_unchanged = not white_level or get_white_level(samples) in (None, white_level)
    return list(samples) if is_unchanged else map_in_threads(rescale_sample, samples)


def compute_fingerprint(samples: Iterable[Sample]) -> str:
    """Hash a set of labelled images, independently of their paths and order."""
    lines = sorted(
        f"{sample.digest.hex()} {sample.mask.digest if sample.mask else sample.label!r}" for sample in samples
    )
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def index_classes(names: Sequence[str]) -> dict[str | None, int]:
    """Map each class name to its index, and `None` to -1."""
    return {None: -1, **{name: index for index, name in enumerate(names)}}


def select_subset(samples: Iterable[Sample], count: int) -> list[Sample]:
    """Return the first `count` samples in digest order."""
    return sorted(samples, key=lambda sample: sample.digest)[:count]


def select_stratified_subset(samples: Iterable[Sample], count: int) -> list[Sample]:
    """Return at most `count` samples, round-robin over the classes, each class in digest order."""
    rank_counters: dict[str | None, Iterator[int]] = defaultdict(itertools.count)
    ordered = sorted(samples, key=lambda sample: sample.digest)
    return sorted(ordered, key=lambda sample: next(rank_counters[sample.label]))[:count]


def load_crops(samples: Sequence[Sample], preprocess: Preprocess) -> np.ndarray:
    """Return uint8 (batch, height, width, 3)."""
    return np.stack(map_in_threads(lambda sample: preprocess.crop(sample.load_image()), samples))
