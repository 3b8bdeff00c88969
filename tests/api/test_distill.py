import json
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from tests.support import COLORS, read_student_weights, run_cli, write_images


def test_run_converges_and_writes_documented_outputs(classification_run):
    summary = json.loads((classification_run / "summary.json").read_text())
    assert summary["format"] == 1
    assert summary["teacher"]["accuracy"] == summary["student"]["accuracy"] == 100
    assert summary["control"]["gain"] == 100 - summary["control"]["accuracy"]
    assert summary["control"]["margin"] > 0
    assert summary["student"]["bytes"] == (classification_run / "student.onnx").stat().st_size
    assert summary["student"]["latency_ms"] > 0 < summary["teacher"]["latency_ms"]
    epochs = [json.loads(line) for line in (classification_run / "metrics.jsonl").read_text().splitlines()]
    assert [epoch["epoch"] for epoch in epochs] == list(range(1, 21))
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2


def test_timm_loads_student_with_its_preprocessing(classification_run, data):
    model = timm.create_model(f"local-dir:{classification_run}/student", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(data / "val" / name / "0.png")) for name in COLORS])
    assert images.shape[2:] == (32, 32)
    assert [model.pretrained_cfg["label_names"][index] for index in model(images).argmax(1)] == list(COLORS)


def test_stored_recipe_reproduces_run(distill):
    distill("--no-export", "--seed", 3)
    run_cli("distill", "--recipe", "run/recipe.yaml", "--out", "repeated", "--no-export")
    distill("--no-export", "--seed", 4, "--out", "other")
    assert read_student_weights("run") == read_student_weights("repeated") != read_student_weights("other")


def test_unlabelled_images_are_used_without_validation_duplicates(
    distill, data, tmp_path, teacher_batch_sizes
):
    for name, color in COLORS.items():
        write_images(tmp_path / "few/train" / name, color, 1, seed=0)
        write_images(tmp_path / "few/val" / name, color, 4, seed=1)
    schedule_arguments = ("--epochs", 20, "--set", "train.learning_rate=0.01")
    # With three labelled images the automatic setting disables crops, which leaves one distinct view per image.
    data_arguments = ("--data", "few", "--unlabelled", data, "--resize", "crop")
    summary = distill("--no-export", *data_arguments, *schedule_arguments).json
    assert summary["images"] == {"classes": 3, "train": 3, "val": 12, "unlabelled": 21}
    assert sum(teacher_batch_sizes) == 12 + 2 * (3 + 21)
    assert summary["student"]["accuracy"] == 100


def test_factory_student_code_runs_only_when_named(distill, data):
    Path("factory_models.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 9))"
    )
    summary = distill("--student", "factory_models:net", "--recipe", "tat").json
    assert "factory_models:net@run" in run_cli("eval", "run", "--data", data, code=2).stderr
    assert "--student factory_models:net" in run_cli("distill", "--recipe", "run/recipe.yaml", code=2).stderr
    for model in ("factory_models:net@run", "run/student.onnx"):
        assert (
            run_cli("eval", model, "--data", data, "--json").json["accuracy"]
            == summary["student"]["accuracy"]
        )


def test_packaged_sample_is_default_dataset(models):
    output = run_cli("distill", "--recipe", "none", "--student", models["small_cnn"], "--size", 32, "--epochs", 1,
                     "--no-export", "--json")  # fmt: skip
    assert "Zalando" in output.stderr
    assert output.json["images"] == {"classes": 10, "train": 1000, "val": 500, "unlabelled": 0}
    assert output.json["student"]["accuracy"] > 20


def test_latency_budget_is_checked_before_training(distill):
    output = distill("--max-latency-ms", 0, code=3)
    assert output.json["missed"] and output.json["student"]["accuracy"] is None
    assert not Path("run").exists()


@pytest.mark.network
def test_distill_with_pretrained_weights(data):
    model_arguments = ("--teacher", "resnet18", "--student", "mobilenetv3_small")
    summary = run_cli("distill", *model_arguments, "--data", data, "--size", 64, "--json").json
    assert summary["teacher"]["accuracy"] == summary["student"]["accuracy"] == 100


def test_factory_student_may_use_view_and_fuse_attribute(distill):
    Path("custom_module.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__(); self.fuse = nn.Conv2d(3, 4, 16, 16); self.fc = nn.Linear(16, 2)\n"
        "    def forward(self, x): return self.fc(self.fuse(x).view(x.size(0), -1))\n"
        "def needs_argument(width): pass\n"
    )
    assert distill("--student", "custom_module:Net").json["student"]["params"] == 4 * (3 * 256 + 1) + 3 * 17
    assert "no arguments" in distill("--student", "custom_module:needs_argument", "--out", "b", code=2).stderr


def test_student_center_crop_is_saved_and_does_not_affect_teacher(distill):
    distill("--set", "student.centre=0.75", "--set", "teacher.adapt=finetune", "--no-export")
    crop_fractions = [
        json.loads(Path("run", role, "config.json").read_text())["pretrained_cfg"]["crop_pct"]
        for role in ("student", "teacher")
    ]
    assert crop_fractions == [0.75, 1.0]
