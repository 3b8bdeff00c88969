import math
from itertools import product

import pytest
import torch

from kdtool.methods.base import Step
from kdtool.methods.cakd import GroupwiseLinear
from tests.methods.support import (
    BATCH_SIZE,
    assert_loss_close,
    build_method,
    compute_attention,
    dot,
    downsample_features,
    get_logits,
    has_gradient,
    list_tokens,
    mean,
    mse,
)


@pytest.mark.parametrize("mixing", [0, 0.5, 1])
def test_losses_match_formulas(step, mixing):
    method, scale = build_method("cakd", mixing=mixing), 2**-0.5
    features = downsample_features(step.student[method.stage])  # equals bilinear resizing at this scale
    student_qkv = [
        [[[token[4 * part + 2 * h :][:2] for token in image] for h in (0, 1)] for part in range(3)]
        for image in list_tokens(method.attention(features))
    ]
    teacher_qkv = step.teacher["qkv"][:, :, :, 1:].tolist()  # without the class token
    torch.manual_seed(7)
    mixed_qkv = torch.where(
        torch.rand(BATCH_SIZE, 3, 2, 4, 2) < mixing, torch.tensor(teacher_qkv), torch.tensor(student_qkv)
    ).tolist()
    attention_terms, value_terms = [], []
    for b, h in product(range(BATCH_SIZE), (0, 1)):
        attention_terms.append(
            mse(
                *(
                    compute_attention(*(qkv[b][part][h] for part in range(3)), scale)
                    for qkv in (mixed_qkv, teacher_qkv)
                )
            )
        )
        value_terms.append(
            mse(
                *(
                    [[dot(i, j) * scale for j in qkv[b][2][h]] for i in qkv[b][2][h]]
                    for qkv in (student_qkv, teacher_qkv)
                )
            )
        )
    projected = method.groupwise[0].rows[0][0](torch.tensor(list_tokens(features)))
    teacher_tokens = torch.tensor(list_tokens(step.teacher["features"]))
    critic_probabilities = [
        method.critic[0](tokens).sigmoid().flatten().tolist() for tokens in (teacher_tokens, projected)
    ]

    torch.manual_seed(7)
    losses = method(step)
    assert_loss_close(losses["attention"], 0.2 * mean(attention_terms))
    assert (losses["attention"] == 0) == (mixing == 1)
    assert_loss_close(losses["values"], 0.05 * mean(value_terms))
    assert_loss_close(losses["tokens"], 0.05 * mse(projected.tolist(), teacher_tokens.tolist()))
    assert_loss_close(losses["logits"], mse(*get_logits(step)))
    assert_loss_close(
        losses["embedding"],
        mse(method.pooled(step.student["embedding"]).tolist(), step.teacher["embedding"].tolist()),
    )
    assert_loss_close(losses["adversarial"], 0.1 * mean(-math.log(p) for p in critic_probabilities[1]))
    critic_loss = method.critic_loss(step)
    assert_loss_close(
        critic_loss,
        (
            mean(-math.log(p) for p in critic_probabilities[0])
            + mean(-math.log(1 - p) for p in critic_probabilities[1])
        )
        / 2,
    )
    assert has_gradient(losses["adversarial"], step.student[method.stage])
    assert not has_gradient(critic_loss, step.student[method.stage])


def test_loss_ramps_up_and_half_of_images_are_perturbed(step):
    method = build_method("cakd")
    for progress, ramp_factor in ((0.2, 0), (0.25, 0.5), (0.3, 1)):
        assert_loss_close(
            method(Step(step.student, step.teacher, progress=progress))["logits"],
            ramp_factor * mse(*get_logits(step)),
        )
    pixels = 255 * torch.rand(200, 3, 16, 16)
    assert 70 < (method.perturb(pixels) != pixels).flatten(1).any(1).sum() < 130


def test_groupwise_linear_maps_each_block_with_one_layer():
    projector, features = GroupwiseLinear(2, 3, grid=(14, 14)), torch.randn(1, 2, 14, 14)
    assert sum(isinstance(module, torch.nn.Linear) for module in projector.modules()) == 16
    initial_output = projector(features)
    projector.rows[3][1].bias.data += 1
    changed = (projector(features) != initial_output).any(2).view(14, 14)
    assert changed[12:, 4:8].all() and changed.sum() == 8
