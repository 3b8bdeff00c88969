"""Method construction, and pure-Python reference implementations of the operations in the papers' formulas."""

import math
from itertools import product

import pytest
import torch

from kdtool.methods.base import Setup
from kdtool.methods.registry import list_builtin_methods
from kdtool.models.features import STAGES
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network

BATCH_SIZE, CLASS_COUNT = 3, 4
STUDENT_SHAPES = {
    "logits": (CLASS_COUNT,),
    "distillation_logits": (CLASS_COUNT,),
    "embedding": (6,),
    "features": (3, 4, 4),
}
STUDENT_SHAPES |= dict.fromkeys(STAGES, (3, 4, 4))
TEACHER_SHAPES = {"logits": (CLASS_COUNT,), "embedding": (4,), "features": (4, 2, 2), "qkv": (3, 2, 5, 2)}
TEACHER_SHAPES |= dict.fromkeys(STAGES, (4, 2, 2))
LABELS = [2, 0, 3]


class StubPeer(torch.nn.Module):
    def get_shapes(self):
        return TEACHER_SHAPES


def build_method(
    name, teacher=TEACHER_SHAPES, is_transformer=False, student=STUDENT_SHAPES, student_copy=None, **settings
):
    torch.manual_seed(0)
    method_class = list_builtin_methods()[name]
    setup = Setup(
        student=student,
        teacher=teacher,
        student_is_transformer=is_transformer,
        steps=100,
        peer=lambda name, pretrained: StubPeer(),
        student_copy=lambda: student_copy or Network(torch.nn.Linear(2, 2), ModelMetadata()),
        teacher_embeddings=lambda count: torch.randn(min(count, 5), 4),
        teacher_head=lambda: (torch.randn(teacher["logits"][0], 4), torch.randn(teacher["logits"][0])),
    )
    return method_class(method_class.Config(**settings), setup)


def create_outputs(shapes, batch_size=BATCH_SIZE, requires_grad=True):
    return {
        name: torch.randn(batch_size, *shape, requires_grad=requires_grad) for name, shape in shapes.items()
    }


def assert_loss_close(actual, expected):
    assert actual.item() == pytest.approx(expected, rel=2e-4, abs=1e-6)


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def normalize_vector(vector):
    return [x / math.sqrt(dot(vector, vector)) for x in vector]


def softmax(row, temperature=1.0):
    return [math.exp(x / temperature) / sum(math.exp(y / temperature) for y in row) for x in row]


def kl_div(p, q):
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))


def mse(a, b):
    if not isinstance(a, list):
        return (a - b) ** 2
    return mean(mse(x, y) for x, y in zip(a, b, strict=True))


def compute_kd_reference(student, teacher, temperature):
    return temperature**2 * mean(
        kl_div(softmax(z_t, temperature), softmax(z_s, temperature))
        for z_s, z_t in zip(student, teacher, strict=True)
    )


def list_tokens(features):
    """Convert (B, C, H, W) features to nested lists of shape (B, H * W, C)."""
    return [[image[:, y, x].tolist() for y, x in product(*map(range, image.shape[1:]))] for image in features]


def downsample_features(features):
    """Apply 2×2 average pooling."""
    return sum(features[:, :, y::2, x::2] for y, x in product((0, 1), (0, 1))) / 4


def compute_attention(queries, keys, values, scale=1.0):
    weights = [softmax([dot(query, key) * scale for key in keys]) for query in queries]
    return [[dot(row, channel) for channel in zip(*values, strict=True)] for row in weights]


def get_logits(step):
    return step.student["logits"].tolist(), step.teacher["logits"].tolist()


def has_gradient(loss, tensor):
    (gradient,) = torch.autograd.grad(loss, tensor, retain_graph=True, allow_unused=True)
    return gradient is not None and bool(gradient.any())
