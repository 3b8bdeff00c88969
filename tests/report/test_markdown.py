import os
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from kdtool.report.markdown import MARKER, append_markdown, check_markdown_path
from kdtool.utils.errors import InputError
from tests.support import run_cli


def test_markdown_is_appended_when_gate_is_missed(classification_run):
    Path("job.md").write_text("an earlier step, with no final newline")
    for _ in range(2):
        run_cli(
            "bench", classification_run, "--seconds", 0, "--max-latency-ms", 0, "--markdown", "job.md", code=3
        )
    html = MarkdownIt().enable("table").render(Path("job.md").read_text())
    assert html.count("<table>") == html.count("<strong>Gate missed") == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.onnx", b"\x08\x07\x12\x00"),
        ("model", b"\x08\x07\x12\x00"),
        ("labels.csv", b"path,label\na.png,red\n"),
        ("table", b"path,label\na.png,red\n"),
        ("summary.json", b"{}"),
        ("baseline", b'{\n  "models": []\n}'),
        ("recipe.yaml", b"seed: 1\n"),
        ("my-recipe", b"# Mine\nmethods:\n  kd:\n"),
        ("classes.txt", b"red\ngreen\n"),
        ("deploy", b"#!/bin/sh\n"),
        ("Makefile", b"all:\n"),
        (".gitignore", b"runs/\n"),
    ],
)
def test_other_files_are_refused_before_command_runs(name, content):
    Path(name).write_bytes(content)
    assert "is not a Markdown file" in run_cli("report", "missing", "--markdown", name, code=2).stderr
    assert Path(name).read_bytes() == content


def test_new_file_with_data_suffix_is_refused():
    with pytest.raises(InputError, match="is not a Markdown file"):
        check_markdown_path(Path("run/student.onnx"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("step_summary_5f0c", "passed,failed\n3,0\n"),
        ("5f0c", "Tests: 5 passed, 0 failed\nLint: passed, no warnings\n"),
        ("job.out", "from $GITHUB_STEP_SUMMARY\n"),
        ("notes.md", "# Notes\n"),
        ("tmp.AbC123", ""),
        ("result.txt", f"{MARKER}\n\nearlier output\n"),
        ("legacy.txt", "| class | accuracy |\n| --- | ---: |\n"),
    ],
)
def test_summaries_and_own_output_are_appended(name, content, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "job.out")
    Path(name).write_text(content)
    append_markdown(Path(name), "result\n")
    text = Path(name).read_text()
    assert text.startswith(content) and text.endswith("result\n")


def test_markdown_is_written_to_pipe():
    read_descriptor, write_descriptor = os.pipe()
    append_markdown(Path(f"/dev/fd/{write_descriptor}"), "result\n")
    os.close(write_descriptor)
    with os.fdopen(read_descriptor) as stream:
        assert stream.read() == "result\n"
