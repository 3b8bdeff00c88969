from pathlib import Path

import pytest
import timm
import torch
from timm.models import save_for_hf

from kdtool.models.saving import save_network
from tests.models.support import assert_head_is_replaceable, create_pixels, load_model

FACTORY_CODE = """
import timm

def build():
    return timm.create_model("repvit_m0_9", embed_dim=(8, 16, 16, 32), depth=(1, 1, 1, 1))
"""


def test_save_keeps_other_files(models):
    network, directory = load_model(models["cnn"]), Path("student")
    save_network(network, directory)
    files = {directory / ".git/HEAD": "ref: refs/heads/main", directory / "LICENSE": "MIT"}
    for file, text in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    network.reset_head(["a", "b"])
    save_network(network, directory)
    assert {file: file.read_text() for file in files} == files
    assert load_model(directory).metadata.classes == ["a", "b"]


def test_save_stores_training_record_and_border_mode():
    model = timm.create_model("test_resnet")
    save_for_hf(model, "model", safe_serialization=True, data_config={"crop_mode": "border"})
    network = load_model("model")
    assert network.metadata.preprocess.crop_mode == "border"
    network.metadata = network.metadata.model_copy(update={"trained_on": "x" * 2**20})
    save_network(network, Path("saved"))
    assert load_model("saved").metadata == network.metadata
    assert timm.create_model("local-dir:saved").pretrained_cfg["crop_mode"] == "border"


@pytest.mark.parametrize("head", ["reset", "linear"])
def test_factory_model_loads_with_saved_head(head, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("repvit_factory.py").write_text(FACTORY_CODE)
    network = load_model("repvit_factory:build")
    if head == "reset":
        network.reset_head(["a", "b", "c"])
    else:
        assert_head_is_replaceable(network)
    network.metadata = network.metadata.model_copy(update={"trained_on": "x" * 2**20})
    save_network(network, Path("saved"))
    loaded, pixels = load_model("repvit_factory:build@saved"), create_pixels(network)
    assert loaded.metadata == network.metadata
    torch.testing.assert_close(loaded(pixels), network.eval()(pixels))
