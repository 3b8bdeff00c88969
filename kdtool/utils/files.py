"""File I/O. A write leaves either the old file or the new one, never a partial file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from kdtool.utils.errors import InputError

TEMPORARY_PREFIX = ".kdtool-draft-"


def get_cache_directory() -> Path:
    return Path(os.environ.get("KDTOOL_CACHE") or user_cache_path("kdtool"))


def list_files(path: Path) -> list[Path]:
    """Return the files under the directory `path`, recursively and sorted, or `[path]` if it is no directory."""
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def move_file(source: Path, destination: Path) -> None:
    """Replace `destination` by `source`, atomically unless a symbolic link leads to another file system."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, destination)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and move it to `path` if the block succeeds.

    A directory is merged into an existing one: each written file replaces its namesake, and other files remain.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=TEMPORARY_PREFIX) as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        yield temporary_path
        files = list_files(temporary_path)
        for file in files:
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if temporary_path.is_dir() and path.is_dir():
            for file in files:
                move_file(file, path / file.relative_to(temporary_path))
        else:
            temporary_path.replace(path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"'{path}' is not UTF-8 text. Save it again with the encoding UTF-8.") from error


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree. A directory is renamed first, so that a kill leaves no partial tree."""
    if path.is_dir() and not path.is_symlink():
        with TemporaryDirectory(dir=path.parent, prefix=TEMPORARY_PREFIX) as temporary_directory:
            path.rename(Path(temporary_directory, path.name))
    else:
        path.unlink(missing_ok=True)


def check_output(path: Path, suffix: str) -> None:
    """Raise `InputError` unless `path` ends in `suffix` and is writable. Call it before long computations."""
    if path.suffix.lower() != suffix:
        raise InputError(f"The output '{path}' must be a file name that ends in {suffix}.")
    check_writable(path)


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"The output '{path}' is a directory. Specify a file name.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write '{path}': '{directory}' is not a writable directory.")
