"""Replay the training step as a CUDA graph, after verifying one replay against an eager step."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress

import torch

from kdtool.train.model import Batch
from kdtool.train.step import StateSnapshot, StepResult, TrainStep
from kdtool.utils.console import logger
from kdtool.utils.errors import get_first_line

WARMUP_STEPS = 2  # eager steps in each phase, in which optimizers and libraries allocate their state
LOSS_TOLERANCE = 0.02
UPDATE_TOLERANCE = 0.25  # of the eager update's norm: kernels with atomic additions are not deterministic

_failed_graphs: list[torch.cuda.CUDAGraph] = []  # the pinned-memory allocator may still refer to them


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Like `torch.cuda.graph`, but eager execution still works after a failed capture."""
    device_index, pool = torch.cuda.current_device(), torch.cuda.graph_pool_handle()
    generator = torch.cuda.default_generators[device_index]
    generator_state, debug_mode = generator.clone_state(), torch.cuda.get_sync_debug_mode()
    try:
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream),
            warnings.catch_warnings(action="ignore"),
        ):
            # A host read then raises before it invalidates the capture.
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
    except Exception:
        # An invalidated capture leaves the generator and the allocator in capture mode.
        generator.graphsafe_set_state(generator_state)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device_index, pool)
        _failed_graphs.append(graph)
        raise


class GraphedStep:
    """Falls back to eager execution for the rest of the run if capture fails or the replay differs."""

    def __init__(self, step: TrainStep) -> None:
        self.step, self._stream = step, torch.cuda.Stream()
        self._phase: Hashable = None
        self._warmup_batches: list[Batch] = []
        self._captured: tuple[torch.cuda.CUDAGraph, Batch, StepResult] | None = None
        self._has_failed = False

    def _run_on_capture_stream(self, batch: Batch) -> StepResult:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self.step(batch)
        torch.cuda.synchronize()
        return result

    def _replay_graph(self, batch: Batch) -> StepResult:
        assert self._captured
        graph, inputs, result = self._captured
        for static, tensor in zip(inputs.list_tensors(), batch.list_tensors(), strict=True):
            static.copy_(tensor)
        graph.replay()
        return StepResult(result.names, result.values.clone())

    def _capture_and_verify(self, step_index: int, batch: Batch) -> StepResult:
        """The graph is captured on an earlier batch, so a value that the capture froze makes the replay differ."""
        initial_state = StateSnapshot(self.step)
        expected = self._run_on_capture_stream(batch)
        expected_state = StateSnapshot(self.step)
        initial_state.restore_state()
        try:
            graph, inputs = torch.cuda.CUDAGraph(), self._warmup_batches.pop()
            self.step.optimizers.allow_capture()
            with _capture_graph(graph, self._stream):
                self._captured = graph, inputs, self.step(inputs)
            self.step.begin_step(step_index)
            actual = self._replay_graph(batch)
            errors = StateSnapshot(self.step).measure_distances(expected_state)
            updates = initial_state.measure_distances(expected_state)
            losses_match = torch.allclose(
                actual.values, expected.values, LOSS_TOLERANCE, 1e-3, equal_nan=True
            )
            if losses_match and all(
                error <= UPDATE_TOLERANCE * update for error, update in zip(errors, updates, strict=True)
            ):
                return actual
            cause = "its replay differs from an eager step"
        except Exception as error:  # each library reports an unsupported operation in its own way
            cause = get_first_line(error)
        logger.info(f"The step runs eagerly, without a CUDA graph: {cause}")
        self._has_failed, self._captured = True, None
        expected_state.restore_state()
        return expected

    def __call__(self, step_index: int, batch: Batch) -> StepResult:
        phase = self.step.begin_step(step_index)
        if self._has_failed:
            return self.step(batch)
        if phase != self._phase:
            self._phase, self._captured, self._warmup_batches = phase, None, []
        if self._captured:
            return self._replay_graph(batch)
        if len(self._warmup_batches) < WARMUP_STEPS:
            self._warmup_batches.append(batch.clone())
            return self._run_on_capture_stream(batch)
        return self._capture_and_verify(step_index, batch)
