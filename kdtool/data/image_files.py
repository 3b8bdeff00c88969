"""Find image files on disk, by their extension or, without one, by their content."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image

from kdtool.data.decode import FORMATS
from kdtool.utils.errors import InputError

MAX_DEPTH = 64
# HEIC, JPEG XL, JPEG 2000 and TGA cannot be decoded. They are listed so that such files are reported as unreadable.
IMAGE_EXTENSIONS = frozenset(
    f".{name}"
    for name in "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm pbm heic heif jxl jp2 tga".split()  # noqa: SIM905
)
_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_NAMES


def is_image_name(name: str) -> bool:
    return is_visible(name) and name[name.rfind(".") :].lower() in IMAGE_EXTENSIONS


def _is_image_without_extension(path: Path) -> bool:
    """Recognize a download such as `1234` or `a.png?w=640` by its header."""
    if re.fullmatch(r"[^.]*|.*\?.*", path.name) and path.is_file():
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=FORMATS):
            return True
    return False


def _reject_dangling_link(path: Path) -> None:
    """A dangling symlink with no extension may stand for a whole class or split, such as one on an unmounted disk."""
    if not path.suffix and not path.exists():
        raise InputError(
            f"'{path}' links to '{path.readlink()}', which does not exist. Restore or remove it."
        )


def _links_to_ancestor(path: Path) -> bool:
    if not path.is_symlink():
        return False
    target, parents = path.resolve(), Path(os.path.normpath(path.absolute())).parents
    return any(parent.resolve().is_relative_to(target) for parent in parents)


def list_subdirectories(directory: Path) -> list[Path]:
    """List the visible subdirectories, without symlinks to an ancestor."""
    with os.scandir(directory) as entries:
        visible_entries = [entry for entry in entries if is_visible(entry.name)]
    for entry in visible_entries:
        if entry.is_symlink() and not is_image_name(entry.name):
            _reject_dangling_link(directory / entry.name)
    children = [directory / entry.name for entry in visible_entries if entry.is_dir()]
    return sorted(child for child in children if not _links_to_ancestor(child))


def _raise_error(error: OSError) -> None:
    raise error


def walk_directories(root: Path, skip_unreadable: bool = False) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `root` once, with its visible file names, in sorted order. Symlinks are followed."""
    visited = set()
    on_error = None if skip_unreadable else _raise_error
    for name, directory_names, file_names in os.walk(root, followlinks=True, onerror=on_error):
        directory = Path(name)
        if len(directory.parts) - len(root.parts) > MAX_DEPTH:
            raise InputError(
                f"'{root}' has directories nested more than {MAX_DEPTH} levels deep. Remove or flatten them."
            )
        if (resolved := directory.resolve()) in visited or (
            directory != root and _links_to_ancestor(directory)
        ):
            directory_names.clear()
            continue
        visited.add(resolved)
        directory_names[:] = sorted(filter(is_visible, directory_names))
        yield directory, sorted(filter(is_visible, file_names))


def iterate_images(root: Path) -> Iterator[Path]:
    for directory, names in walk_directories(root):
        yield from (directory / name for name in names if is_image_name(name))


def find_images(root: Path, other_files: list[Path] | None = None) -> list[Path]:
    """List images recursively. Other visible files are appended to `other_files`."""
    images: list[Path] = []
    for directory, names in walk_directories(root):
        for name in names:
            path = directory / name
            if is_image_name(name) or _is_image_without_extension(path):
                images.append(path)
            elif other_files is not None:
                _reject_dangling_link(path)
                other_files.append(path)
    return images
