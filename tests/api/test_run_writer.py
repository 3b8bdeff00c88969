import json
import os
import shutil
from itertools import count
from pathlib import Path

import onnx
import pytest
from filelock import FileLock

from kdtool.api import run_writer
from kdtool.run_directory import RunDirectory
from kdtool.utils.files import list_files, write_text
from tests.support import interrupt_at_step, read_student_weights, run_cli

STORED_RUNS = Path(__file__).parents[1] / "stored/format1"
USER_FILES = (
    "notes.txt",
    "student-custom.onnx",
    "student/.git/HEAD",
    "student/LICENSE",
    "teacher/config.json",
    "teacher/model.safetensors",
    "checkpoint/best.pt",
    "checkpoint/teacher.safetensors",
    "tensorboard/notes.txt",
    "tensorboard/control/notes.txt",
)


def read_files(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in list_files(Path(directory))}


def append_text(file, text="\nuser edit\n"):
    Path(file).write_text(Path(file).read_text() + text)
    return Path(file).read_text()


def write_stub_run(run, content, overwrite=False):
    """Write a minimal run without training. Each file contains `content`."""
    run_writer.check_run_directory(run, not overwrite, overwrite, [])
    with run_writer.lock_run_directory(run):
        run_writer.start_run(run, {"seed": content}, {}, content, {content.encode()}, overwrite)
        active_run = run_writer.get_active_run(run)
        with run_writer.write_student(active_run) as directory:
            for name in ("config.json", "model.safetensors"):
                write_text(directory / name, content)
        run_writer.write_model_card(active_run, content)
        run_writer.finish_run(run, content)


def test_run_is_replaced_only_with_overwrite(distill):
    distill("--no-export")
    old_weights = read_student_weights("run")
    assert "--overwrite" in distill("--no-export", "--seed", 1, code=2).stderr
    assert "overwritten" in distill("--teacher", "run", "--overwrite", code=2).stderr
    distill("--overwrite", "--set", "train.epoch=1", code=2)
    assert read_student_weights("run") == old_weights
    distill("--no-export", "--seed", 1, "--overwrite")
    assert read_student_weights("run") != old_weights


def test_overwrite_rejects_directory_that_is_not_a_run(distill):
    Path("run/student").mkdir(parents=True)
    assert "is not a run" in distill("--overwrite", code=2).stderr


def test_locked_directory_rejects_second_run(distill):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "Another run" in distill(code=2).stderr


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_user_files_and_edited_model_card_are_kept(distill, flag):
    distill("--no-export")
    for name in USER_FILES:
        write_text(Path("run", name), "user content")
    card, recipe = append_text("run/student/README.md"), append_text("run/recipe.yaml", "# user edit\n")
    for _ in range(2):
        distill(flag, "--no-export")
    assert {Path("run", name).read_text() for name in USER_FILES} == {"user content"}
    assert Path("run/student/README.md").read_text() == card
    assert card.startswith(Path("run/model-card.md").read_text())
    assert [file.read_text() for file in Path("run").rglob("*.edited*")] == [recipe]


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_edited_output_is_refused_before_training(distill, flag):
    distill("--no-export")
    for name in ("report.html", "details.json", "summary.json", "student.onnx", "student/model.safetensors"):
        file = Path("run", name)
        content = (file.read_bytes() if file.exists() else b"") + b"user content"
        file.write_bytes(content)
        assert name in distill(flag, "--no-export", code=2).stderr
        assert file.read_bytes() == content
        file.unlink()


def test_resume_keeps_edited_configuration_and_backs_up_edited_metrics(distill):
    distill("--no-export")
    config, metrics = append_text("run/student/config.json", "\n"), append_text("run/metrics.jsonl")
    assert distill("--resume", "--control", "--no-export").json["control"]
    assert Path("run/student/config.json").read_text() == config
    assert Path("run/metrics.edited.jsonl").read_text() == metrics
    assert "config.json" in distill("--overwrite", "--no-export", code=2).stderr


def test_overwrite_removes_only_own_obsolete_files(distill):
    distill("--control", "--set", "teacher.adapt=finetune")
    run_cli("export", "run", "--out", "run/student.onnx", "--batch-size", 1)
    run_cli("report", "run", "--no-thumbnails")
    shutil.copy("run/student.onnx", "run/student-batch1.onnx")
    model = onnx.load("run/student.onnx")
    model.doc_string = "modified by another tool"
    onnx.save(model, "run/student-int8.onnx")
    distill("--overwrite", "--no-export")
    distill("--out", "expected", "--no-export")
    names, expected_names = (
        {name.split(".tfevents")[0] for name in read_files(run)} for run in ("run", "expected")
    )
    assert names == expected_names | {"student-int8.onnx"}
    assert len(list(Path("run/tensorboard/student").iterdir())) == 1


