"""Everything that trains, as one module: the student and the methods. A batch goes in, named losses come out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kdtool.config import TrainConfig
from kdtool.hardware.device import Device
from kdtool.methods.base import Losses, Method, Step
from kdtool.models.network import ModelOutputs, Network
from kdtool.tasks import get_model_task
from kdtool.tasks.training import get_training_task


@dataclass(frozen=True)
class Batch:
    images: list[Tensor]  # for the student, one tensor for each size; peers see the first
    teacher: ModelOutputs
    targets: Tensor | None

    def list_tensors(self) -> list[Tensor]:
        return [*self.images, *self.teacher.values(), *([] if self.targets is None else [self.targets])]

    def clone(self) -> "Batch":
        teacher = {name: signal.clone() for name, signal in self.teacher.items()}
        targets = None if self.targets is None else self.targets.clone()
        return Batch([pixels.clone() for pixels in self.images], teacher, targets)


@dataclass
class Progress:
    """The position in the run: as device scalars for capturable methods, and as Python numbers for the others."""

    device_fraction: Tensor
    device_epoch: Tensor
    fraction: float = 0.0
    epoch: int = 0

    def get_values(self, method: Method) -> tuple[Any, Any]:
        return (self.device_fraction, self.device_epoch) if method.capturable else (self.fraction, self.epoch)


def _detach_signals(signals: ModelOutputs) -> ModelOutputs:
    return {name: signal.detach() for name, signal in signals.items()}


class DistillationModel(nn.Module):
    def __init__(
        self, student: Network, methods: Mapping[str, Method], config: TrainConfig, device: Device
    ) -> None:
        super().__init__()
        self.student, self.config, self.device = student, config, device
        self.task, self.student_shapes = (
            get_training_task(get_model_task(student.metadata).name),
            student.get_shapes(),
        )
        # `extras` is a checkpoint key.
        self.methods, self.extras = (
            dict(methods),
            nn.ModuleList(methods.values()),
        )
        self.teacher_weight = 1.0  # multiplies the losses of the methods that read the teacher
        self.taps = tuple(sorted({tap for method in methods.values() for tap in method.taps}))
        self.needs = {name for method in methods.values() for name in method.needs}
        self.views = next((method.views for method in methods.values() if method.views), None)
        self.is_quantized = student.metadata.precision == "int8"
        for method in methods.values():
            method.critic.requires_grad_(False)  # except during its own update
        self._student_autocast = self._should_autocast(student)
        self._peer_autocast = {
            name: list(map(self._should_autocast, method.peers)) for name, method in methods.items()
        }
        self.to(device.torch_device)

    def _should_autocast(self, network: nn.Module) -> bool:
        """Half precision is too coarse for simulated INT8, and on a CPU it can slow a CNN down."""
        is_faster = not self.device.is_cpu or getattr(network, "is_transformer", False)
        return self.device.autocast_dtype is not None and is_faster and not self.is_quantized

    def iterate_networks(self) -> Iterator[Network]:
        return (module for module in self.modules() if isinstance(module, Network))

    @contextmanager
    def register_hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for network in self.iterate_networks():
                stack.enter_context(network.register_hooks(self.taps))
            yield

    def get_final_network(self) -> Network:
        """Return the network that is evaluated and exported."""
        network = self.student
        for method in self.methods.values():
            network = method.product(network)
        return network

    def _run_network(self, network: nn.Module, images: list[Tensor], autocast: bool) -> ModelOutputs:
        with self.device.autocast() if autocast else nullcontext():
            parts = [network(pixels, self.taps) for pixels in images]
        if len(parts) == 1:
            return {name: signal.float() for name, signal in parts[0].items()}
        return {name: torch.cat([part[name] for part in parts]).float() for name in parts[0]}

    def _run_student(
        self, images: list[Tensor], methods: Sequence[Method], progress: Progress
    ) -> ModelOutputs:
        """Run the student inside the contexts of `methods`. `torch.compile` traces this, but not an `ExitStack`."""
        if not methods:
            return self._run_network(self.student, images, self._student_autocast)
        with methods[0].around_student(progress.get_values(methods[0])[0]):
            return self._run_student(images, methods[1:], progress)

    def _compute_label_loss(self, signals: ModelOutputs, targets: Tensor) -> Tensor:
        return self.config.label_weight * self.task.compute_label_loss(
            signals["logits"], targets, self.config
        )

    def forward(self, batch: Batch, progress: Progress) -> tuple[Losses, dict[str, Step]]:
        """Return the losses, and the detached inputs of each method that has a critic."""
        images, methods = batch.images, list(self.methods.values())
        for method in methods:
            images = [method.perturb(pixels) for pixels in images]
        student = self._run_student(images, methods, progress)
        for method in methods:
            student = method.amend(student)
        losses = {} if batch.targets is None else {"label": self._compute_label_loss(student, batch.targets)}

        critic_inputs = {}
        for name, method in self.methods.items():
            peers = [
                self._run_network(peer, batch.images[:1], autocast)
                for peer, autocast in zip(method.peers, self._peer_autocast[name], strict=True)
            ]
            step = Step(student, batch.teacher, batch.targets, peers, *progress.get_values(method))
            if len(method.critic):
                critic_inputs[name] = replace(
                    step, student=_detach_signals(student), peers=list(map(_detach_signals, peers))
                )
            weight = method.config.weight * (self.teacher_weight if method.needs else 1)
            for term, loss in method(step).items():
                losses[f"{name}.{term}"] = loss if term.startswith("_") else weight * loss
            if batch.targets is not None:
                for number, peer in enumerate(peers, 1):
                    losses[f"{name}.peer{number}_label"] = self._compute_label_loss(peer, batch.targets)
        trained_terms = [loss for name, loss in losses.items() if not name.rpartition(".")[2].startswith("_")]
        return {**losses, "loss": torch.stack(trained_terms).sum()}, critic_inputs
