"""The layout of a model's image input, and random inputs for timing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kdtool.data.image_size import ImageSize
from kdtool.runtimes.base import Runtime, TensorSpec
from kdtool.utils.errors import InputError

DEFAULT_SIZE = ImageSize(224, 224)
# Activations take many times the memory of the input, so larger inputs would exhaust it.
MAX_IMAGE_AREA = 4096 * 4096
MAX_INPUT_ELEMENTS = 2**27


@dataclass(frozen=True)
class ImageInput:
    """An input of rank 4, in NCHW or NHWC layout. A dynamic axis is None."""

    name: str
    dtype: np.dtype
    channels_last: bool
    batch_size: int | None
    channel_count: int | None
    height: int | None
    width: int | None

    def resolve_size(self, default: ImageSize | None = None) -> ImageSize:
        """Return the input size, with each dynamic axis taken from `default`."""
        default = default or DEFAULT_SIZE
        return ImageSize(self.height or default.height, self.width or default.width)

    def get_shape(self, size: ImageSize) -> tuple[int, ...]:
        """Return the shape of the smallest batch of images of `size`."""
        batch_size, channel_count = self.batch_size or 1, self.channel_count or 3
        return (
            (batch_size, *size, channel_count) if self.channels_last else (batch_size, channel_count, *size)
        )


def find_image_input(specs: Sequence[TensorSpec]) -> ImageInput | None:
    """Return the first input of rank 4."""
    for spec in specs:
        if len(spec.shape) == 4:
            channels_last = spec.shape[3] in (1, 3) and spec.shape[1] not in (1, 3)
            axes = (0, 3, 1, 2) if channels_last else (0, 1, 2, 3)
            return ImageInput(spec.name, spec.dtype, channels_last, *(spec.shape[axis] for axis in axes))
    return None


def check_input_shape(shape: Sequence[int], subject: str) -> None:
    """Raise `InputError` if an input of `shape` is too large to run. `subject` starts the message."""
    # In NCHW and in NHWC, the two longest axes after the batch axis are the height and the width.
    if len(shape) == 4 and math.prod(sorted(shape[1:])[1:]) > MAX_IMAGE_AREA:
        limit = f"{MAX_IMAGE_AREA:,} pixels per image"
    elif math.prod(shape) > MAX_INPUT_ELEMENTS:
        limit = f"{MAX_INPUT_ELEMENTS:,} elements"
    else:
        return
    raise InputError(
        f"{subject} has shape {list(shape)}, and the limit is {limit}. Use a smaller input size or batch size."
    )


def create_random_inputs(runtime: Runtime, size: ImageSize | None = None) -> dict[str, np.ndarray]:
    """Create one array per input. Dynamic axes have length 1, except an image's channels and its `size`."""
    specs = runtime.get_input_specs()
    shapes = {spec.name: tuple(length or 1 for length in spec.shape) for spec in specs}
    if image_input := find_image_input(specs):
        resolved_size = image_input.resolve_size(size)
        if size and resolved_size != size:
            raise InputError(
                f"--size {size} cannot change the fixed input size {resolved_size} of '{runtime.path}'. "
                "Export the model at that size."
            )
        shapes[image_input.name] = image_input.get_shape(resolved_size)
    for name, shape in shapes.items():
        check_input_shape(shape, f"The input '{name}' of '{runtime.path}'")
    return {
        spec.name: np.random.default_rng(0).random(shapes[spec.name], np.float32).astype(spec.dtype)
        for spec in specs
    }
