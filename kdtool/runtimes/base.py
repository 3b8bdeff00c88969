"""The interface that each inference runtime implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Inputs = Mapping[str, np.ndarray]  # by input name


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # None for a dynamic axis


@dataclass(frozen=True)
class NodeProfile:
    """One node of the graph that the runtime executes, after its optimizations."""

    name: str
    operator: str
    provider: str
    median_ms: float
    is_cpu_fallback: bool  # the requested provider assigned the node to the CPU


class Runtime(ABC):
    """A model that is loaded in an inference runtime. Every method reports a failure as `InputError`."""

    path: Path
    provider: str

    @classmethod
    @abstractmethod
    def resolve_provider(cls, name: str) -> str:
        """Return the runtime's name for the available provider `name`, which is the value of `--provider`."""

    @classmethod
    @abstractmethod
    def load(cls, path: Path, thread_count: int, provider: str) -> "Runtime":
        """Load the model at `path`. Fail if `provider` does not initialize."""

    @abstractmethod
    def get_input_specs(self) -> list[TensorSpec]: ...

    @abstractmethod
    def get_output_names(self) -> list[str]: ...

    @abstractmethod
    def get_properties(self) -> dict[str, str]:
        """Return the key-value metadata that is stored with the model."""

    @abstractmethod
    def run(self, inputs: Inputs) -> list[Any]:
        """Run one inference and return the outputs in the order of `get_output_names`."""

    @abstractmethod
    def profile(self, inputs: Inputs, run_count: int) -> list[NodeProfile]:
        """Time each node over `run_count` inferences."""
