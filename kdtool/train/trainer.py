"""The one training loop. Validation and checkpoints follow wall time, so that short epochs do not pay for them."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from kdtool.data.dataset import Dataset
from kdtool.data.samples import select_subset
from kdtool.evaluation.evaluator import CropCache, evaluate_dataset
from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.hardware.device import configure_cudnn
from kdtool.models.distillation_head import fuse_heads
from kdtool.models.network import Network
from kdtool.run_directory import RunDirectory
from kdtool.tasks.metrics import Metric
from kdtool.train.checkpoint import TrainState, load_checkpoint, save_checkpoint
from kdtool.train.execution import create_step_runner
from kdtool.train.loader import BatchLoader
from kdtool.train.metric_logger import MetricLogger
from kdtool.train.model import DistillationModel
from kdtool.train.step import StepResult, TrainStep
from kdtool.utils.console import logger, track_progress
from kdtool.utils.errors import InputError
from kdtool.utils.interrupts import handle_interrupts

MONITORED_IMAGE_COUNT = 256  # for validation during training; the final score uses the whole split
MAX_TIME_FRACTION = 0.015  # of the training time, for validation and for checkpoints each
MAX_CHECKPOINT_INTERVAL_SECONDS = 300
GPU_STEPS_PER_SYNC = 50  # reading a value makes the host wait for the GPU
LOGGED_EPOCH_COUNT = 20


@dataclass(frozen=True)
class TrainResult:
    network: Network
    metric: Metric | None  # none without validation images
    history: list[dict[str, Any]]


class TimeBudget:
    """Spaces out a periodic job so that it takes at most `MAX_TIME_FRACTION` of the time. The first is due at once."""

    def __init__(self) -> None:
        self._last_end, self._last_duration = time.monotonic(), 0.0

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._last_end

    @property
    def is_due(self) -> bool:
        return self._last_duration <= MAX_TIME_FRACTION * self.elapsed_seconds

    @contextmanager
    def measure_job(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._last_end = time.monotonic()
        self._last_duration = self._last_end - start


class Trainer:
    def __init__(
        self, title: str, model: DistillationModel, loader: BatchLoader, run: RunDirectory, name: str
    ) -> None:
        """`name` is that of the checkpoint and the logs. An existing checkpoint is loaded."""
        self.title, self.model, self.loader, self.device = title, model, loader, model.device
        self.sampler, self.step = loader.sampler, TrainStep(model, loader.sampler)
        self.checkpoint_path = run.get_checkpoint_path(name)
        self.state = TrainState()
        if self.checkpoint_path.exists():
            self.state = load_checkpoint(self.checkpoint_path, model, self.step.optimizers)
        self.metric_logger = MetricLogger(run, name) if self.device.rank == 0 else None  # only rank 0 writes
        dataset = loader.data.dataset
        self._monitored = replace(
            dataset,
            train=select_subset(dataset.train, 4 * MONITORED_IMAGE_COUNT),
            val=select_subset(dataset.val, MONITORED_IMAGE_COUNT),
        )
        self._crop_cache: CropCache = {}
        self._validation_budget, self._checkpoint_budget = TimeBudget(), TimeBudget()

    def _create_divergence_error(self) -> InputError:
        return InputError(
            f"Training diverged by step {self.state.step}: the loss or the weights are no longer finite. The last "
            "good checkpoint is kept. Start again with a lower train.learning_rate or lower method weights."
        )

    def _finish_epoch(self) -> None:
        state = self.state
        means = {name: total / self.sampler.steps_per_epoch for name, total in state.sums.items()}
        metrics = {"epoch": len(state.history) + 1, **means, "seconds": round(state.seconds, 4)}
        problems = [
            method.diagnose({key.removeprefix(f"{name}."): mean for key, mean in means.items()})
            for name, method in self.model.methods.items()
        ]
        state.history.append(
            metrics | ({"problem": " ".join(filter(None, problems))} if any(problems) else {})
        )
        state.sums, state.seconds = {}, 0.0

    def _record_results(self, results: list[StepResult], start_time: float) -> None:
        """Read the losses of the steps since `start_time`, which waits for the device, and add them to the state."""
        state, device_values = self.state, torch.cat([result.values for result in results])
        self.device.average_tensors([device_values])
        rows = device_values.cpu().split([len(result.names) for result in results])
        step_seconds, finite_count = (time.monotonic() - start_time) / len(results), 0
        for result, row in zip(results, rows, strict=True):
            finite_count += bool(row[result.names.index("loss")].isfinite())
            for name, value in zip(result.names, row.nan_to_num(0, 0, 0).tolist(), strict=True):
                state.sums[name] = state.sums.get(name, 0.0) + value
            state.step, state.seconds = state.step + 1, state.seconds + step_seconds
            if state.step % self.sampler.steps_per_epoch == 0:
                self._finish_epoch()
        # Under float16 an occasional overflow is routine, and the scaler skips that step.
        if finite_count < (len(results) // 2 if self.step.optimizers.scaler.is_enabled() else len(results)):
            raise self._create_divergence_error()

    def _evaluate_network(self, network: Network, dataset: Dataset, is_periodic: bool = False) -> Metric:
        predictor = TorchPredictor(network, self.device)
        return evaluate_dataset(
            predictor, dataset, self.device, self._crop_cache if is_periodic else None, monitoring=is_periodic
        )

    def _validate_student(self) -> None:
        with self._validation_budget.measure_job(), configure_cudnn(benchmark=False, allow_tf32=False):
            if self._monitored.val:
                self.device.broadcast_tensors(self.model.buffers())
                metric = self._evaluate_network(
                    self.model.get_final_network(), self._monitored, is_periodic=True
                )
                self.state.history[-1] |= {"accuracy": metric.accuracy, "images": len(self._monitored.val)}
                self.model.train()

    def _save_state(self) -> None:
        with self._checkpoint_budget.measure_job():
            tensors = [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]
            if not torch.stack(torch._foreach_norm(tensors, 1)).isfinite().all():
                raise self._create_divergence_error()
            if self.metric_logger:
                save_checkpoint(self.checkpoint_path, self.state, self.model, self.step.optimizers)
                self.metric_logger.write_history(self.state.history)

    def _log_epochs(self, first_index: int) -> None:
        epoch_count = self.model.config.epochs
        for metrics in self.state.history[first_index:]:
            if metrics["epoch"] % max(1, epoch_count // LOGGED_EPOCH_COUNT) == 0:
                score = (
                    f", accuracy {metrics['accuracy']:.1f}% on {metrics['images']}"
                    if "accuracy" in metrics
                    else ""
                )
                logger.info(
                    f"{self.title}, epoch {metrics['epoch']}/{epoch_count}: loss {metrics['loss']:.3f}{score}"
                )
                if "problem" in metrics:
                    logger.info(metrics["problem"])

    def _run_steps(self) -> None:
        sampler, state, device = self.sampler, self.state, self.device
        steps_per_sync = 1 if device.is_cpu else GPU_STEPS_PER_SYNC
        validation_is_due = checkpoint_is_due = (
            True  # from the last sync, at which all processes agreed on them
        )
        results: list[StepResult] = []
        with (
            create_step_runner(self.step, self.loader) as run_step,
            handle_interrupts() as stop_event,
            track_progress(self.title, sampler.step_count, state.step) as advance,
        ):
            start_time = time.monotonic()
            for index, batch in enumerate(self.loader.iterate_batches(state.step), state.step):
                results.append(run_step(index, batch))
                ends_epoch, is_last = (
                    (index + 1) % sampler.steps_per_epoch == 0,
                    index + 1 == sampler.step_count,
                )
                validate = is_last or (ends_epoch and validation_is_due)
                save = is_last or (ends_epoch and checkpoint_is_due)
                stops_alone = device.world_size == 1 and stop_event.is_set()
                if not (validate or save or stops_alone or len(results) >= steps_per_sync):
                    continue

                epoch_count = len(state.history)
                self._record_results(results, start_time)
                advance(len(results))
                flags = (
                    stop_event.is_set(),
                    self._checkpoint_budget.elapsed_seconds > MAX_CHECKPOINT_INTERVAL_SECONDS,
                )
                stop, checkpoint_is_overdue = map(any, zip(*device.gather(flags), strict=True))
                if validate:
                    self._validate_student()
                self._log_epochs(epoch_count)
                if save or stop or checkpoint_is_overdue:
                    self._save_state()
                if stop:
                    raise KeyboardInterrupt
                validation_is_due, checkpoint_is_due = device.gather(
                    (self._validation_budget.is_due, self._checkpoint_budget.is_due)
                )[0]
                results, start_time = [], time.monotonic()
            if any(device.gather(stop_event.is_set())):  # during the last validation or checkpoint
                raise KeyboardInterrupt

    def fit(self) -> TrainResult:
        """Train to the last step, and evaluate the final network on the whole validation split."""
        if self.sampler.passes_per_epoch > 1:
            logger.info(
                f"{self.title}: few images, so each epoch makes {self.sampler.passes_per_epoch} passes over them."
            )
        with closing(self.metric_logger) if self.metric_logger else nullcontext():
            if self.state.step < self.sampler.step_count:
                self.loader.prepare_inputs()
                self._run_steps()
            elif self.metric_logger:  # a kill may have come between the last checkpoint and its log
                self.metric_logger.write_history(self.state.history)
        self.device.broadcast_tensors(self.model.buffers())
        network, dataset = self.model.get_final_network().eval(), self.loader.data.dataset
        fuse_heads(network)
        return TrainResult(
            network, self._evaluate_network(network, dataset) if dataset.val else None, self.state.history
        )
