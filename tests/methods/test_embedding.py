import torch

from kdtool.models.loading import load_network
from kdtool.models.source import resolve_model
from tests.methods.support import assert_loss_close, build_method, dot, mean, normalize_vector


def test_loss_matches_formula(step):
    method = build_method("embedding")
    projected, centered = method.project(step.student["embedding"]), step.teacher["embedding"] - method.centre
    cosines = [
        dot(normalize_vector(a), normalize_vector(b))
        for a, b in zip(projected.tolist(), centered.tolist(), strict=True)
    ]
    assert_loss_close(method(step)["cosine"], 1 - mean(cosines))


def test_teacher_head_is_fused_into_student(models):
    student = load_network(resolve_model(str(models["small_cnn"])))
    shapes = student.get_shapes()
    method = build_method(
        "embedding",
        {"logits": (7,), "embedding": (4,)},
        student=shapes,
        reuse_head=True,
        student_copy=student,
    )
    pixels = 255 * torch.rand(2, 3, 64, 64)
    original_logits, amended_logits = student(pixels)["logits"], method.amend(student(pixels))["logits"]
    assert not torch.allclose(original_logits, amended_logits, atol=0.01)
    torch.testing.assert_close(method.product(student)(pixels)["logits"], amended_logits)
    assert torch.equal(student(pixels)["logits"], original_logits)
