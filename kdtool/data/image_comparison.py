"""Decide whether two similar images are resized or recompressed copies of one image."""

import numpy as np
from PIL import Image

MAX_COMPARISON_SIDE = 512
MAX_COLOR_DIFFERENCE = 16  # per channel of an 8x8 thumbnail
CONTRAST_OFFSET, MIN_EDGE_CONTRAST = 30, 16  # in gray levels
MIN_ERROR_LIMIT, MAX_ERROR_LIMIT = 0.05, 0.5
ERROR_LIMIT_GAIN = 2.5  # times the square root of the median error; fitted to JPEG qualities 15 to 95
BLOCK_SIDE = 8
MIN_DETAIL_ENERGY = 0.02
MIN_DETAIL_CORRELATION = 0.3
MAX_UNCORRELATED_FRACTION = 0.25


def _stack_neighborhoods(pixels: np.ndarray) -> np.ndarray:
    """Return (9, height, width): the 3x3 neighborhood of each pixel."""
    (height, width), padded = pixels.shape, np.pad(pixels, 1, "edge")
    return np.stack([padded[y : y + height, x : x + width] for y in range(3) for x in range(3)])


def _average_blocks(values: np.ndarray) -> np.ndarray:
    height, width = values.shape
    return values.reshape(height // BLOCK_SIDE, BLOCK_SIDE, width // BLOCK_SIDE, BLOCK_SIDE).mean(axis=(1, 3))


def _has_local_difference(differences: np.ndarray, contrast: np.ndarray) -> bool:
    """Return whether one pixel differs by far more than the edges typically do, as at a defect or another digit.

    Resampling and compression errors are spread over all edges, and grow with the local contrast.
    """
    errors = differences / (contrast + CONTRAST_OFFSET)
    median_error = np.median(errors[contrast >= min(MIN_EDGE_CONTRAST, contrast.max() / 2)])
    return bool(errors.max() > min(MIN_ERROR_LIMIT + ERROR_LIMIT_GAIN * median_error**0.5, MAX_ERROR_LIMIT))


def _has_independent_noise(detail: np.ndarray, other_detail: np.ndarray) -> bool:
    """Return whether many blocks have uncorrelated high frequencies, as two exposures of one scene do."""
    energy, other_energy = _average_blocks(detail**2), _average_blocks(other_detail**2)
    has_detail = np.minimum(energy, other_energy) > MIN_DETAIL_ENERGY
    is_uncorrelated = _average_blocks(detail * other_detail) < MIN_DETAIL_CORRELATION * np.sqrt(
        energy * other_energy
    )
    return bool((has_detail & is_uncorrelated).mean() > MAX_UNCORRELATED_FRACTION)


def are_copies(first: Image.Image, second: Image.Image) -> bool:
    """Compare two RGB images pixel by pixel, at half the resolution of the smaller one."""
    images, resampling = (first, second), Image.Resampling.BILINEAR
    colors, other_colors = (np.asarray(image.resize((8, 8), resampling), np.int16) for image in images)
    if np.abs(colors - other_colors).max() > MAX_COLOR_DIFFERENCE:
        return False
    width, height = (
        BLOCK_SIDE * max(1, min(min(sides) // 2, MAX_COMPARISON_SIDE) // BLOCK_SIDE)
        for sides in zip(first.size, second.size, strict=True)
    )
    pixels, other_pixels = (
        np.asarray(image.convert("F").resize((width, height), resampling)) for image in images
    )
    neighbors, other_neighbors = _stack_neighborhoods(pixels), _stack_neighborhoods(other_pixels)
    # The lower contrast of the two: a defect in one image must not raise its own tolerance.
    contrast = np.minimum(np.ptp(neighbors, axis=0), np.ptp(other_neighbors, axis=0))
    if _has_local_difference(np.abs(pixels - other_pixels), contrast):
        return False
    return not _has_independent_noise(
        pixels - neighbors.mean(axis=0), other_pixels - other_neighbors.mean(axis=0)
    )
