"""Random distortions that are drawn anew at each step, so the teacher must run live."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchvision.transforms import v2

from kdtool.config import AugmentConfig
from kdtool.data.views import Crop
from kdtool.methods.functional import jitter_colors

GROUP_COUNT = 16
GRAY = 128
NOISE_STD = 58  # about one standard deviation of ImageNet's pixel values
BLUR_REFERENCE_WIDTH = 224  # the input width for which DINO states its blur radii

Distortion = Callable[[Tensor], Tensor]


def _apply_to_groups(transform: Distortion, pixels: Tensor) -> Tensor:
    """torchvision draws one set of parameters for each call, so the batch is split into groups."""
    images = pixels.round().byte()
    for group in range(min(GROUP_COUNT, len(images))):  # strided, since repeats of an image are adjacent
        images[group::GROUP_COUNT] = transform(images[group::GROUP_COUNT])
    return images.float()


def _erase_randomly(images: Tensor, probability: float) -> Tensor:
    erased = v2.RandomErasing(probability, value="random", inplace=True)((images.float() - GRAY) / NOISE_STD)
    return (erased * NOISE_STD + GRAY).round_().clamp_(0, 255).byte()


def create_policy_distortion(config: AugmentConfig) -> Distortion | None:
    """Return the recipe's policy followed by random erasing, or None if it has neither."""
    transforms: list[Distortion] = []
    options = {"interpolation": v2.InterpolationMode.BILINEAR, "fill": GRAY}
    # DeiT's setting: two operations of magnitude 9 of 10, each half the time.
    if config.policy == "randaugment":
        operation = v2.RandAugment(num_ops=1, magnitude=9, num_magnitude_bins=11, **options)
        transforms += [v2.RandomApply([operation], 0.5)] * 2
    elif config.policy == "trivial":
        transforms.append(v2.TrivialAugmentWide(**options))
    if config.erasing:
        transforms.append(partial(_erase_randomly, probability=config.erasing))
    return partial(_apply_to_groups, v2.Compose(transforms)) if transforms else None


def _rotate_hues(pixels: Tensor, turns: Tensor) -> Tensor:
    """Rotate each image's colors about the gray axis of the RGB cube."""
    gray, angles = pixels.mean(1, keepdim=True), 2 * math.pi * turns
    perpendicular = (pixels.roll(1, 1) - pixels.roll(-1, 1)) / math.sqrt(3)
    return (gray + angles.cos() * (pixels - gray) + angles.sin() * perpendicular).clamp_(0, 255)


def _blur_images(pixels: Tensor, sigmas: Tensor) -> Tensor:
    """Apply a Gaussian filter with each image's own `sigmas`, as one matrix product for each axis."""
    for _ in range(2):
        positions = torch.arange(pixels.shape[3], device=pixels.device)
        distances = positions[:, None] - positions
        pixels = (pixels @ (-0.5 * (distances / sigmas).square()).softmax(2)).mT
    return pixels


def distort_crops(pixels: Tensor, crop: Crop) -> Tensor:
    """Apply DINO's color jitter, grayscale, blur and solarization, with independent draws for each image."""
    jitter, grayscale, blur, solarize, hue, sigma = torch.rand(6, len(pixels), 1, 1, 1, device=pixels.device)
    jittered = _rotate_hues(
        jitter_colors(pixels, brightness=0.4, contrast=0.4, saturation=0.2), 0.2 * hue - 0.1
    )
    pixels = jittered.where(jitter < 0.8, pixels)
    pixels = pixels.mean(1, keepdim=True).where(grayscale < 0.2, pixels)
    sigmas = (0.1 + 1.9 * sigma) * pixels.shape[3] / BLUR_REFERENCE_WIDTH
    pixels = _blur_images(pixels, sigmas).where(blur < crop.blur, pixels)
    pixels = (255 - pixels).where((solarize < crop.solarise) & (pixels >= GRAY), pixels)
    return pixels.contiguous(memory_format=torch.channels_last)
