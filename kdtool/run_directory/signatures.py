"""Recognize kdtool's files by name and content, for those that have no digest in the manifest."""

import hashlib
import mmap
import re
from pathlib import Path

from kdtool.run_directory.legacy_model_card import is_unedited_legacy_model_card

_TRAINING_NAME = "(student|control|teacher|teacher-head)"
# A pattern for the path within the run directory, and bytes that kdtool's file contains.
_SIGNATURES = {
    r"summary\.json": b'"classifier"',
    r"details\.json": b'{"validation":"',
    r"recipe\.yaml": b"format: 1",
    r"trained-on\.bin": b"",
    r"metrics(-control|-teacher)?\.jsonl": b'"epoch"',
    r"(student|teacher)/config\.json": b'"kdtool"',
    r"checkpoint/inputs\.json": b"",
    rf"checkpoint/{_TRAINING_NAME}\.safetensors": b'"state"',
    rf"tensorboard/{_TRAINING_NAME}/events\.out\.tfevents\..*": b"brain.Event",
}
_MODEL_FILE = re.compile(r"(student|teacher)/(model\.safetensors|preprocessor_config\.json)")
_REPORT_SIGNATURE = '<meta name="generator" content="kdtool">'
_REPORT_CHECKSUM = re.compile(r'(?<=<meta name="checksum" content=")[0-9a-f]*')


def _contains_bytes(file: Path, signature: bytes) -> bool:
    """An empty file matches: it is an unflushed log, and holds nothing to lose."""
    if not file.stat().st_size:
        return True
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(signature) >= 0


def add_report_checksum(html: str) -> str:
    """Fill the checksum element with the SHA-256 that `html` has when that element is empty."""
    checksum = hashlib.sha256(_REPORT_CHECKSUM.sub("", html, count=1).encode()).hexdigest()
    return _REPORT_CHECKSUM.sub(checksum, html, count=1)


def is_unedited_report(file: Path) -> bool:
    """Reports from release 0.4 and earlier have no checksum, and count as unedited."""
    if not file.is_file():
        return False
    html = file.read_text(encoding="utf-8", errors="replace")
    return not html or (_REPORT_SIGNATURE in html and add_report_checksum(html) == html)


def has_signature(run_path: Path, name: str) -> bool:
    """Return whether the file with the relative path `name` looks like the entry that kdtool writes there."""
    file = run_path / name
    if not file.is_file():
        return False
    if name == "report.html":
        return is_unedited_report(file)
    if name == "student/README.md":
        return is_unedited_legacy_model_card(run_path)
    if match := _MODEL_FILE.fullmatch(name):
        return has_signature(run_path, f"{match[1]}/config.json")
    return any(
        re.fullmatch(pattern, name) and _contains_bytes(file, signature)
        for pattern, signature in _SIGNATURES.items()
    )
