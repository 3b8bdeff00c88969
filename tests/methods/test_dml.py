from kdtool.methods.base import Step
from tests.methods.support import (
    TEACHER_SHAPES,
    assert_loss_close,
    build_method,
    compute_kd_reference,
    create_outputs,
    mean,
)


def test_loss_matches_formula(step):
    peers = [step.peers[0], create_outputs(TEACHER_SHAPES)]
    z = [outputs["logits"].tolist() for outputs in (step.student, *peers)]
    expected = sum(mean(compute_kd_reference(z[i], z[j], 1) for j in range(3) if j != i) for i in range(3))
    assert_loss_close(
        build_method("dml", peers=["student"] * 2)(Step(step.student, {}, peers=peers))["mutual"], expected
    )
