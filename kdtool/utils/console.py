"""Logging and progress on stderr: Rich output on a terminal, plain unwrapped lines elsewhere."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rich.console import Console, ConsoleRenderable
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

PROGRESS_LOG_INTERVAL_SECONDS = 30


def escape_control_characters(text: str) -> str:
    """Replace control characters other than newline by escape sequences, which a terminal does not interpret."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def redirect_to_null_device(stream: IO[str]) -> None:
    """Discard further output to a broken `stream`. Python's flush at exit would otherwise change the exit code."""
    with suppress(OSError), Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())


class _StderrConsole(Console):
    def on_broken_pipe(self) -> None:
        """Continue without output. The base class exits with code 1."""
        redirect_to_null_device(self.file)


# Markup and emoji codes are disabled because messages contain users' class names and paths.
console = _StderrConsole(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


class _TerminalHandler(RichHandler):
    def render_message(self, record: logging.LogRecord, message: str) -> ConsoleRenderable:
        styles = {logging.WARNING: "yellow", logging.ERROR: "red"}
        return Text(message, style=styles.get(record.levelno, ""))

    def render(self, *, message_renderable: ConsoleRenderable, **_: Any) -> ConsoleRenderable:
        """Omit the base class's table, which would insert line breaks into paths and commands."""
        return message_renderable


class _PlainHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except BrokenPipeError:
            redirect_to_null_device(sys.stderr)
        except OSError:
            self.handleError(record)


def _configure_handler(handler: logging.Handler, is_terminal: bool) -> logging.Handler:
    """Select the handler for each record, because `sys.stderr` can be replaced after the import."""
    handler.setFormatter(_EscapingFormatter())
    handler.addFilter(lambda _: not console.quiet and console.is_terminal == is_terminal)
    return handler


_HANDLERS = (
    _configure_handler(_TerminalHandler(console=console), is_terminal=True),
    _configure_handler(_PlainHandler(), is_terminal=False),
)

logger = logging.getLogger("kdtool")
logger.setLevel(logging.INFO)
logger.propagate = False
for _handler in _HANDLERS:
    logger.addHandler(_handler)


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Collect each distinct `logger.warning` message. That level is for facts that affect a reported number."""
    notes: list[str] = []

    def record_note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and record.getMessage() not in notes:
            notes.append(record.getMessage())
        return True

    logger.addFilter(record_note)
    try:
        yield notes
    finally:
        logger.removeFilter(record_note)


@contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Print each distinct `logger.warning` message once."""
    printed_messages: set[str] = set()

    def should_print(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_new = record.getMessage() not in printed_messages
        printed_messages.add(record.getMessage())
        return is_new

    for handler in _HANDLERS:
        handler.addFilter(should_print)
    try:
        yield
    finally:
        for handler in _HANDLERS:
            handler.removeFilter(should_print)


@contextmanager
def suppress_logging(enabled: bool = True) -> Iterator[None]:
    """Hide kdtool's log messages and progress bars. `collect_notes` still receives the warnings."""
    was_quiet = console.quiet
    console.quiet = was_quiet or enabled
    try:
        yield
    finally:
        console.quiet = was_quiet


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Hide other libraries' log records and Python warnings. Their failures still raise exceptions."""
    create_record = logging.getLogRecordFactory()

    # `logging.disable` would also discard kdtool's own warnings.
    def create_demoted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        if record.name != logger.name:
            record.levelno = logging.NOTSET - 1  # below the level of every handler
        return record

    logging.setLogRecordFactory(create_demoted_record)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.setLogRecordFactory(create_record)


@contextmanager
def track_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress from `completed` towards `total` by its argument."""
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    is_terminal = console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not is_terminal) as progress:
        task_id = progress.add_task(title, total=total, completed=completed)
        last_log_time = time.monotonic()

        def advance_progress(amount: int) -> None:
            nonlocal last_log_time
            progress.advance(task_id, amount)
            if not is_terminal and time.monotonic() - last_log_time > PROGRESS_LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                state = progress.tasks[0]
                remaining = f", {state.time_remaining:.0f} s remaining" if state.time_remaining else ""
                logger.info(f"{title}: {state.completed:.0f}/{total}{remaining}")

        yield advance_progress
