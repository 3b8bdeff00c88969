import torch

from kdtool.methods.base import Step
from tests.methods.support import LABELS, assert_loss_close, build_method, get_logits, kl_div, mean, softmax


def test_loss_matches_formula(step):
    tckd_terms, nckd_terms = [], []
    for z_s, z_t, y in zip(*get_logits(step), LABELS, strict=True):
        p_s, p_t = softmax(z_s, 4), softmax(z_t, 4)
        tckd_terms.append(kl_div([p_t[y], 1 - p_t[y]], [p_s[y], 1 - p_s[y]]))
        nckd_terms.append(kl_div(softmax(z_t[:y] + z_t[y + 1 :], 4), softmax(z_s[:y] + z_s[y + 1 :], 4)))
    losses = build_method("dkd", warmup=0.5)(Step(step.student, step.teacher, step.targets, progress=0.25))
    assert_loss_close(losses["target"], 0.5 * 16 * mean(tckd_terms))
    assert_loss_close(losses["others"], 0.5 * 16 * 8 * mean(nckd_terms))


def test_loss_is_finite_with_two_classes_and_saturated_logits():
    z = torch.tensor([[900.0, -900.0]])
    losses = build_method("dkd")(Step({"logits": -z}, {"logits": z}, torch.tensor([[1.0, 0.0]])))
    assert losses["target"].isfinite() and losses["others"] == 0