def test_old_run_is_intact_until_overwrite_finishes(distill, data, monkeypatch):
    distill("--no-export")
    old_files = read_files("run")
    diverging = ("--set", "train.learning_rate=1e30", "--set", "train.optimiser=sgd")
    distill("--no-export", "--overwrite", *diverging, code=2)
    interrupt_at_step(monkeypatch, 1)
    distill("--no-export", "--overwrite", "--seed", 1, code=130)
    assert old_files.items() <= read_files("run").items()
    assert run_cli("eval", "run", "--data", data, "--json").json["images"] == 12
    assert "unfinished --overwrite" in distill("--no-export", "--resume", code=2).stderr
    assert distill("--no-export", "--resume", "--seed", 1).json["out"] == "run"
    distill("--no-export", "--seed", 1, "--out", "uninterrupted")
    assert read_student_weights("run") == read_student_weights("uninterrupted")
    assert not RunDirectory(Path("run")).pending.path.exists()


@pytest.mark.parametrize("has_old_run", [False, True])
def test_run_resumes_after_kill_at_each_file_operation(has_old_run, monkeypatch):
    """A snapshot of the directory before each rename or deletion stands for a kill at that moment."""
    run, snapshots, numbers = RunDirectory(Path("run")), [], count()
    if has_old_run:
        write_stub_run(run, "old")
        run.model_card.write_text("user edit")

    def take_snapshot_before(operation):
        def call_wrapped(*args, **kwargs):
            snapshots.append(RunDirectory(shutil.copytree(run.path, Path(f"snapshot-{next(numbers)}"))))
            return operation(*args, **kwargs)

        return call_wrapped

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, take_snapshot_before(getattr(os, name)))
        write_stub_run(run, "new", overwrite=has_old_run)
    expected = read_files("run")
    assert expected["student/README.md"] == (b"user edit" if has_old_run else b"new")
    assert len(snapshots) > 10
    for snapshot in snapshots:
        if has_old_run:
            assert (
                read_student_weights(snapshot.path) == b"old" or read_student_weights(snapshot.path) == b"new"
            )
        is_started = run_writer.get_active_run(snapshot).read_inputs().get("seed") != "old"
        write_stub_run(snapshot, "new", overwrite=not is_started)
        files = read_files(snapshot.path)
        assert json.loads(files.pop(".manifest.json")) == json.loads(expected[".manifest.json"])
        assert files == {name: content for name, content in expected.items() if name != ".manifest.json"}


@pytest.mark.parametrize("name", ["dino-finished", "segmentation-finished", "transformers-finished"])
def test_overwrite_replaces_unedited_legacy_run(name):
    run = RunDirectory(shutil.copytree(STORED_RUNS / name, Path("run")))
    write_stub_run(run, "new", overwrite=True)
    write_stub_run(RunDirectory(Path("expected")), "new")
    assert read_files("run").keys() == read_files("expected").keys()
    assert run.model_card.read_text() == "new"


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("# model", "# Flowers"),
        ("tags:", "license: mit\ntags:"),
        ("83.3%", "83%"),
        ("this model.\n", "this model.\n."),
    ],
)
def test_overwrite_keeps_edited_legacy_model_card(old_text, new_text):
    run = RunDirectory(shutil.copytree(STORED_RUNS / "dino-finished", Path("run")))
    card = run.model_card.read_text().replace(old_text, new_text)
    run.model_card.write_text(card)
    write_stub_run(run, "new", overwrite=True)
    assert (run.model_card.read_text(), run.alternate_model_card.read_text()) == (card, "new")


def test_remove_tensorboard_events_keeps_user_files(classification_run):
    run = RunDirectory(shutil.copytree(classification_run, Path("run")))
    write_text(run.get_tensorboard_directory("student") / "notes.txt", "user content")
    run.remove_tensorboard_events("student")
    assert [file.name for file in run.get_tensorboard_directory("student").iterdir()] == ["notes.txt"]


def test_user_model_in_teacher_directory_of_unfinished_run_is_kept(distill, classification_run, monkeypatch):
    options = ("--no-export", "--set", "teacher.adapt=finetune")
    interrupt_at_step(monkeypatch, 1)
    distill(*options, code=130)
    shutil.copytree(classification_run / "student", "run/teacher")
    user_files = read_files("run/teacher")
    distill(*options, "--resume")
    files = read_files("run/teacher")
    assert files["model.edited.safetensors"] == user_files["model.safetensors"] != files["model.safetensors"]
    assert (files["config.edited.json"], files["README.md"]) == (
        user_files["config.json"],
        user_files["README.md"],
    )
    distill(*options, "--resume")
    assert read_files("run/teacher").keys() == files.keys()
