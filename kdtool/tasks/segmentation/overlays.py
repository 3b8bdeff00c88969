"""Render masks as palette images and as overlays."""

import numpy as np
from PIL import Image

from kdtool.data.masks import IGNORE_INDEX, create_palette

MAX_PANEL_SIZE = 512
MASK_ALPHA = 150


def colorize_mask(mask: np.ndarray) -> Image.Image:
    """Return a palette image whose pixel values are the class indices of `mask`."""
    image = Image.fromarray(mask)
    image.putpalette(create_palette())
    return image


def render_overlays(image: Image.Image, *masks: np.ndarray) -> Image.Image:
    """Return a row of panels: `image`, then `image` blended with each of `masks`. Downscales `image` in place."""
    image.thumbnail((MAX_PANEL_SIZE, MAX_PANEL_SIZE))
    panels = [image]
    for mask in masks:
        resized = colorize_mask(mask).resize(image.size, Image.Resampling.NEAREST)
        alpha = np.where(np.asarray(resized) == IGNORE_INDEX, 0, MASK_ALPHA).astype(np.uint8)
        panels.append(Image.composite(resized.convert("RGB"), image, Image.fromarray(alpha)))
    return Image.fromarray(np.hstack([np.asarray(panel) for panel in panels]))
