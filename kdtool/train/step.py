"""One training step. With capturable methods it uses only device tensors, so it can be compiled and captured."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kdtool.methods.base import Losses, Step
from kdtool.train.model import Batch, DistillationModel, Progress
from kdtool.train.optimizers import Optimizers
from kdtool.train.sampler import BatchSampler


class StepResult(NamedTuple):
    names: tuple[str, ...]
    values: Tensor  # of each loss term, on the device


class TrainStep:
    def __init__(self, model: DistillationModel, sampler: BatchSampler) -> None:
        self.model, self.device, self.sampler = model, model.device, sampler
        self.optimizers = Optimizers(model, sampler.step_count)
        self.forward: Callable[[Batch, Progress], tuple[Losses, dict[str, Step]]] = model
        self._position = torch.zeros(2, device=self.device.torch_device)
        self.progress = Progress(*self._position)

    @property
    def is_capturable(self) -> bool:
        return all(method.capturable for method in self.model.methods.values())

    def distribute_model(self) -> None:
        """Average the gradients over the processes."""
        self.forward = nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)

    def begin_step(self, step: int) -> Hashable:
        """Do the host's part of `step`: set the schedule and the seed. Return the methods' phases."""
        progress, sampler = self.progress, self.sampler
        progress.fraction, progress.epoch = (step + 1) / sampler.step_count, step // sampler.steps_per_epoch
        self._position.copy_(self.device.send(torch.tensor([progress.fraction, progress.epoch])))
        self.optimizers.update_schedule(step)
        self.device.set_seed(sampler.seed, step)
        return tuple(
            method.select_phase(progress.fraction, progress.epoch) for method in self.model.methods.values()
        )

    def __call__(self, batch: Batch) -> StepResult:
        methods = self.model.methods
        losses, critic_inputs = self.forward(batch, self.progress)
        self.optimizers.step_main(losses["loss"])
        for name, step in critic_inputs.items():
            losses[f"{name}._critic"] = self.optimizers.step_critic(methods[name], step)
        for method in methods.values():
            method.after_step(self.model.student, self.progress.get_values(method)[0])
            self.device.average_tensors(method.buffers(recurse=False))
        return StepResult(tuple(losses), torch.stack([loss.detach() for loss in losses.values()]))


class StateSnapshot:
    """A copy of everything that a step changes."""

    def __init__(self, step: TrainStep) -> None:
        self.optimizers, model = step.optimizers, step.model
        # Parameters, buffers and optimizer state, which differ in scale.
        self._live: list[list[Tensor]] = [
            [*model.parameters()],
            [*model.buffers()],
            [*self.optimizers.get_state_tensors().values()],
        ]
        self.groups = [[tensor.detach().clone() for tensor in group] for group in self._live]
        self._scaler_state = self.optimizers.scaler.state_dict()

    @torch.no_grad()
    def restore_state(self) -> None:
        """Copy in place, since a CUDA graph refers to the tensors by address."""
        for live_group, saved_group in zip(self._live, self.groups, strict=True):
            for live, saved in zip(live_group, saved_group, strict=True):
                live.copy_(saved)
        self.optimizers.scaler.load_state_dict(self._scaler_state)
        if self._scaler_state:  # a step that failed midway has marked its gradients as unscaled
            self.optimizers.scaler._per_optimizer_states.clear()
        for optimizer in self.optimizers.all:
            optimizer.zero_grad()

    def measure_distances(self, other: "StateSnapshot") -> list[float]:
        """Return the Euclidean distance for each group of tensors."""
        return [
            float(sum((a.float() - b.float()).square().sum() for a, b in zip(own, others, strict=True)))
            ** 0.5
            for own, others in zip(self.groups, other.groups, strict=True)
        ]
