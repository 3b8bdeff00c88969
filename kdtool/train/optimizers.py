"""The optimizers of a run, with their schedules, loss scaling and clipping. No update reads a value on the host."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from kdtool.config import TrainConfig
from kdtool.methods.base import Method, Step
from kdtool.train.model import DistillationModel

CRITIC_RATE = 0.01  # of the student's learning rate

# With its fraction of the learning rate, and whether it decays.
ParameterSpec = tuple[nn.Parameter, float, bool]


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def compute_learning_rate(config: TrainConfig, step: int, step_count: int) -> float:
    warmup_steps = math.ceil(config.warmup * step_count)
    if step < warmup_steps:
        return config.learning_rate * (step + 1) / warmup_steps
    if config.milestones:
        drop_count = sum(step >= milestone * step_count for milestone in config.milestones)
        return config.learning_rate * config.milestone_factor**drop_count
    progress = (step - warmup_steps) / (step_count - warmup_steps)
    return _interpolate_cosine(config.learning_rate, config.final_learning_rate, progress)


def _list_trainable_parameters(model: DistillationModel) -> list[ParameterSpec]:
    config, rates = model.config, dict[nn.Parameter, float]()
    for network in model.iterate_networks():
        if network.pretrained and network.is_transformer:
            rates |= dict.fromkeys(network.backbone.parameters(), config.transformer_rate)
        for classifier in network.adapter.find_heads():
            rates |= dict.fromkeys(classifier.parameters(), model.task.get_head_rate(config))
    return [
        (parameter, rates.get(parameter, 1.0), parameter.ndim > 1 and not name.endswith(("_token", "_embed")))
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    ]


def _list_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Optimizers:
    def __init__(self, model: DistillationModel, step_count: int) -> None:
        self.config, self.step_count, self.device = model.config, step_count, model.device
        self.main = self._create_optimizer(_list_trainable_parameters(model))
        self.critics = {
            method: self._create_optimizer([(p, CRITIC_RATE, p.ndim > 1) for p in method.critic.parameters()])
            for method in model.methods.values()
            if len(method.critic)
        }
        self.all = [self.main, *self.critics.values()]
        self.scaler = torch.GradScaler("cuda", enabled=self.device.autocast_dtype == torch.float16)

        self._groups = [group for optimizer in self.all for group in optimizer.param_groups]
        # The weight decay, then each group's learning rate. Fused GPU kernels read them as float32.
        dtype = torch.float64 if self.device.is_cpu else torch.float32
        self._schedule = torch.zeros(1 + len(self._groups), dtype=dtype, device=self.device.torch_device)
        for group, learning_rate in zip(self._groups, self._schedule[1:], strict=True):
            group["lr"] = learning_rate

    def _create_optimizer(self, specs: list[ParameterSpec]) -> torch.optim.Optimizer:
        config, parameters = self.config, defaultdict(list)
        for parameter, rate, decays in specs:
            parameters[rate, decays].append(parameter)
        # An optimizer takes its weight decay as a Python number, so `_apply_scheduled_decay` applies a changing one.
        constant_decay = config.weight_decay if config.final_weight_decay is None else 0.0
        groups = [
            {"params": group, "rate": rate, "decays": decays, "weight_decay": decays * constant_decay}
            for (rate, decays), group in parameters.items()
        ]
        if config.optimiser == "adamw":
            return torch.optim.AdamW(groups, fused=True)
        optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=config.optimiser == "nesterov", fused=True)
        # The fused kernel leaves these uninitialized if the first step is skipped or lacks a parameter's gradient.
        for parameter in _list_parameters(optimizer):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def allow_capture(self) -> None:
        """Mark the optimizers as capturable. Earlier, PyTorch would warn that no graph is being captured."""
        for group in self._groups:
            group["capturable"] = True

    def update_schedule(self, step: int) -> None:
        config, learning_rate = self.config, compute_learning_rate(self.config, step, self.step_count)
        decay = _interpolate_cosine(
            config.weight_decay, config.final_weight_decay or 0.0, step / self.step_count
        )
        values = [decay, *(group["rate"] * learning_rate for group in self._groups)]
        self._schedule.copy_(self.device.send(torch.tensor(values, dtype=self._schedule.dtype)))

    @torch.no_grad()
    def _apply_scheduled_decay(self, optimizer: torch.optim.Optimizer) -> None:
        if self.config.final_weight_decay is None:
            return
        for group in optimizer.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not (group["decays"] and parameters):
                continue
            if self.config.optimiser == "adamw":
                torch._foreach_mul_(parameters, (1 - group["lr"] * self._schedule[0]).float())
            else:
                penalties = torch._foreach_mul(parameters, self._schedule[0].float())
                torch._foreach_add_([parameter.grad for parameter in parameters], penalties)

    def step_main(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.main)
        if self.config.clip:
            parameters = [
                parameter for parameter in _list_parameters(self.main) if parameter.grad is not None
            ]
            for clipped in parameters if self.config.clip_each_tensor else [parameters]:
                nn.utils.clip_grad_norm_(clipped, self.config.clip)
        self._apply_scheduled_decay(self.main)
        self.scaler.step(self.main)
        self.scaler.update()
        self.main.zero_grad()

    def step_critic(self, method: Method, step: Step) -> Tensor:
        optimizer, parameters = self.critics[method], list(method.critic.requires_grad_(True).parameters())
        try:
            loss = method.critic_loss(step)
            gradients = [gradient.nan_to_num(0, 0, 0) for gradient in torch.autograd.grad(loss, parameters)]
        finally:
            method.critic.requires_grad_(False)
        self.device.average_tensors(gradients)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self._apply_scheduled_decay(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live state, keyed by OPTIMIZER_INDEX/PARAMETER_INDEX/NAME."""
        return {
            f"{optimizer_index}/{parameter_index}/{name}": value
            for optimizer_index, optimizer in enumerate(self.all)
            for parameter_index, parameter in enumerate(_list_parameters(optimizer))
            for name, value in optimizer.state.get(parameter, {}).items()
        }

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Unlike `load_state_dict`, this keeps the learning-rate tensors that `update_schedule` writes to."""
        parameters = list(map(_list_parameters, self.all))
        for key, value in tensors.items():
            optimizer_index, parameter_index, name = key.split("/")
            parameter = parameters[int(optimizer_index)][int(parameter_index)]
            # A file holds tensors contiguously, and fused kernels assume the parameter's memory layout.
            loaded = torch.empty_like(parameter).copy_(value) if value.ndim else value.to(parameter.device)
            self.all[int(optimizer_index)].state[parameter][name] = loaded
