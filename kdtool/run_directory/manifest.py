"""The digests of the files that kdtool wrote in a run directory, which tell them from users' files and edits."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from kdtool.run_directory.signatures import has_signature
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError
from kdtool.utils.files import list_files, read_text, write_atomically, write_text

# Checkpoints have a checksum of their own and can be gigabytes. `kdtool report` rewrites the report.
_UNRECORDED_NAME = re.compile(r"checkpoint/.*|report\.html")


class _ManifestContent(BaseModel):
    # The accepted SHA-256 digests by relative path. There are two during a replacement, and none for a user's file.
    digests: dict[str, list[str]] = {}
    is_complete: bool = False  # if False, an unlisted file may be one that the trainer or release 0.4 wrote


def compute_file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def back_up_file(file: Path, keep_original: bool = False) -> None:
    """Rename or copy `file` to the first unused of STEM.edited.SUFFIX, STEM.edited-2.SUFFIX, ..."""
    tags = ("edited" if number == 1 else f"edited-{number}" for number in count(1))
    paths = (file.with_stem(f"{file.stem}.{tag}") for tag in tags)
    backup_path = next(path for path in paths if not path.exists(follow_symlinks=False))
    (shutil.copy2 if keep_original else shutil.move)(file, backup_path)
    logger.info(f"'{file}' differs from what kdtool wrote, so it is kept as '{backup_path.name}'.")


@dataclass(frozen=True)
class Manifest:
    run_path: Path

    @property
    def path(self) -> Path:
        return self.run_path / ".manifest.json"

    def _get_name(self, file: Path) -> str:
        return file.relative_to(self.run_path).as_posix()

    def _read_content(self) -> _ManifestContent:
        try:
            return _ManifestContent.model_validate_json(read_text(self.path) if self.path.exists() else "{}")
        except ValueError as error:
            raise InputError(f"'{self.path}' is damaged. Restore or delete it.") from error

    @contextmanager
    def _update_content(self) -> Iterator[_ManifestContent]:
        yield (content := self._read_content())
        write_text(self.path, content.model_dump_json(indent=2) + "\n")

    def is_unedited(self, file: Path) -> bool:
        """Return whether kdtool wrote `file`, and it has not changed since."""
        if file.is_symlink() or not file.is_file():
            return False
        content, name = self._read_content(), self._get_name(file)
        if name in content.digests:
            return compute_file_digest(file) in content.digests[name]
        is_always_recorded = name.startswith("teacher/") and self.path.exists()  # release 0.4 has no manifest
        is_user_file = (content.is_complete or is_always_recorded) and not _UNRECORDED_NAME.fullmatch(name)
        return not is_user_file and has_signature(self.run_path, name)

    def is_edited(self, file: Path) -> bool:
        """Return whether kdtool wrote `file`, and it has changed since."""
        return bool(self._read_content().digests.get(self._get_name(file))) and not self.is_unedited(file)

    def record_replacements(self, sources: Mapping[Path, Path]) -> None:
        """Accept for each file both its current content and that of its source, so that a kill is harmless."""
        with self._update_content() as content:
            for file, source in sources.items():
                if not _UNRECORDED_NAME.fullmatch(name := self._get_name(file)):
                    versions = (file, source) if file.is_file() else (source,)
                    content.digests[name] = list(dict.fromkeys(map(compute_file_digest, versions)))

    @contextmanager
    def write_entry(self, path: Path, is_replaceable: Callable[[Path], bool] | None = None) -> Iterator[Path]:
        """Like `write_atomically`, but back up each file that is not replaceable, and record the new digests.

        By default, a file is replaceable if it is unedited.
        """
        with write_atomically(path) as temporary_path:
            yield temporary_path
            sources = {
                path / source.relative_to(temporary_path): source for source in list_files(temporary_path)
            }
            for file in sources:
                if file.exists(follow_symlinks=False) and not (is_replaceable or self.is_unedited)(file):
                    back_up_file(file)
            self.record_replacements(sources)

    def record_files(self, files: Iterable[Path], is_complete: bool = False) -> None:
        """Record the current digest of those `files` that are kdtool's and unedited."""
        with self._update_content() as content:
            for file in filter(self.is_unedited, files):
                if not _UNRECORDED_NAME.fullmatch(name := self._get_name(file)):
                    content.digests[name] = [compute_file_digest(file)]
            content.is_complete |= is_complete

    def release_files(self, files: Iterable[Path]) -> None:
        """Drop the digests of `files`, which the trainer may rewrite. Users' files among them stay marked."""
        with self._update_content() as content:
            for file in files:
                if content.digests.get(name := self._get_name(file)):
                    del content.digests[name]
                elif not self.is_unedited(file):
                    content.digests[name] = []
            content.is_complete = False
