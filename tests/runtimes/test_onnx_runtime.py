from pathlib import Path

import numpy as np

from kdtool.runtimes.base import TensorSpec
from kdtool.runtimes.registry import load_runtime
from tests.support import write_third_party_model


def test_runtime_describes_runs_and_profiles_model():
    runtime = load_runtime(Path(write_third_party_model("model.ONNX", ["n", 8, 8, 3])))
    assert runtime.get_input_specs() == [TensorSpec("pixels", np.dtype(np.uint8), (None, 8, 8, 3))]
    assert runtime.get_output_names() == ["scores"]
    inputs = {"pixels": np.full((1, 8, 8, 3), (1, 2, 3), np.uint8)}
    nodes = runtime.profile(inputs, run_count=2)
    assert [node.operator for node in nodes] == ["Cast", "ReduceMean", "MatMul"]
    assert not any(node.is_cpu_fallback for node in nodes)
    assert runtime.run(inputs)[0].tolist() == [[3, 2, 1]]
