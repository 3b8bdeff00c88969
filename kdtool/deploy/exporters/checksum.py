"""A checksum in each exported file, which distinguishes it from a file that another tool wrote or modified."""

import hashlib
from pathlib import Path

import onnx

from kdtool.models.onnx_metadata import METADATA_KEY
from kdtool.runtimes.onnx_stats import read_onnx
from kdtool.utils.errors import InputError

CHECKSUM_KEY = "kdtool_sha256"
MAX_PROTOBUF_BYTES = 2**31


def _compute_checksum(model: onnx.ModelProto) -> str:
    return hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()


def add_checksum(model: onnx.ModelProto) -> None:
    """Append the checksum of `model`, which must not have one, to its properties."""
    model.metadata_props.add(key=CHECKSUM_KEY, value=_compute_checksum(model))


def is_own_export(path: Path) -> bool:
    """Whether `path` is an ONNX file as kdtool wrote it. Files from release 0.4 and earlier have no checksum."""
    if not path.is_file() or path.stat().st_size > MAX_PROTOBUF_BYTES:
        return False
    try:
        model = read_onnx(path)
    except InputError:
        return False
    entries = {entry.key: entry for entry in model.metadata_props}
    if CHECKSUM_KEY not in entries:
        return METADATA_KEY in entries
    expected = entries[CHECKSUM_KEY].value
    model.metadata_props.remove(entries[CHECKSUM_KEY])
    return _compute_checksum(model) == expected


def check_replaceable(path: Path) -> None:
    """Raise `InputError` unless `path` is missing, an empty file or an earlier export."""
    is_empty = path.is_file() and not path.stat().st_size
    if path.exists() and not is_empty and not is_own_export(path):
        raise InputError(
            f"'{path}' exists, and kdtool did not write it or another tool has modified it. "
            "Give another --out, or move the file."
        )
