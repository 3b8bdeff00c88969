"""Teacher signals on disk, shared between runs.

There is one SQLite file for each teacher and device type. SQLite's transactions make it safe
against a kill and against several runs at once. After any error, the signal is computed again.
"""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kdtool.utils.console import logger
from kdtool.utils.files import get_cache_directory

MAX_FAILURES = 3
MAPPED_BYTES = 256 << 20  # mapped pages count as the process's memory


def list_cache_files() -> list[Path]:
    """Return the cache files, least recently used first."""
    access_times = {}
    for file in (get_cache_directory() / "signals").glob("*.sqlite"):
        with suppress(FileNotFoundError):  # another run may evict it just now
            access_times[file] = file.stat().st_mtime
    return sorted(access_times, key=access_times.__getitem__)


def get_file_size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0


def delete_cache_file(file: Path) -> None:
    file.unlink(missing_ok=True)
    file.with_name(f"{file.name}-journal").unlink(missing_ok=True)


class SignalCache:
    def __init__(self, identity: str, max_bytes: float) -> None:
        self.file = (
            get_cache_directory() / "signals" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.sqlite"
        )
        self.max_bytes = max_bytes
        self._connection: sqlite3.Connection | None = None
        self._failure_count = 0

    def _open_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.touch()
            self._connection = sqlite3.connect(self.file, timeout=120, check_same_thread=False)
            self._connection.executescript(
                f"PRAGMA page_size = 16384; PRAGMA mmap_size = {MAPPED_BYTES};"
                "PRAGMA synchronous = OFF;"  # a power failure may damage the file, which is then discarded
                "CREATE TABLE IF NOT EXISTS signals (key TEXT PRIMARY KEY, crc INTEGER, value BLOB);"
            )
        return self._connection

    @property
    def is_usable(self) -> bool:
        return self._failure_count < MAX_FAILURES

    @contextmanager
    def _handle_cache_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._failure_count += 1
            self.close()
            damaged = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            if damaged:
                delete_cache_file(self.file)
            if damaged or not self.is_usable:
                logger.info(
                    f"The teacher cache '{self.file}' failed ({error}). Its signals are computed again."
                )

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def read_values(self, keys: Sequence[str]) -> dict[str, bytes]:
        found = {}
        with self._handle_cache_errors():
            query = "SELECT key, crc, value FROM signals WHERE key IN (SELECT value FROM json_each(?))"
            for key, crc, value in (
                self._open_connection().execute(query, [json.dumps(keys)]) if self.is_usable else ()
            ):
                if isinstance(value, bytes) and zlib.crc32(value) == crc:
                    found[key] = value
        return found

    def write_values(self, items: Iterable[tuple[str, bytes]]) -> None:
        rows = [(key, zlib.crc32(value), value) for key, value in items]
        with self._handle_cache_errors():
            if self.is_usable and self._evict_other_files(sum(len(row[2]) for row in rows)):
                with self._open_connection() as connection:
                    connection.executemany("INSERT OR REPLACE INTO signals VALUES (?, ?, ?)", rows)

    def has_room(self, byte_count: int) -> bool:
        return not byte_count or get_file_size(self.file) + byte_count <= self.max_bytes

    def _evict_other_files(self, byte_count: int) -> bool:
        if not self.has_room(byte_count):
            return False
        others = [file for file in list_cache_files() if file != self.file]
        while others and sum(map(get_file_size, [self.file, *others])) + byte_count > self.max_bytes:
            delete_cache_file(others.pop(0))
        return True
