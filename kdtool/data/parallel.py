"""Order-preserving parallel map over threads or forked processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from itertools import batched
from multiprocessing.connection import Connection
from typing import Any

from kdtool.hardware.system import count_usable_cpus
from kdtool.utils.errors import InputError

MAX_WORKERS = 16
CHUNK_SIZE = 256
PENDING_CHUNKS_PER_WORKER = 2
MIN_ITEMS_FOR_PROCESSES = 5000

_worker_job: tuple[Callable[[Any], Any], Sequence[Any]]  # set only in worker processes


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    # Pillow releases the GIL, and threads need no shared memory, which containers limit.
    return ThreadPoolExecutor(min(count_usable_cpus(), MAX_WORKERS))


def _map_chunk[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return [function(item) for item in items]


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    item_chunks = batched(items, max(1, len(items) // (2 * count_usable_cpus())))
    result_chunks = _get_thread_pool().map(partial(_map_chunk, function), item_chunks)
    return [result for chunk in result_chunks for result in chunk]


def _initialize_worker(
    job: tuple[Callable[[Any], Any], Sequence[Any]], shutdown_pipe: Connection, parent_end: Connection
) -> None:
    """Store `job`, and exit when the parent closes the pipe or dies. Only the parent handles SIGINT."""
    global _worker_job
    _worker_job = job

    def exit_on_shutdown() -> None:
        shutdown_pipe.poll(None)
        os._exit(0)

    parent_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_on_shutdown, daemon=True).start()


def _run_worker_chunk(start: int, stop: int) -> list[Any]:
    function, items = _worker_job
    return _map_chunk(function, items[start:stop])


def _pop_results[R](results: list[R]) -> Iterator[R]:
    """Yield the items of `results` in order, removing each from the list."""
    results.reverse()
    while results:
        yield results.pop()


def map_in_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], chunk_size: int = CHUNK_SIZE
) -> Generator[R]:
    """Map over a whole data set. Decoding small images is bound by the GIL, so threads do not scale.

    Workers inherit `function` and `items` by fork; only the results are pickled. A yielded result is not retained,
    and at most `PENDING_CHUNKS_PER_WORKER * chunk_size` results per worker are computed ahead of the consumer.
    """
    worker_count = min(count_usable_cpus(), MAX_WORKERS)
    # Other start methods would import the user's script, and torch, again.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if len(items) < MIN_ITEMS_FOR_PROCESSES or worker_count == 1 or not can_fork:
        for chunk in batched(items, 2 * chunk_size):
            yield from _pop_results(map_in_threads(function, chunk))
        return
    shutdown_pipe, parent_end = multiprocessing.Pipe(duplex=False)
    context, arguments = multiprocessing.get_context("fork"), ((function, items), shutdown_pipe, parent_end)
    pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, arguments)
    pending: deque[Future[list[R]]] = deque()
    with shutdown_pipe, pool, parent_end:  # `parent_end` closes first, so an error does not wait for workers
        try:
            for start in range(0, len(items), chunk_size):
                pending.append(pool.submit(_run_worker_chunk, start, start + chunk_size))
                if len(pending) >= PENDING_CHUNKS_PER_WORKER * worker_count:
                    yield from _pop_results(pending.popleft().result())
            while pending:
                yield from _pop_results(pending.popleft().result())
        except BrokenProcessPool as error:
            raise InputError("An image decoding process was killed, probably for lack of memory.") from error
        pool.shutdown()
