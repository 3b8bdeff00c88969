"""The step has no host in it: checked without a GPU, on the `meta` device and with `torch.compile`."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kdtool.methods.kd import KD
from kdtool.recipe import list_builtin_recipes
from kdtool.train.model import Batch
from kdtool.train.step import TrainStep
from kdtool.train.trainer import Trainer

META = torch.device("meta")


class RejectHostTensors(TorchDispatchMode):
    """A CUDA graph would freeze the value of any host tensor. Reading a `meta` tensor raises by itself."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert not any(tensor.is_cpu for tensor in tensors), f"{func} got a host tensor"
        # Optimizers: in place, and not all have meta kernels.
        if func.overloadpacket.__name__.startswith("_fused_"):
            return None
        return func(*args, **(kwargs or {}))


class TrainerCreatedError(Exception):
    pass


@pytest.fixture
def create_trainer(distill, monkeypatch):
    """Run `distill` up to the student's first step, and return its trainer."""

    def run_until_first_step(*arguments):
        trainers, fit = [], Trainer.fit

        def stop_before_student(self):
            if self.title != "Student":
                return fit(self)
            trainers.append(self)
            raise TrainerCreatedError

        monkeypatch.setattr(Trainer, "fit", stop_before_student)
        with suppress(TrainerCreatedError):
            distill("--no-export", "--device", "cpu", "--set", "train.mixed_precision=false", *arguments)
        return trainers[0]

    return run_until_first_step


def run_steps_on_meta(trainer, monkeypatch):
    model, batch = trainer.model, next(trainer.loader.iterate_batches(0))
    teacher = {name: signal.to(META) for name, signal in batch.teacher.items()}
    targets = None if batch.targets is None else batch.targets.to(META)
    batch = Batch([pixels.to(META) for pixels in batch.images], teacher, targets)
    model.to(META).train().device = replace(model.device, torch_device=META)
    monkeypatch.setattr(
        sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"]
    )
    step = TrainStep(model, trainer.sampler)
    assert step.is_capturable
    with model.register_hooks():
        for index in (0, trainer.sampler.step_count - 1):  # in the first and the last phase
            step.begin_step(index)
            with RejectHostTensors():
                result = step(batch)
            assert result.values.is_meta and "loss" in result.names


@pytest.mark.parametrize("recipe", list_builtin_recipes())
def test_recipe_step_runs_on_meta_device(create_trainer, monkeypatch, recipe):
    small_dino = ("--set", "methods.dino.prototypes=16", "--set", "methods.dino.hidden=16") * (
        "dino" in recipe
    )
    no_teacher = ("--teacher", "") * (recipe == "papers/dino")
    run_steps_on_meta(
        create_trainer("--recipe", recipe, "--teacher-size", 48, *small_dino, *no_teacher), monkeypatch
    )


@pytest.mark.parametrize("recipe", ["default", "tat"])
def test_segmentation_step_runs_on_meta_device(create_trainer, monkeypatch, segmentation_data, recipe):
    settings = ("--recipe", recipe, "--data", segmentation_data, "--set", "teacher.finetune_epochs=1")
    run_steps_on_meta(create_trainer(*settings), monkeypatch)


@pytest.mark.parametrize(
    ("read_host", "message"),
    [(lambda loss: loss * loss.item(), "meta"), (lambda loss: loss * torch.tensor(2.0), "host")],
)
def test_meta_device_check_detects_host_use(create_trainer, monkeypatch, read_host, message):
    trainer, forward = create_trainer("--recipe", "kd"), KD.forward
    monkeypatch.setattr(KD, "forward", lambda self, step: {"soft": read_host(forward(self, step)["soft"])})
    with pytest.raises((AssertionError, RuntimeError), match=message):
        run_steps_on_meta(trainer, monkeypatch)


def test_default_step_compiles_to_one_graph_and_trains_like_eager(distill, monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: compile_function(
            function, backend=record_graph, fullgraph=True, **options
        ),
    )
    settings = ("--no-export", "--set", "cache.enabled=false")
    distill(*settings, "--out", "eager")
    assert not graphs
    assert "without torch.compile" not in distill(*settings, "--set", "train.compile=true").stderr
    first_epochs = [
        json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[0]) for run in ("run", "eager")
    ]
    state = load_file("run/student/model.safetensors")
    assert {value.item() for key, value in state.items() if "tracked" in key} == {
        6
    }  # no trial or validation batch
    assert len(graphs) == 2  # the live teacher, and the student with its losses
    assert first_epochs[0]["loss"] == pytest.approx(first_epochs[1]["loss"], rel=1e-3)


def test_failed_compilation_falls_back_to_eager(distill, monkeypatch):
    def fail_to_compile(*_):
        raise RuntimeError("no compiler")

    compile_function = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: compile_function(function, backend=fail_to_compile, **options),
    )
    assert "without torch.compile" in distill("--no-export", "--set", "train.compile=true").stderr


def test_plugin_method_gets_python_numbers_unless_it_opts_in(distill):
    Path("progress_methods.py").write_text(
        "from kdtool.methods.base import Method\n"
        "types = set()\n"
        "class Eager(Method):\n"
        "    def forward(self, step):\n"
        "        types.add((self.capturable, type(step.progress).__name__, type(step.epoch).__name__))\n"
        "        return {}\n"
        "class Captured(Eager):\n"
        "    capturable = True\n"
    )
    distill("--no-export", "--method", "progress_methods:Eager", "--method", "progress_methods:Captured")
    from progress_methods import types

    assert types == {(False, "float", "int"), (True, "Tensor", "Tensor")}


def test_sgd_accepts_a_parameter_whose_first_gradient_arrives_later(distill):
    settings = ("--set", "train.optimiser=sgd", "--set", "methods.dino.frozen_epochs=1", "--teacher", "")
    distill("--no-export", "--recipe", "dino", *settings)
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 2
