"""The state that a run resumes from, in one safetensors file that is replaced atomically."""

import zlib
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from kdtool.models.saving import write_weights_atomically
from kdtool.train.optimizers import Optimizers
from kdtool.utils.errors import InputError, get_first_line

OPTIMIZER_PREFIX = "optimiser/"


class TrainState(BaseModel):
    step: int = 0
    sums: dict[str, float] = {}  # of each loss term over the epoch so far
    seconds: float = 0.0  # likewise
    history: list[dict[str, Any]] = []  # one entry for each finished epoch
    scaler: dict[str, Any] = {}


def _compute_checksum(tensors: dict[str, Tensor], state: str) -> str:
    """Return a CRC-32. safetensors detects a truncated file, but not a changed byte."""
    crc = zlib.crc32(state.encode())
    for key in sorted(tensors):
        crc = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)


def save_checkpoint(path: Path, state: TrainState, module: nn.Module, optimizers: Optimizers) -> None:
    tensors = module.state_dict() | {
        OPTIMIZER_PREFIX + key: value for key, value in optimizers.get_state_tensors().items()
    }
    state.scaler = optimizers.scaler.state_dict()
    with write_weights_atomically(path) as draft:
        copies = {
            key: tensor.contiguous().to("cpu", copy=True) for key, tensor in tensors.items()
        }  # safetensors rejects shared storage
        state_json = state.model_dump_json()
        save_file(copies, draft, {"state": state_json, "crc": _compute_checksum(copies, state_json)})


def load_checkpoint(path: Path, module: nn.Module, optimizers: Optimizers) -> TrainState:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118  (it is no dict)
        if "crc" in metadata and metadata["crc"] != _compute_checksum(tensors, metadata["state"]):
            raise ValueError("its checksum does not match")
        state = TrainState.model_validate_json(metadata["state"])
        optimizer_state = {key: tensors.pop(key) for key in list(tensors) if key.startswith(OPTIMIZER_PREFIX)}
        module.load_state_dict(tensors)
        optimizers.load_state_tensors(
            {key.removeprefix(OPTIMIZER_PREFIX): value for key, value in optimizer_state.items()}
        )
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The checkpoint '{path}' is damaged: {get_first_line(error)}\n"
            "Restore it, or delete that file and resume to train from the start."
        ) from error
    if state.scaler:
        optimizers.scaler.load_state_dict(state.scaler)
    return state
