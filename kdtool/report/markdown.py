"""Render a command's output as Markdown, and append it to a pull request comment or a CI job summary."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.table import Table

from kdtool.results import Result
from kdtool.utils.console import escape_control_characters
from kdtool.utils.errors import InputError
from kdtool.utils.files import check_writable

MARKER = "<!-- kdtool -->"  # precedes each appended result
MAX_INSPECTED_BYTES = 2**20

_MARKDOWN_SUFFIXES = {".md", ".markdown", ".mdx", ".log"}
_DATA_SUFFIXES = {
    ".bin", ".csv", ".html", ".jpeg", ".jpg", ".json", ".jsonl", ".onnx", ".png", ".pt", ".pth", ".py",
    ".safetensors", ".tar", ".toml", ".tsv", ".yaml", ".yml",
}  # fmt: skip
# The marker, or the delimiter row of a table that an earlier release appended.
_OWN_OUTPUT = re.compile(rf"^({MARKER}|\| --- \|( ---:? \|)* ---: \|)\r?$", re.MULTILINE)
# Text files that conventionally have no suffix.
_RESERVED_NAME = re.compile(
    r"\..*|(make|docker|container|jenkins|just|pip)file|licen[cs]e|copying|classes|labels"
)
_STRUCTURED_TEXT = re.compile(
    r"#!"  # script
    r"|\s*[{\[]\s*[\"{]"  # JSON
    r"|(?P<field>[^\s,;|#]+)(?P<delimiter>[,;\t])\S.*\n[^\n,;|]+(?P=delimiter)\S"  # CSV
    r"|(#.*\n|\s*\n)*(format|methods|seed|data|teacher|student|views|augment|train|cache)(\.[\w.]+)?:"  # recipe
)


def escape_markdown(value: object) -> str:
    """Escape `value`, so that it renders as no markup, table cell, link, mention or emoji code."""
    text = escape_control_characters(str(value)).replace("\n", " ")
    text = re.sub(r"[\\`*_\[\]<>|#~$&!@]|:(?=\S)", lambda match: f"\\{match[0]}", text)
    return text.replace("@", "@\u200b")


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_table(table: Table) -> str:
    rows = zip(*([column.header, *column.cells] for column in table.columns), strict=True)
    header, *body = (_format_row(map(escape_markdown, row)) for row in rows)
    delimiter_row = _format_row("---:" if column.justify == "right" else "---" for column in table.columns)
    return "\n".join([header, delimiter_row, *body])


def render_markdown(renderables: Sequence[object], result: Result) -> str:
    blocks = [MARKER, *(f"**Gate missed:** {escape_markdown(message)}" for message in result.missed)]
    for item in (*renderables, *result.notes):
        blocks.append(_format_table(item) if isinstance(item, Table) else escape_markdown(item))
    return "".join(f"{block}\n\n" for block in blocks)


def _is_appendable(path: Path) -> bool:
    """Return whether `path` is new, a Markdown file, a CI job summary, or earlier output of `append_markdown`."""
    suffix = path.suffix.lower()
    if suffix in _DATA_SUFFIXES:
        return False
    if not path.is_file():  # a new file, a pipe or a device
        return True
    with path.open("rb") as stream:
        text = stream.read(MAX_INSPECTED_BYTES).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        return False
    is_job_summary = "summary" in path.name.lower() or str(path) == os.environ.get("GITHUB_STEP_SUMMARY")
    if not text.strip() or is_job_summary or suffix in _MARKDOWN_SUFFIXES or _OWN_OUTPUT.search(text):
        return True
    return not (suffix or _RESERVED_NAME.fullmatch(path.name.lower()) or _STRUCTURED_TEXT.match(text))


def check_markdown_path(path: Path) -> None:
    """Raise `InputError` if Markdown cannot be appended to `path`, or would corrupt it."""
    if path.is_dir() or not path.exists():
        check_writable(path)
    elif not os.access(path, os.W_OK):
        raise InputError(f"Cannot write '{path}': permission denied.")
    if not _is_appendable(path):
        raise InputError(
            f"--markdown '{path}' is not a Markdown file, and appending to it would corrupt it. "
            "Specify a .md file, or the CI job's summary file."
        )


def append_markdown(path: Path, markdown: str) -> None:
    check_markdown_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    separator = "\n" if path.is_file() and path.stat().st_size else ""  # the file may end within a line
    with path.open("a", encoding="utf-8") as stream:
        stream.write(separator + markdown)
