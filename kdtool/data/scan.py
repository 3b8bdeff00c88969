"""Read every file of a data set once, in parallel and with a progress display."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from kdtool.data.file_content import ImageDecodeError
from kdtool.data.parallel import map_in_processes
from kdtool.utils.console import track_progress

PROGRESS_INTERVAL = 64


def scan_files[T, R](
    read: Callable[[T], R], items: Sequence[T], title: str
) -> Generator[tuple[T, R | ImageDecodeError]]:
    """Yield each item with `read(item)`, or with the `ImageDecodeError` that it raised."""

    def try_read(item: T) -> R | ImageDecodeError:
        try:
            return read(item)
        except ImageDecodeError as error:
            return ImageDecodeError(*error.args)  # without the traceback, which references the file's bytes

    with closing(map_in_processes(try_read, items)) as results, track_progress(title, len(items)) as advance:
        for count, pair in enumerate(zip(items, results, strict=True), 1):
            yield pair
            if count % PROGRESS_INTERVAL == 0:
                advance(PROGRESS_INTERVAL)
