"""Map 16-bit, 32-bit and float pixels to 8 bits. Their type does not say which value is white."""

from typing import NamedTuple

import numpy as np

SENSOR_WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
MAX_OVERSHOOT = 1.25
MIN_FLOAT_SPAN = 1 / 16  # a float image below this fraction of its nominal range would be nearly black


class WhiteLevels(NamedTuple):
    nominal: float  # the smallest conventional range of the type that holds every value
    inferred: float  # the range that the values use
    is_float: bool = False

    def select_level(self, shared_level: float | None) -> float:
        """Return the white level of this image in a data set whose white level is `shared_level`."""
        if self.is_float and self.nominal <= 255 and shared_level in SENSOR_WHITE_LEVELS:
            shared_level = self.nominal  # a bit depth says nothing about floats in a conventional range
        return max(self.inferred, shared_level or 0)


def _infer_float_level(values: np.ndarray, nominal: float) -> float:
    peak, percentile_99 = float(values.max()), float(np.percentile(values, 99))
    is_dark = peak <= MIN_FLOAT_SPAN * nominal
    is_dark_apart_from_outliers = percentile_99 <= MIN_FLOAT_SPAN * peak
    if nominal > 1 and percentile_99 <= MAX_OVERSHOOT and (is_dark or percentile_99 % 1 > 0):
        return 1.0  # a range of 0 to 1, with overshoot or outliers
    if nominal > 255 and is_dark_apart_from_outliers and percentile_99 <= 255:
        return 255.0
    return peak if is_dark and peak > max(0, values.min()) else nominal


def infer_white_levels(pixels: np.ndarray, mode: str) -> WhiteLevels:
    """`mode` is Pillow's: "F", "I" (32-bit) or "I;16". Values that are not finite are ignored."""
    values = np.nan_to_num(pixels, posinf=0, neginf=0)
    peak = float(values.max())
    levels = {"F": (1, 255), "I": (255, 65535)}.get(mode, (65535,))
    nominal = next((level for level in levels if peak <= level), peak)
    if mode == "F":
        return WhiteLevels(nominal, _infer_float_level(values, nominal), is_float=True)
    if not (values % 257).any() or not (values % 16).any():  # fewer bits, already scaled up to 16
        return WhiteLevels(nominal, nominal)
    peak = float(values.max(where=values != 65535, initial=0))  # 65535 marks hot or missing pixels
    return WhiteLevels(nominal, next((level for level in SENSOR_WHITE_LEVELS if peak <= level), nominal))


def scale_to_8_bit(pixels: np.ndarray, white_level: float) -> np.ndarray:
    """Map 0 to black, unless many values are clearly negative, as in a range of -1 to 1."""
    pixels = np.nan_to_num(pixels, posinf=white_level, neginf=0)
    if (pixels < -0.1 * white_level).mean() > 0.05:
        black_level = -1.0 if white_level == 1 else max(float(pixels.min()), -white_level)
        pixels, white_level = pixels - black_level, white_level - black_level
    return (pixels.clip(0, white_level) * (255 / white_level)).round().astype(np.uint8)
