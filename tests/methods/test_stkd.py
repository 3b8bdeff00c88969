from kdtool.models.features import STAGES
from tests.methods.support import (
    BATCH_SIZE,
    assert_loss_close,
    build_method,
    compute_kd_reference,
    downsample_features,
    get_logits,
    has_gradient,
    kl_div,
    list_tokens,
    mean,
    mse,
    softmax,
)


def test_losses_match_formulas(step):
    method, posterior, block_loss = build_method("stkd"), step.peers[0], 0
    for stage in STAGES[1:]:
        student_tokens, posterior_tokens = (
            list_tokens(method.adapters[stage](downsample_features(step.student[stage]))),
            list_tokens(posterior[stage]),
        )
        pairs = [
            (softmax(student_tokens[b][n]), softmax(posterior_tokens[b][n]))
            for b in range(BATCH_SIZE)
            for n in range(4)
        ]
        block_loss += mean(kl_div(p, q) + kl_div(q, p) for p, q in pairs)
    losses = method(step)
    assert_loss_close(losses["blocks"], 0.1 * block_loss)
    assert_loss_close(
        losses["logits"], 0.3 * mse(step.student["logits"].tolist(), posterior["logits"].tolist())
    )
    assert_loss_close(losses["prior"], 0.7 * compute_kd_reference(*get_logits(step), 4))
    assert has_gradient(losses["blocks"], posterior["stage4"]) and has_gradient(
        losses["blocks"], step.student["stage4"]
    )
    assert not has_gradient(losses["logits"] + losses["prior"], posterior["logits"])
