import copy

import torch

from kdtool.hardware.overrides import override_forward


def test_deepcopy_of_overridden_layer_uses_its_own_weights():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    with override_forward({layer: lambda x: 2 * layer.weight @ x}):
        layer_copy = copy.deepcopy(layer)
        layer_copy.weight.data.zero_()
        assert torch.equal(layer(x), 2 * layer.weight @ x)
        assert torch.equal(layer_copy(x), layer_copy.bias) and torch.equal(
            copy.deepcopy(layer_copy)(x), layer_copy.bias
        )
