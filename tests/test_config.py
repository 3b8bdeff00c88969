from pathlib import Path

import pytest

from tests.support import run_cli


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--teacher", "vitb"], "Did you mean 'vit_b'"),
        (["--student", "mobilenet_v3"], "Did you mean 'mobilenetv3'"),
        (["--student", "resnet18.a1_in1"], "Did you mean 'resnet18.a1_in1k'"),
        (["--teacher", "runs/vit"], "does not exist"),
        (["--teacher", "best.pth"], "resnet50@best.pth"),
        (["--teacher", "resnet50@nothing.pth"], "does not exist"),
        (["--teacher", "nowhere:net"], "Cannot import"),
        (["--teacher", "wrn_40_2"], "--recipe none"),
        (["--teacher", ""], "needs a teacher"),
        (["--recipe", "defualt"], "Did you mean 'default'"),
        (["--data", "dta/train"], "Did you mean 'data/train'"),
        (["--data", "data/train/red"], "--recipe dino"),
        (["--unlabelled", "dat"], "Did you mean 'data'"),
        (["--set", "train.epoch=3"], "Did you mean 'train.epochs'"),
        (["--set", "lr=0.1"], "Did you mean 'train.learning_rate'"),
        (["--set", "methods.kd.temprature=2"], "Did you mean 'methods.kd.temperature'"),
        (["--set", "train.batch_size=yes"], "train.batch_size"),
        (["--set", "seed.x=1"], "'seed'"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--method", "fitnets"], "Did you mean 'fitnet'"),
        (["--method", "dino"], "cannot be combined"),
        (["--epochs", "0"], "train.epochs"),
        (["--device", "cuda:99"], "no device"),
        (["--recipe", "none", "--unlabelled", "data"], "needs a teacher"),
        (["--recipe", "none", "--control"], "--control"),
        (["--out", "data/train/red/0.png/run"], "a file"),
    ],
)
def test_invalid_argument_is_reported_before_any_model_is_built(
    writable_data, monkeypatch, arguments, message
):
    monkeypatch.setattr("timm.create_model", lambda *_, **__: pytest.fail("timm.create_model was called"))
    valid_arguments = ("--teacher", "vit_b", "--student", "mobilenetv3", "--data", "data/train")
    assert message in run_cli("distill", *valid_arguments, *arguments, code=2).stderr
    assert not Path("runs").exists()


def test_invalid_transformer_size_suggests_valid_size(distill):
    assert "multiple of 16: try 48" in distill("--teacher-size", 50, code=2).stderr
