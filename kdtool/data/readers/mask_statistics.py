"""Infer the mask encoding from the values in all masks of a data set."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from kdtool.data.masks import IGNORE_INDEX, MaskEncoding
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError


class MaskStatistics:
    def __init__(self, encoding: MaskEncoding, classes_file: Path) -> None:
        """`encoding` is the one that `classes_file` declares."""
        self.encoding, self.classes_file = encoding, classes_file
        self.pixel_counts = np.zeros(256, np.int64)
        self.example_by_value: dict[int, Path] = {}
        self.paths_by_values: dict[tuple[int, ...], list[Path]] = defaultdict(list)
        self.palette_colors: dict[int, tuple[bytes, Path]] = {}

    def add_mask(self, path: Path, pixel_counts: np.ndarray, palette: bytes) -> None:
        values = pixel_counts.nonzero()[0].tolist()
        self.pixel_counts += pixel_counts
        self.example_by_value |= dict.fromkeys(values, path)
        self.paths_by_values[tuple(values)].append(path)
        for index in values if palette else ():
            color = palette[3 * index : 3 * index + 3]
            first_color, first_path = self.palette_colors.setdefault(index, (color, path))
            if first_color != color:  # PNG optimizers give each file its own palette
                raise InputError(
                    f"Index {index} has one color in '{first_path}' and another in '{path}'. If the colors are the "
                    f"classes, list them in '{self.classes_file}', as 'road 128 64 128'. "
                    "Otherwise save the masks as grayscale."
                )

    def _validate_foreground_value(self) -> None:
        """Reject a mix of 0/1 and 0/255 masks: 255 is then frequent, but never in one mask with 1."""
        paths = self.paths_by_values
        with_255, with_both = paths[0, IGNORE_INDEX], paths[0, 1, IGNORE_INDEX] + paths[1, IGNORE_INDEX]
        is_frequent = 5 * len(with_255) > sum(map(len, paths.values()))
        if set(self.example_by_value) == {0, 1, IGNORE_INDEX} and is_frequent and not with_both:
            raise InputError(
                f"The foreground is 1 in '{self.example_by_value[1]}', but {IGNORE_INDEX} in '{with_255[0]}'. "
                "Use one foreground value in all masks. To ignore pixels instead, give them a class called void."
            )

    def resolve_encoding(self) -> MaskEncoding:
        encoding, examples, counts = self.encoding, self.example_by_value, self.pixel_counts
        if not encoding.index_by_value:
            self._validate_foreground_value()
        if set(examples) == {0, IGNORE_INDEX} and len(encoding.names) <= 2 and not encoding.index_by_value:
            logger.warning(
                "The masks hold only 0 and 255, so 255 is the foreground, and no pixel is ignored."
            )
            names = ("background", *encoding.names) if len(encoding.names) == 1 else encoding.names
            return MaskEncoding(names or ("0", "1"), named=bool(names), binary=True)
        max_index = max(set(examples) - {IGNORE_INDEX}, default=0)
        if encoding.names and max_index >= len(encoding.names):
            raise InputError(
                f"'{examples[max_index]}' holds the class index {max_index}, but '{self.classes_file}' lists "
                f"{len(encoding.listed_names or encoding.names)} classes. "
                f"Its first line is index 0, and only {IGNORE_INDEX} is ignored."
            )
        is_antialiased = len(examples) > 32 and counts[[0, IGNORE_INDEX]].sum() > 0.9 * counts.sum()
        if not encoding.names and (is_antialiased or max_index > 2 * len(examples) + 20):
            raise InputError(
                f"The masks hold gray levels, not class indices: '{examples[max_index]}' holds {max_index}. Save them "
                f"without antialiasing, or list the classes in '{self.classes_file}', each with its color."
            )
        if IGNORE_INDEX in examples and IGNORE_INDEX not in encoding.index_by_value:
            logger.warning(
                f"Mask pixels of {IGNORE_INDEX} count as unlabelled, in training and in every score."
            )
        return (
            encoding if encoding.names else MaskEncoding(tuple(map(str, range(max_index + 1))), named=False)
        )
