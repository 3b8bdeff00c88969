from pathlib import Path

import numpy as np
import onnx
import torch

from kdtool.deploy.exporters.onnx import write_onnx
from kdtool.deploy.quantization import quantizer
from kdtool.methods.qat import SimulatedInt8
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from kdtool.models.onnx_model import OnnxModel
from tests.support import list_int8_convolutions, run_cli


def test_simulation_reproduces_most_of_onnx_runtime_quantization_error():
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Hardswish(), nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8),
              nn.ReLU(), nn.Conv2d(8, 40, 6), nn.Flatten(), nn.Linear(40, 9)]  # fmt: skip
    layers[1].weight.data = torch.logspace(-1, 2, 8)
    # Unequal channel scales, as in MobileNetV3.
    layers[3].weight.data /= layers[1].weight.data.view(8, 1, 1, 1)
    network = Network(nn.Sequential(*layers), ModelMetadata()).eval()
    network.set_preprocess(height=10, width=10)
    write_onnx(network, Path("float.onnx"))
    images = network.metadata.preprocess.normalize(
        np.random.default_rng(0).integers(0, 256, (32, 10, 10, 3), np.uint8)
    )
    onnx.save(quantizer.Quantizer(onnx.load("float.onnx"), images).quantize_static(), "int8.onnx")
    int8_logits = OnnxModel(Path("int8.onnx")).runtime.run({"images": np.ascontiguousarray(images)})[0]
    with torch.no_grad():
        fp32_logits = network.model(torch.from_numpy(images)).numpy()
        with SimulatedInt8():
            simulated_logits = network.model(torch.from_numpy(images)).numpy()
    assert np.abs(simulated_logits - int8_logits).mean() < 0.5 * np.abs(fp32_logits - int8_logits).mean()


def test_qat_exports_int8_and_reports_its_accuracy(distill, data):
    schedule_arguments = ("--epochs", 10, "--set", "train.learning_rate=0.01")
    student = distill("--recipe", "qat", *schedule_arguments).json["student"]
    assert all(list_int8_convolutions("run/student.onnx")) and student["precision"] == "int8"
    assert (
        student["accuracy"]
        == run_cli("eval", "run/student.onnx", "--data", data, "--json").json["accuracy"]
        > 60
    )
    assert run_cli("export", "run", "--json").json["path"] == "run/student-fp32.onnx"


def test_simulation_freezes_batch_norm_statistics():
    norm, x = torch.nn.BatchNorm2d(2).train(), 5 + torch.randn(4, 2, 3, 3)
    with SimulatedInt8():
        torch.testing.assert_close(norm(x), x, atol=1e-3, rtol=0)
    assert norm.running_mean.tolist() == [0, 0]


def test_simulation_quantizes_in_place_addition():
    x, y = torch.randn(2, 2, 50, generator=torch.Generator().manual_seed(0))
    with SimulatedInt8():
        out_of_place, in_place = x + y, x.clone()
        in_place += y
    assert torch.equal(out_of_place, in_place) and not torch.equal(out_of_place, x + y)
