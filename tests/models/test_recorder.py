import copy
import weakref

import pytest
import torch

from kdtool.models.distillation_head import add_distillation_head
from tests.models.support import create_pixels, load_model

FEATURE_NEEDS = frozenset({"logits", "stage1", "stage3", "features", "qkv"})


def count_hooks(network):
    return sum(len(module._forward_hooks) for module in network.modules())


@pytest.fixture(params=["cnn", "vit"])
def network(request, models):
    return load_model(models[request.param])


@pytest.fixture
def pixels(network):
    return create_pixels(network)


@pytest.mark.parametrize("needs", [frozenset(), FEATURE_NEEDS], ids=["logits", "features"])
def test_forward_compiles_as_one_graph(network, pixels, needs):
    expected = network.train()(pixels, needs)
    torch.compiler.reset()
    with network.register_hooks(FEATURE_NEEDS), torch._dynamo.config.patch(error_on_recompile=True):
        compiled = torch.compile(network, fullgraph=True, backend="eager")
        for _ in range(2):
            torch.testing.assert_close(compiled(pixels, needs), expected)
        reference = weakref.ref(compiled(pixels, needs)["embedding"])
        assert reference() is None


def test_forward_reuses_registered_hooks_and_keeps_no_tensors(network, pixels, monkeypatch):
    with network.register_hooks(FEATURE_NEEDS):
        monkeypatch.delattr(torch.nn.Module, "register_forward_hook")
        monkeypatch.delattr(torch.nn.Module, "named_modules")
        references = [weakref.ref(signal) for signal in network(pixels, FEATURE_NEEDS).values()]
        monkeypatch.undo()
        assert len(references) >= 5 and all(reference() is None for reference in references)
    assert count_hooks(network) == 0


def test_forward_returns_unregistered_signal(network, pixels):
    expected = network(pixels, {"stage2"})
    with network.register_hooks({"stage1"}):
        torch.testing.assert_close(network(pixels, {"stage2"}), expected)
        assert count_hooks(network) == 2


def test_deepcopy_is_independent_and_has_no_hooks(network, pixels):
    with network.register_hooks(FEATURE_NEEDS):
        clone = copy.deepcopy(network)
        assert count_hooks(clone) == 0
        torch.testing.assert_close(clone(pixels, FEATURE_NEEDS), network(pixels, FEATURE_NEEDS))


def test_hooks_follow_replaced_head(network, pixels):
    with network.register_hooks():
        network.reset_head(["a", "b"])
        add_distillation_head(network)
        assert network(pixels, {"distillation_logits"})["distillation_logits"].shape == (2, 2)
    assert count_hooks(network) == 0
