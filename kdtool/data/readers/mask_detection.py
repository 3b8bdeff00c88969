"""Recognize, by their content, directories of masks that have no conventional name."""

import re
from contextlib import suppress
from itertools import islice, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from kdtool.data.decode import open_image
from kdtool.data.file_content import ImageDecodeError
from kdtool.data.image_files import iterate_images
from kdtool.data.records import parse_split
from kdtool.utils.errors import InputError

MAX_DIRECTORIES = 8  # more siblings than this are classes
PROBE_COUNT, PROBE_SIDE = 6, 48
MAX_MASK_COLORS = 64
MASK_AFFIXES = r"[_-](mask|seg|segmentation|label|gt)$"
_MASK_WORD = re.compile(
    r"mask|annot|label|segm|truth|trimap|(?<![a-z])(seg|segs|gt|ann)(?![a-z])", re.IGNORECASE
)


class _Probe(NamedTuple):
    stem: str
    size: tuple[int, int]
    storage: tuple[str, str]  # the extension and Pillow's mode
    color_count: int
    is_flat: bool  # four colors cover most pixels, as in a mask that is antialiased or saved as JPEG


def _probe_image(path: Path) -> _Probe:
    with open_image(path) as image:
        subsampled = image.resize((PROBE_SIDE, PROBE_SIDE), Image.Resampling.NEAREST)
        pixels = np.asarray(subsampled).reshape(PROBE_SIDE**2, -1)
        counts = np.sort(np.unique(pixels, axis=0, return_counts=True)[1])
        is_flat = bool(counts[-4:].sum() > 0.8 * len(pixels))
        return _Probe(path.stem.lower(), image.size, (path.suffix.lower(), image.mode), len(counts), is_flat)


def _probe_directory(directory: Path) -> list[_Probe]:
    probes = []
    for path in islice(iterate_images(directory), PROBE_COUNT):
        with suppress(ImageDecodeError):  # `validate_images` reports it
            probes.append(_probe_image(path))
    return probes


def _are_masks_of(masks: list[_Probe], images: list[_Probe], is_named_as_masks: bool) -> bool:
    """Masks have few colors and the sizes of their images. Without a name that says so, more must agree."""
    if not {mask.size for mask in masks if mask.color_count > 1} & {image.size for image in images}:
        return False
    has_few_colors = all(mask.color_count <= MAX_MASK_COLORS for mask in masks)
    has_more_colors = any(image.color_count > MAX_MASK_COLORS and not image.is_flat for image in images)
    has_other_storage = not {mask.storage for mask in masks} & {image.storage for image in images}
    if is_named_as_masks:
        is_flat = has_few_colors or all(mask.is_flat for mask in masks)
        return (is_flat and has_more_colors) or (has_few_colors and has_other_storage)
    paired_count = sum(
        any(
            mask.size == image.size
            and (image.stem in mask.stem or _get_numbers(image) == _get_numbers(mask) != [])
            for image in images
        )
        for mask in masks
    )
    return has_few_colors and has_other_storage and has_more_colors and 2 * paired_count > len(masks)


def _get_numbers(probe: _Probe) -> list[str]:
    return re.findall(r"\d+", probe.stem)


def _find_split_word(directory: Path) -> str | None:
    return parse_split(_MASK_WORD.sub(" ", directory.name))  # also in `trainannot`


def detect_mask_directories(siblings: list[Path]) -> list[tuple[Path, Path]]:
    """Return (image directory, mask directory) pairs, such as `train_images` and `train_masks`.

    Raises `InputError` if files look like masks but the directory names do not confirm it.
    """
    if not 2 <= len(siblings) <= MAX_DIRECTORIES:
        return []
    probes = {directory: _probe_directory(directory) for directory in siblings}
    is_named = {directory: bool(_MASK_WORD.search(directory.name)) for directory in siblings}
    pairs = [
        (images, masks)
        for images, masks in permutations(siblings, 2)
        if _find_split_word(images) == _find_split_word(masks)
        and _are_masks_of(probes[masks], probes[images], is_named[masks] and not is_named[images])
    ]
    named_pairs = [(images, masks) for images, masks in pairs if is_named[masks]]
    directories = [directory for pair in named_pairs for directory in pair]
    if named_pairs and len(set(directories)) == len(directories):
        return named_pairs
    if pairs:
        images, masks = (named_pairs or pairs)[0]
        raise InputError(
            f"'{masks}' seems to hold the masks of '{images}', not a class. For segmentation, rename them to 'images' "
            "and 'masks'. If they are classes, list the images in a path,label CSV."
        )
    return []
