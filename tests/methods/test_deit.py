import math

from tests.methods.support import (
    CLASS_COUNT,
    assert_loss_close,
    build_method,
    compute_kd_reference,
    has_gradient,
    mean,
    softmax,
)


def test_losses_match_formulas(step):
    student, teacher = step.student["distillation_logits"].tolist(), step.teacher["logits"].tolist()
    hard_loss = mean(
        -math.log(softmax(z_s)[z_t.index(max(z_t))]) for z_s, z_t in zip(student, teacher, strict=True)
    )
    assert_loss_close(build_method("deit")(step)["hard"], hard_loss)
    assert_loss_close(
        build_method("deit", soft=True)(step)["soft"], compute_kd_reference(student, teacher, 3)
    )
    assert_loss_close(
        build_method("deit", soft=True, per_class=True)(step)["soft"],
        compute_kd_reference(student, teacher, 3) / CLASS_COUNT,
    )
    assert not has_gradient(build_method("deit")(step)["hard"], step.student["logits"])
