import pytest

from kdtool.config import TrainConfig
from kdtool.train.optimizers import compute_learning_rate


def test_schedules():
    cosine = TrainConfig(learning_rate=1, warmup=0.2, final_learning_rate=0.2)
    assert [compute_learning_rate(cosine, step, 10) for step in (0, 1, 2, 6)] == pytest.approx(
        [0.5, 1, 1, 0.6]
    )
    stepped = TrainConfig(learning_rate=1, warmup=0, milestones=[0.3, 0.6])
    assert [compute_learning_rate(stepped, step, 10) for step in (2, 3, 9)] == pytest.approx([1, 0.1, 0.01])
