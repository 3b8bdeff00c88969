import pytest
import timm
from timm.models import save_for_hf

from kdtool.data.image_size import ImageSize
from kdtool.models.errors import SizeError
from kdtool.models.segmenter import build_segmenter
from tests.models.support import load_model
from tests.support import run_cli


def test_adapter_describes_timm_model(models):
    network = load_model(models["cnn"])
    adapter = network.adapter
    assert (adapter.name, adapter.is_trainable, adapter.architecture) == ("timm", True, "test_resnet")
    assert network.backbone is network.model
    segmenter = build_segmenter(network, ["a", "b"], "light")
    assert segmenter.backbone is segmenter.model.backbone
    assert segmenter.get_shapes()["embedding"] == (96, 8, 8)


def test_load_keeps_non_square_input_size():
    model = timm.create_model("test_vit", img_size=(32, 64), depth=1)
    save_for_hf(model, "model", safe_serialization=True, data_config={"input_size": (3, 32, 64)})
    assert load_model("model").size == (32, 64)


def test_load_rejects_width_that_is_not_a_patch_multiple(models):
    with pytest.raises(SizeError, match="multiple of 16: try 64x48"):
        load_model(models["vit"], ImageSize(48, 60))


def test_vit_rejects_unsupported_width(models, data):
    assert not load_model(models["vit"]).accepts_size(ImageSize(48, 60))
    assert "60" in run_cli("eval", models["vit"], "--data", data, "--preprocess", "width=60", code=2).stderr
