"""Synthetic images for the duplicate detection tests."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw


def create_photo(seed):
    """Return a 96x80 image with detail at several scales, as a photograph has."""
    generator = np.random.default_rng(seed)
    coarse, fine = (
        Image.fromarray(generator.integers(0, 256, (side, side, 3), np.uint8)).resize((96, 80))
        for side in (5, 24)
    )
    return Image.blend(coarse, fine, 0.3)


def create_inspection_frame(seed, has_defect=True, noise=0):
    """Return one part on a uniform background, with a 4 px defect at a position that depends on `seed`."""
    image = Image.new("RGB", (160, 90), (128, 128, 128))
    draw = ImageDraw.Draw(image)
    draw.rectangle((50, 25, 110, 65), fill=(200, 200, 210))
    if has_defect:
        x, y = 5 + 10 * (seed % 15), 5 + 10 * (seed // 15)
        draw.rectangle((x, y, x + 3, y + 3), fill=(90, 90, 90))
    pixels = np.random.default_rng(seed).normal(np.asarray(image), noise)
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def save_images(images, directory, suffix="png", **options):
    Path(directory).mkdir(parents=True, exist_ok=True)
    paths = []
    for index, image in enumerate(images):
        paths.append(Path(directory, f"{index}.{suffix}"))
        image.save(paths[-1], **options)
    return paths


def write_photos(root, seeds, suffix="png"):
    """Write the classes `a` and `b`. With the suffix "jpg", the files are resized, recompressed copies."""
    for offset, label in enumerate("ab"):
        photos = [create_photo(2 * seed + offset) for seed in seeds]
        save_images(
            [photo.resize((72, 60)) if suffix == "jpg" else photo for photo in photos],
            Path(root, label),
            suffix,
        )
    return Path(root)
