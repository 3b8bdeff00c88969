import shutil
from pathlib import Path

import numpy as np
import pytest

from kdtool.utils.errors import InputError
from tests.models.support import assert_head_is_replaceable, load_model
from tests.support import write_third_party_model


def test_load_network_opens_onnx_only_if_allowed():
    file = write_third_party_model("model.onnx", ["n", 3, 8, 8])
    with pytest.raises(InputError, match="is an ONNX file"):
        load_model(file)
    network = load_model(file, allow_onnx=True)
    assert (network.adapter.name, network.adapter.is_trainable, network.size) == ("onnx", False, (8, 8))
    assert network.get_shapes() == {"logits": (3,), "embedding": (3,)}
    assert_head_is_replaceable(network)


def test_onnx_teacher_uses_its_own_classes(distill, classification_run):
    file = shutil.copy(classification_run / "student.onnx", "teacher.onnx")
    result = distill("--teacher", file)
    assert "used as it is" in result.stderr and result.json["teacher"]["accuracy"] == 100
    assert result.json["teacher"]["bytes"] == Path(file).stat().st_size
    assert "'features'" in distill("--teacher", file, "--recipe", "tat", "--out", "other", code=2).stderr


def test_onnx_teacher_with_other_classes_gets_fitted_head(distill):
    file = write_third_party_model("model.onnx", ["n", 3, 8, 8], np.eye(3, 5, dtype=np.float32))
    result = distill("--teacher", file, "--no-export")
    assert "Fitting a head" in result.stderr and result.json["teacher"]["accuracy"] == 100
