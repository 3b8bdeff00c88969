"""DeiT (Touvron et al., 2021): a second head learns from the teacher while the first learns the labels."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat

from kdtool.methods.base import Losses, Method, MethodConfig, Step
from kdtool.methods.functional import compute_kd_loss


class DeiT(Method):
    class Config(MethodConfig):
        weight: NonNegativeFloat = 0.5  # the paper's alpha; it goes with a label weight of 1 - alpha
        soft: bool = False
        temperature: PositiveFloat = 3.0
        per_class: bool = False  # divide the soft term by the class count, as the authors' code does

    capturable = True
    taps = frozenset({"distillation_logits"})

    def forward(self, step: Step) -> Losses:
        student, teacher = step.student["distillation_logits"], step.teacher["logits"]
        if not self.config.soft:
            return {"hard": F.cross_entropy(student, teacher.argmax(1))}
        divisor = teacher.shape[1] if self.config.per_class else 1
        return {"soft": compute_kd_loss(student, teacher, self.config.temperature) / divisor}
