"""ONNX Runtime. No other module creates an inference session."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime as ort

from kdtool.runtimes.base import Inputs, NodeProfile, Runtime, TensorSpec
from kdtool.utils.errors import InputError, format_list, get_first_line, suggest_name

_CPU_PROVIDER = "CPUExecutionProvider"
_KERNEL_EVENT_SUFFIX = "_kernel_time"
_DTYPE_NAMES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def _create_session(path: Path, thread_count: int, provider: str, profile_prefix: Path | None = None) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # errors are raised as exceptions
    if profile_prefix:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_prefix)
    try:
        session = ort.InferenceSession(str(path), options, [provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise InputError(f"ONNX Runtime cannot load '{path}': {get_first_line(error)}") from error
    if session.get_providers()[0] != provider:
        raise InputError(
            f"{provider} failed to initialize, so inference would fall back to the CPU. Check its libraries."
        )
    return session


def _create_tensor_spec(tensor: Any) -> TensorSpec:
    try:
        dtype = np.dtype(
            _DTYPE_NAMES.get(tensor.type) or tensor.type.removeprefix("tensor(").removesuffix(")")
        )
    except TypeError:
        raise InputError(f"Model input '{tensor.name}' has the unsupported type {tensor.type}.") from None
    shape = tuple(length if isinstance(length, int) and length > 0 else None for length in tensor.shape)
    return TensorSpec(tensor.name, dtype, shape)


@dataclass
class OnnxRuntime(Runtime):
    path: Path
    thread_count: int
    provider: str
    session: Any

    @classmethod
    def resolve_provider(cls, name: str) -> str:
        """Accept a short name, such as `cuda` for `CUDAExecutionProvider`."""
        available = ort.get_available_providers()
        for provider in available:
            if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
                return provider
        raise InputError(
            f"This onnxruntime has no provider '{name}'.{suggest_name(name, available)} "
            f"Available providers: {format_list(available)}."
        )

    @classmethod
    def load(cls, path: Path, thread_count: int, provider: str) -> "OnnxRuntime":
        provider = cls.resolve_provider(provider)
        return cls(path, thread_count, provider, _create_session(path, thread_count, provider))

    def get_input_specs(self) -> list[TensorSpec]:
        return [_create_tensor_spec(tensor) for tensor in self.session.get_inputs()]

    def get_output_names(self) -> list[str]:
        return [tensor.name for tensor in self.session.get_outputs()]

    def get_properties(self) -> dict[str, str]:
        return self.session.get_modelmeta().custom_metadata_map

    def run(self, inputs: Inputs) -> list[Any]:
        try:
            return self.session.run(None, inputs)
        except Exception as error:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in inputs.items())
            raise InputError(
                f"Inference of '{self.path}' failed on input {shapes}: {get_first_line(error)}"
            ) from error

    def profile(self, inputs: Inputs, run_count: int) -> list[NodeProfile]:
        with TemporaryDirectory() as directory:
            # Profiling can only be enabled when a session is created.
            self.session = None
            self.session = _create_session(
                self.path, self.thread_count, self.provider, Path(directory, "profile")
            )
            for _ in range(run_count):
                self.run(inputs)
            events = json.loads(Path(self.session.end_profiling()).read_bytes())
        durations_us: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        for event in events:
            if event["cat"] == "Node" and event["name"].endswith(_KERNEL_EVENT_SUFFIX):
                name = event["name"].removesuffix(_KERNEL_EVENT_SUFFIX)
                durations_us[name, event["args"]["op_name"], event["args"]["provider"]].append(event["dur"])
        return [
            NodeProfile(
                name,
                operator,
                provider,
                median_ms=median(durations) / 1000,
                is_cpu_fallback=provider == _CPU_PROVIDER and self.provider != _CPU_PROVIDER,
            )
            for (name, operator, provider), durations in durations_us.items()
        ]
