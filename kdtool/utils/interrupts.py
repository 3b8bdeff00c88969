"""SIGINT and SIGTERM handling."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def handle_interrupts(raise_immediately: bool = False) -> Iterator[threading.Event]:
    """Yield an event that the first signal sets, so that the caller can finish and save the current step.

    The second signal, or with `raise_immediately` the first, raises `KeyboardInterrupt`.
    """
    stop_requested = threading.Event()

    def request_stop(*_: object) -> None:
        if raise_immediately or stop_requested.is_set():
            raise KeyboardInterrupt
        stop_requested.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, request_stop) for number in signal_numbers}
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
