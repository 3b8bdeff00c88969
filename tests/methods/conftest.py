import pytest
import torch

from kdtool.methods.base import Step
from tests.methods.support import CLASS_COUNT, LABELS, STUDENT_SHAPES, TEACHER_SHAPES, create_outputs


@pytest.fixture
def step():
    torch.manual_seed(1)
    return Step(
        create_outputs(STUDENT_SHAPES),
        create_outputs(TEACHER_SHAPES, requires_grad=False),
        torch.eye(CLASS_COUNT)[LABELS],
        [create_outputs(TEACHER_SHAPES)],
        epoch=5,
    )
