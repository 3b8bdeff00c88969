import json
from pathlib import Path

import onnx
import pytest
import timm
import torch
from safetensors.torch import load_file

from kdtool import recipe as recipes
from kdtool.train.teacher.inference import Teacher
from tests.support import interrupt_at_step, read_student_weights, run_cli

RECIPE_NAMES = [name for name in recipes.list_builtin_recipes() if "/" not in name]
MODEL_PAIRS = [("vit", "small_cnn"), ("cnn", "small_cnn"), ("cnn", "vit"), ("swin", "small_cnn")]
# `default` fuses the teacher's head into the student, and `deit` adds a token or a second head to it. The other
# recipes resume and export on the first pair only.
RECIPES_EXPORTED_ON_ALL_PAIRS = {"default", "deit"}
SMALL_DINO_ARGUMENTS = [
    part for key in ("hidden", "prototypes", "bottleneck") for part in ("--set", f"methods.dino.{key}=16")
]


def check_training(distill, monkeypatch, arguments):
    """Train into ./reference, check the gradients, the frozen teacher and the saved student, and return the summary."""
    with_gradient, trainable, teachers = set(), set(), []
    scaler_step, teacher_init = torch.GradScaler.step, Teacher.__init__

    def record_gradients(self, optimizer):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        trainable.update(parameters)
        with_gradient.update(p for p in parameters if p.grad is not None)
        assert all(p.grad.isfinite().all() for p in parameters if p.grad is not None)
        return scaler_step(self, optimizer)

    def record_teacher_state(self, *args):
        teacher_init(self, *args)
        teachers.append((self, {key: value.clone() for key, value in self.network.state_dict().items()}))

    with monkeypatch.context() as patch:
        patch.setattr(torch.GradScaler, "step", record_gradients)
        patch.setattr(Teacher, "__init__", record_teacher_state)
        patch.setattr(Teacher, "merge_head", lambda self, classes: self.network)
        summary = distill(*arguments, "--out", "reference", "--no-export").json
    assert trainable and with_gradient == trainable
    for teacher, initial_state in teachers:
        assert all(
            torch.equal(value, initial_state[key]) for key, value in teacher.network.state_dict().items()
        )
        assert all(parameter.grad is None for parameter in teacher.network.parameters())
    assert bool(teachers) == bool(summary["teacher"])

    # timm loads with strict=True, so the state dict has no keys other than the student's.
    student = timm.create_model("local-dir:reference/student", pretrained=True)
    assert summary["student"]["params"] == sum(parameter.numel() for parameter in student.parameters())
    return summary


def check_resume_and_export(distill, monkeypatch, arguments, reference_summary):
    """Interrupt and resume a run in ./run, compare it with ./reference, export it, and return its summary."""
    interrupt_at_step(monkeypatch, 3)
    distill(*arguments, "--no-export", code=130)
    summary = distill(*arguments, "--no-export", "--resume").json
    assert read_student_weights("run") == read_student_weights("reference")
    assert bool(summary["teacher"]) == bool(reference_summary["teacher"])
    assert summary["student"]["params"] == reference_summary["student"]["params"]

    run_cli("export", "run", "--out", "run/student.onnx")
    initializers = onnx.load("run/student.onnx").graph.initializer
    exported_count = sum(onnx.numpy_helper.to_array(tensor).size for tensor in initializers)
    assert exported_count < summary["student"]["params"] + 200  # allows for shape and mask constants
    return summary


@pytest.mark.parametrize(("teacher", "student"), MODEL_PAIRS)
@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_trains_resumes_and_exports(distill, models, monkeypatch, name, teacher, student):
    arguments = ["--recipe", name, "--teacher", models[teacher], "--student", models[student]]
    if name == "dino":
        arguments += SMALL_DINO_ARGUMENTS
    summary = check_training(distill, monkeypatch, arguments)
    assert (summary["teacher"] is None) == (name in ("none", "dml"))
    if name in RECIPES_EXPORTED_ON_ALL_PAIRS or (teacher, student) == MODEL_PAIRS[0]:
        check_resume_and_export(distill, monkeypatch, arguments, summary)


