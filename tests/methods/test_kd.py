import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kdtool.methods.base import Step
from tests.methods.support import (
    CLASS_COUNT,
    assert_loss_close,
    build_method,
    compute_kd_reference,
    get_logits,
    mean,
)


def test_loss_matches_formula(step):
    assert_loss_close(
        build_method("kd", temperature=3)(step)["soft"], compute_kd_reference(*get_logits(step), 3)
    )


def test_standardized_loss_matches_formula(step):
    def standardize_logits(row):
        std = math.sqrt(sum((x - mean(row)) ** 2 for x in row) / (CLASS_COUNT - 1))
        return [(x - mean(row)) / (std + 1e-7) for x in row]

    student, teacher = ([standardize_logits(row) for row in rows] for rows in get_logits(step))
    assert_loss_close(
        build_method("kd", temperature=2, standardise=True)(step)["soft"],
        compute_kd_reference(student, teacher, 2),
    )


@given(st.floats(0.1, 10), st.floats(-10, 10))
def test_standardized_loss_is_invariant_to_scale_and_shift(scale, shift):
    z = torch.tensor([[0.3, -1.0, 2.0, 0.1]])
    loss = build_method("kd", standardise=True)(Step({"logits": z}, {"logits": scale * z + shift}))["soft"]
    assert abs(loss) < 1e-5


def test_pixel_weights_follow_teacher_predictions():
    teacher = torch.tensor([[0.0] + [3.0] * 9, [3.0] + [0.0] * 9]).view(1, 2, 1, 10)
    student, method = torch.zeros_like(teacher, requires_grad=True), build_method("kd")
    method.balance = 0.5
    method(Step({"logits": student}, {"logits": teacher}))["soft"].backward()
    assert (student.grad[0, 0, 0, 0] / student.grad[0, 0, 0, 1]).item() == pytest.approx(-3, rel=0.01)
