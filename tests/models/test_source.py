import os

import pytest

from kdtool.models.source import resolve_model
from kdtool.utils.errors import InputError


def test_resolve_model_maps_deprecated_timm_name():
    assert resolve_model("tv_resnet50").target == "resnet50.tv_in1k"


@pytest.mark.parametrize("name", ["model.onnx", "resnet18@weights.pth"])
def test_resolve_model_rejects_fifo(name):
    os.mkfifo(name.rpartition("@")[2])
    with pytest.raises(InputError, match="is not a regular file"):
        resolve_model(name)
