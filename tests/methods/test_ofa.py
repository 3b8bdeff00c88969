import math

import pytest

from kdtool.models.features import STAGES
from tests.methods.support import CLASS_COUNT, LABELS, assert_loss_close, build_method, mean, softmax


@pytest.mark.parametrize("is_transformer", [False, True])
def test_loss_matches_formula(step, is_transformer):
    def compute_expected_loss(z):
        rows = zip(z.tolist(), step.teacher["logits"].tolist(), LABELS, strict=True)
        return mean(
            -sum(
                ((softmax(z_t)[k] + (k == y)) ** 1.5 - (k == y)) * math.log(softmax(z_s)[k])
                for k in range(CLASS_COUNT)
            )
            for z_s, z_t, y in rows
        )

    method = build_method("ofa", is_transformer=is_transformer, exponent=1.5)
    losses = method(step)
    assert_loss_close(losses["logits"], compute_expected_loss(step.student["logits"]))
    assert_loss_close(
        losses["exits"],
        sum(compute_expected_loss(method.exits[stage](step.student[stage])) for stage in STAGES),
    )
