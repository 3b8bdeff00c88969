from tests.methods.support import (
    assert_loss_close,
    build_method,
    downsample_features,
    list_tokens,
    mean,
    mse,
    normalize_vector,
)


def test_loss_matches_formula(step):
    def compute_attention_maps(features):
        return [
            normalize_vector([mean(c * c for c in channels) for channels in image])
            for image in list_tokens(features)
        ]

    losses = build_method("at")(step)
    assert list(losses) == ["stage2", "stage3", "stage4"]
    for stage, loss in losses.items():
        assert_loss_close(
            loss,
            mse(
                compute_attention_maps(downsample_features(step.student[stage])),
                compute_attention_maps(step.teacher[stage]),
            ),
        )
