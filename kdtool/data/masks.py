"""Segmentation masks: PNG files that give each pixel a class, by index or by color."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from kdtool.data.decode import open_image
from kdtool.data.file_content import read_content
from kdtool.utils.errors import InputError

IGNORE_INDEX = 255

Color = tuple[int, ...]


@dataclass(frozen=True)
class MaskEncoding:
    """The mapping from the pixel values of a data set's masks to class indices."""

    names: tuple[str, ...] = ()
    named: bool = True  # False: the names are only the indices
    # The class index of each mask value, if some values are ignored or the classes have colors.
    index_by_value: tuple[int, ...] = ()
    colors: tuple[Color, ...] = ()  # of each mask value
    listed_names: tuple[str, ...] = ()  # the name of each mask value, including the ignored classes
    binary: bool = False  # 255 is the foreground, and no pixel is ignored

    def read_indices(self, path: Path, content: bytes) -> np.ndarray:
        """Return uint8 (height, width): each pixel's class index, or `IGNORE_INDEX`."""
        has_gray_colors = bool(self.colors) and all(len(set(color)) == 1 for color in self.colors)
        with open_image(path, ("PNG",), content) as image:
            # Pixel values are indices, unless classes.txt lists colors that this mode can represent.
            by_color = image.mode in ("RGB", "RGBA") or (image.mode == "P" and self.colors) or has_gray_colors
            pixels = np.asarray(image.convert("RGB") if by_color else image)
        indices = self._map_colors(pixels, path) if by_color else self._map_values(pixels, path)
        return (indices > 0 if self.binary else indices).astype(np.uint8)

    def _map_values(self, pixels: np.ndarray, path: Path) -> np.ndarray:
        pixels = pixels[..., 0] if pixels.ndim == 3 else pixels  # drop the alpha channel
        if pixels.max() > IGNORE_INDEX:
            raise InputError(
                f"'{path}' holds the value {pixels.max()}. Class indices must be below {IGNORE_INDEX}."
            )
        lookup_table = np.arange(256, dtype=np.uint8)
        lookup_table[: len(self.index_by_value)] = self.index_by_value
        return lookup_table[pixels.astype(np.uint8)]

    def _map_colors(self, pixels: np.ndarray, path: Path) -> np.ndarray:
        if not self.colors and (pixels == pixels[..., :1]).all():  # grayscale, saved as RGB
            return self._map_values(pixels, path)
        weights = np.array([1 << 16, 1 << 8, 1], np.int32)
        packed_colors, indices = pixels @ weights, np.full(pixels.shape[:2], -1, np.int16)
        for color, index in zip(self.colors, self.index_by_value, strict=False):
            indices[packed_colors == weights @ color] = index
        if indices.min() < 0:
            unknown_color = " ".join(map(str, pixels[indices < 0][0]))
            raise InputError(
                f"'{path}' is a color mask, and classes.txt has no class for its color {unknown_color}. Give "
                f"each class a line such as 'road {unknown_color}', or save the masks as class indices."
            )
        return indices


@dataclass(frozen=True, slots=True)
class Mask:
    path: Path
    encoding: MaskEncoding
    digest: bytes  # of the indices, before any binary thresholding
    size: tuple[int, int]  # width, height
    checksum: int | None = field(default=None, compare=False)  # of the file's bytes when they were validated

    def load_indices(self) -> np.ndarray:
        return self.encoding.read_indices(self.path, read_content(self.path, checksum=self.checksum))


def create_palette() -> list[int]:
    """Return 256 well-separated RGB colors, flattened. Hues advance by the golden angle."""
    hsv = [
        (round(index * 0.618 % 1 * 255), 255 - 70 * (index // 2 % 2), 255 - 90 * (index % 2))
        for index in range(256)
    ]
    return list(Image.frombytes("HSV", (256, 1), bytes(np.array(hsv, np.uint8))).convert("RGB").tobytes())
