import argparse
import datetime
from collections import defaultdict
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch

from kdtool.models.saving import save_network
from kdtool.utils.console import collect_notes
from tests.models.support import load_model
from tests.support import run_cli


@pytest.fixture
def state():
    return timm.create_model("test_resnet", num_classes=3).state_dict()


def add_prefix(state, prefix):
    return {f"{prefix}.{key}": tensor for key, tensor in state.items()}


CHECKPOINTS = {
    "tutorial": lambda state: {"epoch": 3, "model_state_dict": state},
    "lightning": lambda state: {"state_dict": add_prefix(state, "model")},
    "torchvision": lambda state: {
        "model_ema": {"n_averaged": torch.tensor(1), **add_prefix(state, "module")}
    },
    "numpy": lambda state: {"model": state, "best": np.float32(0.9), "rng": np.random.get_state()},
    "paths": lambda state: {
        "model": state,
        "args": argparse.Namespace(a=Path("a"), b=PureWindowsPath("C:/b")),
    },
    "history": lambda state: {"model": state, "losses": defaultdict(list, train=[np.float64(1)])},
    "date": lambda state: {"model": state, "time": datetime.datetime.now(datetime.UTC), "epochs": range(3)},
}


@pytest.mark.parametrize("layout", CHECKPOINTS)
def test_load_accepts_training_checkpoint(state, layout):
    torch.save(CHECKPOINTS[layout](state), "best.pth")
    torch.testing.assert_close(load_model("test_resnet@best.pth").model.state_dict(), state)


def test_load_rejects_pickled_callable(data):
    class FileCreator:
        def __reduce__(self):
            return open, ("created", "w")

    torch.save({"state_dict": FileCreator()}, "model.pt")
    error = run_cli("eval", "test_resnet@model.pt", "--data", data, code=2).stderr
    assert "Cannot load" in error and "model.state_dict()" in error
    assert not Path("created").exists()


def test_load_rejects_pickled_model_and_names_class(data):
    torch.save(timm.create_model("test_resnet"), "model.pt")
    assert (
        "timm.models.resnet.ResNet" in run_cli("eval", "test_resnet@model.pt", "--data", data, code=2).stderr
    )


def test_load_rejects_weights_of_other_architecture(data):
    torch.save(timm.create_model("test_vit").state_dict(), "vit.pt")
    assert (
        "belongs to this architecture" in run_cli("eval", "test_resnet@vit.pt", "--data", data, code=2).stderr
    )


def test_assumed_normalization_is_noted_unless_metadata_is_saved(state):
    torch.save(state, "best.pth")
    with collect_notes() as notes:
        network = load_model("test_resnet@best.pth")
    assert (
        len(notes) == 1
        and "'best.pth'" in notes[0]
        and f"mean={network.metadata.preprocess.mean}" in notes[0]
    )
    save_network(network, Path("saved"))
    with collect_notes() as notes:
        load_model("test_resnet@saved")
    assert notes == []


def test_recipe_beside_weights_is_not_a_run_directory(state):
    torch.save(state, "best.pth")
    Path("recipe.yaml").write_text("seed: 1")
    assert "add --data" in run_cli("export", "test_resnet@best.pth", "--precision", "int8", code=2).stderr
