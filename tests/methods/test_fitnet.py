import pytest

from kdtool.methods.base import Step
from tests.methods.support import assert_loss_close, build_method, downsample_features, mse


@pytest.mark.parametrize("has_negative_hint", [False, True])
def test_loss_matches_formula(step, has_negative_hint):
    hint = step.teacher["stage3"] if has_negative_hint else step.teacher["stage3"].abs()
    method = build_method("fitnet")
    regressed = method.regress(downsample_features(step.student["stage3"]))
    expected = mse((regressed if has_negative_hint else regressed.clamp(min=0)).tolist(), hint.tolist())
    assert_loss_close(method(Step(step.student, {"stage3": hint}))["hint"], expected)
