"""Read a state dict from a weights file or a training checkpoint."""

import hashlib
import pickle
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from timm.models import clean_state_dict, load_state_dict

from kdtool.models.source import WEIGHT_SUFFIXES
from kdtool.utils.errors import InputError

# Plain data that training scripts store beside the weights. None of these names is imported or called.
_PLAIN_DATA_GLOBALS = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
    ),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *(f"builtins.{name}" for name in ("dict", "float", "frozenset", "int", "list", "range", "slice")),
    "numpy.dtype",
    "numpy.ndarray",
    "decimal.Decimal",
    "fractions.Fraction",
    "types.SimpleNamespace",
    "uuid.UUID",
]


class _IgnoredValue:
    """Replaces a plain data object during unpickling, so that one from any platform or version loads."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


def _create_dict(*_arguments: Any) -> dict[Any, Any]:
    return {}


def _read_checkpoint(file: Path) -> dict[str, Any]:
    substitutes: list[Any] = [(_IgnoredValue, name) for name in _PLAIN_DATA_GLOBALS]
    substitutes.append((_create_dict, "collections.defaultdict"))
    try:
        with torch.serialization.safe_globals(substitutes):
            return load_state_dict(str(file), weights_only=True)
    except RuntimeError as error:
        rejected = re.search(r"GLOBAL (\S+)", str(error.__cause__))
        if not (isinstance(error.__cause__, pickle.UnpicklingError) and rejected):
            raise
        raise InputError(
            f"Cannot load '{file}': it contains a pickled `{rejected[1]}`, and unpickling that could run code. "
            "Save only the weights: torch.save(model.state_dict(), 'weights.pth')"
        ) from error


def read_weights(file: Path, expected_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the state dict in `file`, without a wrapper's key prefix unless `expected_keys` have it too."""
    checkpoint = _read_checkpoint(file)
    state = clean_state_dict(checkpoint.get("model_state_dict", checkpoint))
    state.pop("n_averaged", None)  # added by torch's AveragedModel
    prefixes = {key.partition(".")[0] for key in state}
    # timm recognizes and converts CLIP weights by the prefix `visual`.
    if len(prefixes) == 1 and prefixes != {"visual"} and not any(key in expected_keys for key in state):
        return {key.partition(".")[2]: tensor for key, tensor in state.items()}
    return state


def compute_weights_digest(location: Path) -> str:
    """Hash a weights file, or all weights files in a model directory."""
    digest = hashlib.sha256()
    for path in sorted(location.iterdir()) if location.is_dir() else [location]:
        if path == location or path.suffix in WEIGHT_SUFFIXES:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:32]
