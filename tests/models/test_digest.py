from torch import nn

from kdtool.models.adapters.factory import FactoryAdapter
from kdtool.models.digest import compute_digest
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network


def test_digest_depends_on_factory_code():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network = Network(model, ModelMetadata(), FactoryAdapter(model, "module:function"))
    before = compute_digest(network)
    model.forward = lambda x: x.amax((2, 3))
    assert compute_digest(network) != before
