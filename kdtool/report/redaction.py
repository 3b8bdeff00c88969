"""Remove absolute paths from the files that users share: the HTML report and the model card."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

_ROOT = r"(?:~?/|[A-Za-z]:\\)"
_QUOTED_PATH = re.compile(rf"(?<=['\"]){_ROOT}[^\n]*?(?=['\"](?![\w/\\]))")
_UNQUOTED_PATH = re.compile(rf"(?<![^\s@=(\[,:]){_ROOT}(?!/)[^\s'\"]+")


def _get_file_name(path: str) -> str:
    return PureWindowsPath(path).name  # which accepts both separators


def split_path(value: str) -> tuple[str, str] | None:
    """Split `PATH`, `local-dir:PATH` or `ARCHITECTURE@PATH` into prefix and path, if the path is absolute."""
    match = re.fullmatch(rf"(|local-dir:|[^@]+@)({_ROOT}.*)", value, re.DOTALL)
    return (match[1], match[2]) if match else None


def redact_value(value: str) -> str:
    """Reduce the absolute path in a model name or a setting to its last component."""
    parts = split_path(value)
    return parts[0] + _get_file_name(parts[1]) if parts else value


def redact_text(text: str, known_paths: Iterable[str]) -> str:
    """Reduce each absolute path in a message to its last component.

    `known_paths` are matched literally, so they may contain spaces, and the path below them is kept.
    """
    for path in sorted(known_paths, key=len, reverse=True):
        if Path(path).name:
            text = re.sub(rf"(?<![\w/.-]){re.escape(path)}(?![\w-])", lambda match: Path(match[0]).name, text)
    for pattern in (_QUOTED_PATH, _UNQUOTED_PATH):
        text = pattern.sub(lambda match: _get_file_name(match[0]), text)
    return text
