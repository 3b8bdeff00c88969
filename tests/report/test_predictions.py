from pathlib import Path

import pytest

from tests.support import run_cli, write_third_party_model


def run_eval(data, code=0):
    options = ("--classes", "classes.txt", "--predictions", "out.csv")
    return run_cli("eval", "model.onnx", "--data", data, *options, code=code)


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_third_party_model("model.onnx", ["n", 3, 8, 8])


def test_class_names_are_escaped(writable_data):
    names = ["[red]x", "=1+1", "\x1b[2J:smile:"]
    for old_name, new_name in zip(("blue", "green", "red"), names, strict=True):
        (writable_data / "val" / old_name).rename(writable_data / "val" / new_name)
    Path("classes.txt").write_text("\n".join(names))
    stdout = run_eval(writable_data).stdout
    assert "[red]x" in stdout
    assert "\\x1b[2J:smile:" in stdout
    assert ",'=1+1,'=1+1," in Path("out.csv").read_text()


@pytest.mark.parametrize(
    "content",
    [
        b"path,label\na.png,red\n",
        b"path,label,prediction,confidence\na.png,red,red,0.93\n",
        b"path,label,prediction,confidence,comment\na.png,red,red,0.9300,blurred\n",
        "path,label\n".encode("utf-16"),
    ],
)
def test_foreign_file_is_not_replaced(data, content):
    Path("out.csv").write_bytes(content)
    assert "did not write" in run_eval(data, code=2).stderr
    assert Path("out.csv").read_bytes() == content


def test_empty_file_and_earlier_output_are_replaced(writable_data):
    Path("out.csv").touch()
    run_eval(writable_data)
    assert len(Path("out.csv").read_text().splitlines()) == 13
    (writable_data / "val/red/0.png").unlink()
    run_eval(writable_data)
    assert len(Path("out.csv").read_text().splitlines()) == 12
