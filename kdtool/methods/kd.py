"""Soft targets (Hinton et al., 2015), optionally on standardized logits (Sun et al., 2024)."""

from pydantic import PositiveFloat
from torch import Tensor

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Step
from kdtool.methods.functional import compute_kd_loss, pixel_weights, pool_to_common_grid


def standardize_logits(logits: Tensor) -> Tensor:
    return (logits - logits.mean(1, keepdim=True)) / (logits.std(1, keepdim=True) + 1e-7)


class KD(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 4.0  # higher gives unlikely classes more weight
        standardise: bool = False  # frees the student from matching the scale of the teacher's logits

    capturable = True
    segments = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.balance = setup.pixel_balance

    def forward(self, step: Step) -> Losses:
        student, teacher = pool_to_common_grid(step.student["logits"], step.teacher["logits"])
        if self.config.standardise:
            student, teacher = standardize_logits(student), standardize_logits(teacher)
        # By the teacher's predictions, which unlabelled images have too.
        weights = pixel_weights(teacher.argmax(1), self.balance) if self.balance else None
        return {"soft": compute_kd_loss(student, teacher, self.config.temperature, weights)}
