import os
import shutil
from pathlib import Path

import onnx
import pytest

from kdtool.deploy.exporters.checksum import check_replaceable
from kdtool.deploy.exporters.onnx_graph import InputSpec
from kdtool.models.metadata import ModelMetadata
from kdtool.utils.errors import InputError
from tests.support import run_cli, write_third_party_model

STORED_RUN = Path(__file__).parents[1] / "stored/format1/finished"


def write_export(path):
    model = onnx.load(write_third_party_model(path, ["n", 3, 8, 8]))
    return InputSpec().write_model(model, ModelMetadata(), Path(path))


def write_modified_export(path):
    model = onnx.load(write_export(path))
    model.graph.node[0].name = "optimized"
    onnx.save(model, path)


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: write_third_party_model(path, ["n", 3, 8, 8]),
        lambda path: Path(path).write_text("version https://git-lfs.github.com/spec/v1\n"),
        write_modified_export,
    ],
    ids=["third-party", "text", "modified"],
)
@pytest.mark.parametrize(
    ("path", "options"), [("production.onnx", ("--out", "production.onnx")), ("run/student.onnx", ())]
)
def test_export_rejects_output_that_kdtool_did_not_write(write_file, path, options, monkeypatch):
    shutil.copytree(STORED_RUN, "run")
    write_file(path)
    expected_bytes = Path(path).read_bytes()
    monkeypatch.setattr("kdtool.api.export.write_onnx", lambda *_: pytest.fail("the export started"))
    assert f"'{path}' exists" in run_cli("export", "run", *options, code=2).stderr
    assert Path(path).read_bytes() == expected_bytes


@pytest.mark.parametrize(
    "write_file",
    [
        write_export,
        lambda path: shutil.copy(STORED_RUN / "student.onnx", path),
        lambda path: Path(path).touch(),
    ],
    ids=["current", "release 0.1", "empty"],
)
def test_export_replaces_earlier_export(write_file):
    write_file("model.onnx")
    run_cli("export", STORED_RUN, "--out", "model.onnx", "--opset", 20)
    assert onnx.load("model.onnx").opset_import[0].version == 20


def test_check_replaceable_does_not_read_fifo():
    os.mkfifo("model.onnx")
    with pytest.raises(InputError, match="exists"):
        check_replaceable(Path("model.onnx"))
