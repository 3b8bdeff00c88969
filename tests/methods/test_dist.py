from tests.methods.support import (
    assert_loss_close,
    build_method,
    dot,
    get_logits,
    mean,
    normalize_vector,
    softmax,
)


def test_loss_matches_formula(step):
    def compute_pearson(a, b):
        return dot(normalize_vector([x - mean(a) for x in a]), normalize_vector([x - mean(b) for x in b]))

    p_s, p_t = ([softmax(row, 2) for row in rows] for rows in get_logits(step))
    losses = build_method("dist", temperature=2)(step)
    assert_loss_close(losses["inter"], 2 * 4 * (1 - mean(map(compute_pearson, p_s, p_t))))
    assert_loss_close(
        losses["intra"],
        2 * 4 * (1 - mean(map(compute_pearson, zip(*p_s, strict=True), zip(*p_t, strict=True)))),
    )
