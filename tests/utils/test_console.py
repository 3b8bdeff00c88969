import logging
import os
import subprocess
import sys

import pytest

from kdtool.utils.console import (
    collect_notes,
    console,
    deduplicate_warnings,
    logger,
    suppress_library_output,
    suppress_logging,
    track_progress,
)


def test_progress_is_logged_as_plain_lines_without_terminal(monkeypatch, capsys):
    monkeypatch.setattr("kdtool.utils.console.PROGRESS_LOG_INTERVAL_SECONDS", -1)
    with track_progress("Training", 2) as advance_progress:
        advance_progress(1)
    assert capsys.readouterr().err == "Training: 1/2\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_message_is_not_wrapped_or_interpreted(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(type(console), "is_terminal", is_terminal)
    message = "[red]GET 100%s :smile: " * 20
    logger.info(f"{message}\x1b[2J")
    assert capsys.readouterr().err == f"{message}\\x1b[2J\n"


def test_notes_are_collected_while_output_is_suppressed(capsys, caplog):
    with collect_notes() as notes:
        with suppress_logging():
            logger.warning("hidden")
        with suppress_library_output():
            logger.warning("printed")
            logging.getLogger("library").error("discarded")
        logging.getLogger("library").error("restored")
    assert notes == ["hidden", "printed"]
    assert capsys.readouterr().err == "printed\n"
    assert [record.message for record in caplog.records if record.name == "library"] == ["restored"]


def test_repeated_warning_is_printed_once(capsys):
    with deduplicate_warnings():
        with suppress_logging():
            logger.warning("note")
        for _ in range(2):
            logger.warning("note")
            logger.info("progress")
    assert capsys.readouterr().err == "note\nprogress\nprogress\n"


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_closed_stderr_does_not_change_exit_code(is_terminal):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(
        [
            sys.executable,
            "-c",
            "from kdtool.utils.console import logger; logger.info('text'); print('result')",
        ],
        stdout=subprocess.PIPE,
        stderr=write_descriptor,
        env=os.environ | {"TTY_COMPATIBLE": is_terminal},
    )
    os.close(write_descriptor)
    assert (process.returncode, process.stdout) == (0, b"result\n")
