"""DIST (Huang et al., 2022): match how probabilities correlate, not their values."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from kdtool.methods.base import Losses, Method, MethodConfig, Step


def _compute_pearson_distance(a: Tensor, b: Tensor, dim: int) -> Tensor:
    a, b = a - a.mean(dim, keepdim=True), b - b.mean(dim, keepdim=True)
    return 1 - ((a * b).sum(dim) / (a.norm(dim=dim) * b.norm(dim=dim) + 1e-8)).mean()


class DIST(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 1.0
        inter_weight: NonNegativeFloat = 2.0  # across the classes, for each image
        intra_weight: NonNegativeFloat = 2.0  # across the batch, for each class

    capturable = True

    def forward(self, step: Step) -> Losses:
        temperature = self.config.temperature
        student, teacher = (
            (step.student["logits"] / temperature).softmax(1),
            (step.teacher["logits"] / temperature).softmax(1),
        )
        return {
            "inter": self.config.inter_weight
            * temperature**2
            * _compute_pearson_distance(student, teacher, 1),
            "intra": self.config.intra_weight
            * temperature**2
            * _compute_pearson_distance(student, teacher, 0),
        }
