from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from kdtool.data.image_size import ImageSize
from kdtool.runtimes import benchmark, registry
from kdtool.runtimes.base import NodeProfile, Runtime, TensorSpec
from kdtool.utils.errors import InputError


@dataclass
class FakeRuntime(Runtime):
    """An accelerator that assigns one of three nodes to the CPU."""

    path: Path
    provider: str

    @classmethod
    def resolve_provider(cls, name):
        return name.upper()

    @classmethod
    def load(cls, path, thread_count, provider):
        return cls(path, cls.resolve_provider(provider))

    def get_input_specs(self):
        return [
            TensorSpec("mask", np.dtype(np.int64), (None, 7)),
            TensorSpec("images", np.dtype(np.uint8), (None, None, 48, 3)),
        ]

    def get_output_names(self):
        return []

    def get_properties(self):
        return {}

    def run(self, inputs):
        return []

    def profile(self, inputs, run_count):
        return [
            NodeProfile("resize", "Resize", "CPU", 2.5, is_cpu_fallback=True),
            NodeProfile("stem", "Conv", "NPU", 1.0, is_cpu_fallback=False),
            NodeProfile("head", "Conv", "NPU", 2.0, is_cpu_fallback=False),
        ]


@pytest.fixture
def time_fake_model(monkeypatch):
    for module in (registry, benchmark):
        monkeypatch.setattr(module, "get_runtime_class", lambda suffix: FakeRuntime)
    return lambda size: benchmark.time_files([("model.fake", size)], 1, "npu", 0, memory=False, profile=True)


def test_time_files_uses_only_runtime_interface(time_fake_model):
    (measurement,) = time_fake_model(ImageSize(32, 48))
    assert measurement["shapes"] == {"mask": [1, 7], "images": [1, 32, 48, 3]}
    assert (measurement["provider"], measurement["nodes_on_cpu"], measurement["runs"]) == ("NPU", 1, 15)
    assert measurement["operators"] == [
        {"operator": "Conv", "nodes": 2, "ms": 3.0, "slowest": "head"},
        {"operator": "Resize", "nodes": 1, "ms": 2.5, "slowest": "resize"},
    ]


def test_time_files_rejects_size_that_differs_from_fixed_axis(time_fake_model):
    with pytest.raises(InputError, match="--size 32 cannot change the fixed input size 48x32"):
        time_fake_model(ImageSize(32, 32))
