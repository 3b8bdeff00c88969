"""The transform from a decoded image to a model's input. It is stored in the model's metadata."""

import math
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat

from kdtool.config import BaseConfig
from kdtool.data.image_size import ImageSize

NORMALIZATION_KEYS = frozenset({"scale", "mean", "std"})
MAX_INPUT_SIDE = 4096
MAX_RESIZED_AREA_RATIO = 64  # above this multiple of the input area, only the cropped region is resized

Side = Annotated[int, Field(gt=0, le=MAX_INPUT_SIDE)]
PixelValue = Annotated[int, Field(ge=0, le=255)]


class Preprocess(BaseConfig):
    """The defaults are ImageNet's. The geometry equals timm's evaluation transform."""

    height: Side = 224
    width: Side = 224
    crop_pct: Annotated[float, Field(ge=0.1, le=2)] = 0.875  # a fraction, despite timm's name for it
    # center: cover the input and crop; squash: ignore the aspect ratio; border: fit inside the input and pad
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    antialias: Literal[True] = True
    channel_order: Literal["RGB", "BGR"] = "RGB"
    scale: PositiveFloat = 255.0  # input = (pixel / scale - mean) / std
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    # The RGB padding of `border` mode, where it is not the mean color. Omitted from JSON when unset.
    fill: tuple[PixelValue, PixelValue, PixelValue] | None = Field(None, exclude_if=lambda fill: fill is None)
    # The pixel value that decodes to white in images with more than 8 bits per channel. Omitted from JSON when unset.
    white_level: PositiveFloat | None = Field(None, exclude_if=lambda level: level is None)

    @property
    def size(self) -> ImageSize:
        return ImageSize(self.height, self.width)

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    @property
    def border_color(self) -> tuple[int, ...]:
        """The 8-bit RGB color that `border` mode pads with."""
        mean = self.mean[::-1] if self.channel_order == "BGR" else self.mean
        return self.fill or tuple(min(255, max(0, round(self.scale * value))) for value in mean)

    def remove_normalization(self) -> "Preprocess":
        """Return a copy with no normalization, for a model that takes pixel values. The padding is unchanged."""
        fill = self.border_color if self.crop_mode == "border" else None
        return self.model_copy(
            update={"scale": 1.0, "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0), "fill": fill}
        )

    def compute_resized_size(self, image_size: ImageSize) -> ImageSize:
        """Return the size of an image after the resize and before the center crop or padding."""
        height, width = math.floor(self.height / self.crop_pct), math.floor(self.width / self.crop_pct)
        if self.crop_mode == "border":
            ratio = max(image_size.height / height, image_size.width / width)
            return ImageSize(*(max(1, round(side / ratio)) for side in image_size))
        if self.crop_mode == "squash":
            return ImageSize(height, width)
        if image_size.width * height > image_size.height * width:
            return ImageSize(height, int(height * image_size.width / image_size.height))
        return ImageSize(int(width * image_size.height / image_size.width), width)

    def crop(self, image: Image.Image) -> np.ndarray:
        """Resize, then crop or pad around the center. Return uint8 (height, width, 3)."""
        height, width = self.compute_resized_size(ImageSize(image.height, image.width))
        left, top = round((width - self.width) / 2), round((height - self.height) / 2)
        if self.crop_mode == "border":
            x = (self.width - width) // 2 if width < self.width else -left
            y = (self.height - height) // 2 if height < self.height else -top
            canvas = Image.new("RGB", (self.width, self.height), self.border_color)
            canvas.paste(image.resize((width, height), self.resampling), (x, y))
            return np.asarray(canvas)
        box = (left, top, left + self.width, top + self.height)
        if width * height > MAX_RESIZED_AREA_RATIO * self.size.area and min(left, top) >= 0:
            scale_x, scale_y = image.width / width, image.height / height
            source_box = (box[0] * scale_x, box[1] * scale_y, box[2] * scale_x, box[3] * scale_y)
            return np.asarray(image.resize((self.width, self.height), self.resampling, source_box))
        return np.asarray(image.resize((width, height), self.resampling).crop(box))

    def normalize(self, crops: np.ndarray) -> np.ndarray:
        """Convert uint8 (batch, height, width, 3) to float32 (batch, 3, height, width)."""
        pixels = crops[..., ::-1] if self.channel_order == "BGR" else crops
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return ((pixels.astype(np.float32) / self.scale - mean) / std).transpose(0, 3, 1, 2)
