"""The height and width of an image or a model input."""

from typing import NamedTuple, overload


class ImageSize(NamedTuple):
    """In pixels, in PyTorch's order. Pillow's order is `size[::-1]`."""

    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    def __str__(self) -> str:
        """Format as the command line spells it: one number for a square, else WIDTHxHEIGHT."""
        return str(self.height) if self.height == self.width else f"{self.width}x{self.height}"


@overload
def to_image_size(side: int) -> ImageSize: ...
@overload
def to_image_size(side: None) -> None: ...
def to_image_size(side: int | None) -> ImageSize | None:
    """Convert the value of a size option or setting, which is the side of a square."""
    return None if side is None else ImageSize(side, side)
