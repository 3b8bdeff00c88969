"""Capture, verification and fallback, on the CPU: a recorded list of operators stands in for the CUDA graph."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kdtool.methods.kd import KD
from kdtool.train import cuda_graph, execution
from kdtool.train.step import StateSnapshot
from tests.support import read_student_weights

SETTINGS = ("--no-export", "--device", "cpu", "--epochs", 4, "--set", "train.mixed_precision=false")
FALLBACK_NOTICE = "without a CUDA graph"


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays the same operators on the same memory, and runs no Python code."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler"):
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for func, args, kwargs, result in self.calls:
            for static, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(static, torch.Tensor) and static.data_ptr() != value.data_ptr():
                    static.data.copy_(value)


@pytest.fixture
def emulate_graphs(monkeypatch):
    """Return a function that turns the emulation on, and returns the list of captured graphs."""
    graphs, steps = [], []

    @contextmanager
    def capture_graph(graph, _):
        graphs.append(graph)
        state = StateSnapshot(steps[-1])
        with graph:
            yield
        state.restore_state()  # a real capture executes nothing

    def start_emulation():
        monkeypatch.setattr(
            execution, "should_capture", lambda step: steps.append(step) or step.is_capturable
        )
        monkeypatch.setattr(cuda_graph, "_capture_graph", capture_graph)
        monkeypatch.setattr("kdtool.train.optimizers.Optimizers.allow_capture", lambda _: None)
        cuda = Mock(CUDAGraph=RecordedGraph, stream=nullcontext)
        monkeypatch.setattr(cuda_graph, "torch", Mock(cuda=cuda, allclose=torch.allclose))
        return graphs

    return start_emulation


@pytest.mark.parametrize(
    ("arguments", "replay_counts"),
    [
        (("--recipe", "default"), [10]),
        (("--recipe", "cakd"), [10]),  # a critic, random numbers and a ramp
        (("--recipe", "qat"), [5, 3]),  # two phases
        (("--recipe", "papers/dino", "--teacher", "", "--set", "methods.dino.prototypes=16"), [1, 7]),
    ],
)
def test_replayed_steps_give_the_weights_of_eager_steps(distill, emulate_graphs, arguments, replay_counts):
    distill(*SETTINGS, *arguments, "--out", "eager")
    graphs = emulate_graphs()
    assert FALLBACK_NOTICE not in distill(*SETTINGS, *arguments).stderr
    assert [graph.replay_count for graph in graphs] == replay_counts
    assert read_student_weights("run") == read_student_weights("eager")


@pytest.mark.parametrize("defect", ["frozen value", "failed capture"])
def test_unsafe_step_continues_eagerly_from_the_right_state(distill, emulate_graphs, monkeypatch, defect):
    forward = KD.forward

    def forward_with_defect(self, step):
        if defect == "failed capture" and torch._C._len_torch_dispatch_stack():
            raise RuntimeError("operation not permitted when stream is capturing")
        return {"soft": forward(self, step)["soft"] * abs(sum(step.teacher["logits"][:, 0].tolist()))}

    monkeypatch.setattr(KD, "forward", forward_with_defect)
    distill(*SETTINGS, "--recipe", "kd", "--out", "eager")
    graphs = emulate_graphs()
    assert FALLBACK_NOTICE in distill(*SETTINGS, "--recipe", "kd").stderr
    assert [graph.replay_count for graph in graphs] == [defect == "frozen value"]
    assert read_student_weights("run") == read_student_weights("eager")
