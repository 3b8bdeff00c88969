import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kdtool.methods.base import Step
from kdtool.methods.functional import flatten_to_tokens
from kdtool.methods.tat import group_patches, reconstruct_features
from tests.methods.support import (
    assert_loss_close,
    build_method,
    compute_attention,
    downsample_features,
    list_tokens,
    mean,
    mse,
)


@pytest.mark.parametrize(("queries", "scaled"), [("student", False), ("teacher", False), ("student", True)])
def test_loss_matches_formula(step, queries, scaled):
    method = build_method("tat", queries=queries, scaled=scaled)
    student = downsample_features(step.student["features"])
    feature_maps = method.query(student), step.teacher["features"], method.value(student)
    expected = mean(
        mse(compute_attention(*((q, f) if queries == "student" else (f, q)), v, 0.5 if scaled else 1), f)
        for q, f, v in zip(*map(list_tokens, feature_maps), strict=True)
    )
    assert_loss_close(method(step)["features"], expected)


@given(st.permutations(range(5)))
def test_reconstruction_is_permutation_equivariant(order):
    q, k, v = torch.randn(3, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        reconstruct_features(q[:, order], k[:, order], v[:, order]), reconstruct_features(q, k, v)[:, order]
    )
    torch.testing.assert_close(reconstruct_features(0 * q, k, v), v.mean(1, keepdim=True).expand_as(v))


def test_group_patches_concatenates_channels_in_row_major_order():
    features = torch.arange(2 * 5 * 9.0).view(1, 2, 5, 9)
    patches = [
        features[:, :, 2 * row : 2 * row + 2, 4 * col : 4 * col + 4] for row in (0, 1) for col in (0, 1)
    ]
    expected = torch.cat(
        [flatten_to_tokens(torch.cat(patches[first : first + 2], dim=1)) for first in (0, 2)]
    )
    assert torch.equal(group_patches(features, 2, 2), expected)


def test_hierarchical_loss_reduces_to_global_loss():
    shapes = {"logits": (3, 6, 6), "features": (5, 6, 6)}
    method = build_method("tat", shapes, student=shapes, patches=1, group=1, anchor_kernel=1, anchor_weight=1)
    student, teacher = torch.randn(2, 2, 5, 6, 6)
    query, key, value = map(
        flatten_to_tokens, (method.query(student), method.key(teacher), method.value(student))
    )
    expected = ((query @ key.mT).softmax(-1) @ value - flatten_to_tokens(teacher)).square().mean()
    torch.testing.assert_close(
        method(Step({"features": student}, {"features": teacher})), {"patches": expected, "anchors": expected}
    )


def test_hierarchical_loss_saves_under_1_gib_of_activations_at_512_px():
    shapes = {"logits": (21, 128, 128), "features": (256, 128, 128)}
    method, saved_bytes = build_method("tat", shapes, student=shapes).to("meta"), []
    student = torch.empty(4, 256, 128, 128, device="meta", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_bytes.append(x.nbytes), lambda x: x):
        method(Step({"features": student}, {"features": student.detach()}))
    assert 0 < sum(saved_bytes) < 2**30
