"""Read the bytes of an image or mask file, and detect that they changed after validation."""

import stat
import zlib
from pathlib import Path
from typing import NamedTuple

from kdtool.utils.errors import InputError, get_first_line

MAX_FILE_BYTES = 1 << 30  # holds the largest supported image, uncompressed


class ImageDecodeError(InputError):
    """A file is corrupt or is not an image."""


class ArchiveMember(NamedTuple):
    """The byte range of a file in an uncompressed archive."""

    archive: Path
    offset: int
    length: int


def compute_checksum(content: bytes) -> int:
    return len(content) << 32 | zlib.crc32(content)


def read_content(
    path: Path, archive_member: ArchiveMember | None = None, checksum: int | None = None
) -> bytes:
    """Return the bytes of `path`, or of `archive_member`. They must match `checksum`, if it is given."""
    file_path = archive_member.archive if archive_member else path
    try:
        status = file_path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would block
            raise InputError(f"'{file_path}' is not a regular file. Remove it from the data.")
        length = archive_member.length if archive_member else status.st_size
        if length > MAX_FILE_BYTES:
            raise ImageDecodeError(f"'{path}' has {length} bytes, and the limit is {MAX_FILE_BYTES}")
        with file_path.open("rb") as file:
            if archive_member:
                file.seek(archive_member.offset)
            content = file.read(length)
    except OSError as error:
        raise ImageDecodeError(
            f"'{path}' cannot be read: {error.strerror or get_first_line(error)}"
        ) from error
    if checksum is not None and compute_checksum(content) != checksum:
        raise InputError(
            f"'{path}' changed after it was validated. Keep the data unchanged while kdtool runs, and run it again."
        )
    return content
