import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file

from tests.support import run_cli


def test_teacher_head_is_reused_by_class_name(distill, classification_run, writable_data):
    for split in ("train", "val"):
        shutil.rmtree(writable_data / split / "blue")
    output = distill("--no-export", "--teacher", classification_run, "--data", writable_data)
    assert "used as it is" in output.stderr
    assert output.json["teacher"]["accuracy"] == 100


@pytest.mark.parametrize(("order", "is_reused"), [([0, 1, 2], True), ([1, 0, 2], False)])
def test_unnamed_head_is_reused_only_if_class_order_is_validated(
    distill, classification_run, order, is_reused
):
    state = load_file(classification_run / "student/model.safetensors")
    state["fc.weight"], state["fc.bias"] = state["fc.weight"][order], state["fc.bias"][order]
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, "custom.pt")
    Path("custom_models.py").write_text(
        "import timm\n"
        "def net(): return timm.create_model('resnet10t', channels=(8, 8, 16, 16), stem_width=8, num_classes=3)"
    )
    output = distill("--no-export", "--teacher", "custom_models:net@custom.pt", "--teacher-size", 32)
    assert ("used as it is" in output.stderr) == is_reused
    assert output.json["teacher"]["accuracy"] == 100


@pytest.mark.parametrize("seed", [1, 2, 3])  # the head of seed 0 happens to classify these colors
def test_random_head_with_matching_class_count_is_replaced(distill, seed):
    torch.manual_seed(seed)
    torch.save(timm.create_model("test_vit", num_classes=3).state_dict(), "random.pth")
    output = distill("--no-export", "--teacher", "test_vit@random.pth", "--teacher-size", 48)
    assert "Fitting a head" in output.stderr
    assert output.json["teacher"]["accuracy"] == 100


def test_finetuned_teacher_is_saved_with_reported_accuracy(distill, data, models):
    summary = distill("--no-export", "--set", "teacher.adapt=finetune").json
    finetuned_state, initial_state = (
        load_file(Path(directory, "model.safetensors")) for directory in ("run/teacher", models["vit"])
    )
    assert not torch.equal(
        finetuned_state["blocks.0.mlp.fc1.weight"], initial_state["blocks.0.mlp.fc1.weight"]
    )
    assert (
        run_cli("eval", "run/teacher", "--data", data, "--json").json["accuracy"]
        == summary["teacher"]["accuracy"]
    )