@pytest.mark.parametrize("student", ["small_cnn", "vit", "swin"])
def test_dino_trains_without_teacher_or_labels(distill, models, data, monkeypatch, student):
    input_arguments = (
        "--teacher",
        "",
        "--student",
        models[student],
        "--data",
        data / "train/red",
        "--size",
        64,
    )
    arguments = ("--recipe", "dino", *input_arguments, *SMALL_DINO_ARGUMENTS, "--epochs", 5)
    reference_summary = check_training(distill, monkeypatch, arguments)
    summary = check_resume_and_export(distill, monkeypatch, arguments, reference_summary)
    assert (summary["images"]["unlabelled"], summary["student"]["accuracy"]) == (8, None)
    evaluations = [
        run_cli("eval", model, "--data", data, "--knn", "--json").json
        for model in ("run", "run/student.onnx")
    ]
    assert evaluations[0]["accuracy"] == evaluations[1]["accuracy"]
    assert "--knn" in run_cli("eval", "run", "--data", data, code=2).stderr


def test_dino_reports_collapse(distill):
    uniform_target_arguments = ("--set", "methods.dino.teacher_temperature=[1000, 1000]")
    assert (
        "collapsed"
        in distill(
            "--recipe",
            "dino",
            "--teacher",
            "",
            *SMALL_DINO_ARGUMENTS,
            *uniform_target_arguments,
            "--no-export",
        ).json["notes"][0]
    )


@pytest.mark.parametrize("name", [name for name in recipes.list_builtin_recipes() if "/" in name])
def test_paper_recipes_train(distill, name):
    extra_arguments = SMALL_DINO_ARGUMENTS if "dino" in name else []
    distill("--recipe", name, "--no-export", "--teacher-size", 48, *extra_arguments)
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 2


def test_deit_adds_distillation_token_to_vit_student(distill, models):
    distill("--recipe", "deit", "--student", models["vit"], "--no-export")
    state = load_file("run/student/model.safetensors")
    assert state["pos_embed"].shape[1] == 2 + (32 // 16) ** 2
    assert not torch.equal(state["dist_token"], state["cls_token"])
    assert not torch.equal(state["head_dist.weight"], state["head.weight"])


def test_stkd_posterior_can_use_teacher_architecture(distill, models):
    for teacher in ("vit", "swin"):
        distill("--recipe", "stkd", "--teacher", models[teacher], "--set", "methods.stkd.posterior=teacher",
                "--no-export", "--out", teacher)  # fmt: skip
        assert any(
            "peers.0" in key and "attn" in key
            for key in load_file(f"{teacher}/checkpoint/student.safetensors")
        )


def test_custom_method_combines_with_builtin_and_runs_only_when_named(distill):
    Path("my_losses.py").write_text(
        "from kdtool.methods.base import Method\n"
        "class Constant(Method):\n"
        "    def forward(self, step): return {'three': 3 + 0 * step.student['logits'].sum()}\n"
    )
    distill(
        "--recipe",
        "kd",
        "--method",
        "my_losses:Constant",
        "--set",
        "methods.my_losses:Constant.weight=2",
        "--no-export",
    )
    epoch = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert epoch["my_losses:Constant.three"] == 6
    assert epoch["loss"] == pytest.approx(epoch["label"] + epoch["kd.soft"] + 6)
    assert "--method my_losses:Constant" in run_cli("distill", "--recipe", "run/recipe.yaml", code=2).stderr


def test_feature_layers_are_selected_by_name(distill):
    assert "'layer3'" in distill("--recipe", "fitnet", "--set", "student.layers=[layer_3]", code=2).stderr
    distill("--recipe", "fitnet", "--set", "student.layers=[layer1]", "--no-export")
    assert load_file("run/checkpoint/student.safetensors")["extras.0.regress.0.weight"].shape[1] == 8


def test_cifar_network_trained_without_teacher_serves_as_teacher(distill):
    schedule_arguments = ("--epochs", 16, "--set", "train.learning_rate=0.01")
    teacher_summary = distill(
        "--recipe", "none", "--student", "resnet20", "--out", "first", "--no-export", *schedule_arguments
    ).json
    student_output = distill("--recipe", "at", "--teacher", "first", "--student", "wrn_16_1")
    assert "used as it is" in student_output.stderr
    assert student_output.json["teacher"]["accuracy"] == teacher_summary["student"]["accuracy"] == 100
