import math
from itertools import product

import pytest
import torch

from kdtool.methods.base import Step
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from tests.methods.support import (
    BATCH_SIZE,
    STUDENT_SHAPES,
    TEACHER_SHAPES,
    assert_loss_close,
    build_method,
    create_outputs,
    dot,
    has_gradient,
    mean,
    normalize_vector,
    softmax,
)

SMALL_HEAD_SETTINGS = {"prototypes": 5, "hidden": 8, "bottleneck": 4}


def test_balancing_makes_prototype_distribution_uniform():
    torch.manual_seed(0)
    step = Step(create_outputs(STUDENT_SHAPES, 10 * 8), {}, peers=[create_outputs(STUDENT_SHAPES, 2 * 8)])
    unbalanced, balanced = (
        build_method("dino", teacher={}, balancing=iteration_count, **SMALL_HEAD_SETTINGS)(step)
        for iteration_count in (0, 100)
    )
    assert unbalanced["_batch_entropy"] < 0.99 * math.log(5)
    assert_loss_close(balanced["_batch_entropy"], math.log(5))


@pytest.mark.parametrize("has_fixed_teacher", [False, True])
def test_loss_and_center_match_formulas(has_fixed_teacher):
    method = build_method("dino", teacher=TEACHER_SHAPES if has_fixed_teacher else {}, **SMALL_HEAD_SETTINGS)
    student, ema_outputs, teacher = (
        create_outputs(STUDENT_SHAPES, 10 * BATCH_SIZE),
        create_outputs(STUDENT_SHAPES, 2 * BATCH_SIZE),
        create_outputs(TEACHER_SHAPES, 2 * BATCH_SIZE),
    )
    center = method.centre.normal_(std=0.1).tolist()

    def compute_cosines(embeddings, head):
        return [
            [dot(normalize_vector(embedding), normalize_vector(row)) for row in head.prototypes.tolist()]
            for embedding in embeddings.tolist()
        ]

    o_s = compute_cosines(method.head.mlp(student["embedding"]), method.head)
    o_t = compute_cosines(
        teacher["embedding"] if has_fixed_teacher else method.average_head.mlp(ema_outputs["embedding"]),
        method.head,
    )
    terms = [
        -dot(
            softmax([o - c for o, c in zip(o_t[i * BATCH_SIZE + b], center, strict=True)], 0.04),
            [math.log(p) for p in softmax(o_s[v * BATCH_SIZE + b], 0.1)],
        )
        for i, v, b in product((0, 1), range(10), range(BATCH_SIZE))
        if v != i
    ]
    assert len(terms) == 18 * BATCH_SIZE
    method.select_phase(0.0, epoch=0)
    loss = method(Step(student, teacher, peers=[ema_outputs]))["crops"]
    assert_loss_close(loss, mean(terms))
    updated_center = [
        0.9 * c + 0.1 * mean(column) for c, column in zip(center, zip(*o_t, strict=True), strict=True)
    ]
    assert method.centre.tolist() == pytest.approx(center if has_fixed_teacher else updated_center, abs=1e-6)
    assert not has_gradient(loss, ema_outputs["embedding"]) and not has_gradient(loss, teacher["embedding"])
    assert has_fixed_teacher or not has_gradient(loss, method.head.prototypes)  # frozen in the first epoch


@pytest.mark.parametrize(
    ("momentum", "progress", "update_fraction"), [(0, 0, 1), (1, 0, 0), (0.8, 0.5, 0.1), (0.8, 1, 0)]
)
def test_ema_teacher_follows_momentum_schedule(momentum, progress, update_fraction):
    method, student = (
        build_method("dino", teacher={}, momentum=momentum, **SMALL_HEAD_SETTINGS),
        Network(torch.nn.Linear(2, 2), ModelMetadata()),
    )
    initial_weight = method.product(student).model.weight.clone()
    method.after_step(student, progress)
    torch.testing.assert_close(
        method.product(student).model.weight,
        initial_weight + update_fraction * (student.model.weight - initial_weight),
    )
