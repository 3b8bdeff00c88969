"""Export a network as one ONNX file, and verify its outputs against PyTorch."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from timm.utils import reparameterize_model

from kdtool.deploy.exporters.onnx_graph import InputSpec, convert_to_fp16
from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.models.network import Network
from kdtool.models.onnx_model import OnnxModel
from kdtool.utils.console import suppress_library_output
from kdtool.utils.errors import InputError, get_first_line

MIN_OPSET = 11
DEFAULT_OPSET = 18  # PyTorch's exporter writes this opset without conversion
MAX_FILE_BYTES = 2_000_000_000  # protobuf's limit
# Relative to the largest output.
FP32_TOLERANCE = 2e-3
FP16_TOLERANCE = 5e-2


def check_opset(opset: int) -> None:
    max_opset = onnx.defs.onnx_opset_version()
    if not MIN_OPSET <= opset <= max_opset:
        raise InputError(f"--opset must be from {MIN_OPSET} to {max_opset}, got {opset}.")


def prepare_for_export(network: Network) -> Network:
    """Return a CPU copy with its training-time branches reparameterized (MobileOne, FastViT, RepViT)."""
    # timm calls every attribute named `fuse`, which in a user's model may be a layer.
    has_only_library_modules = all(
        type(module).__module__.startswith(("timm.", "torch.", "kdtool.")) for module in network.modules()
    )
    return (reparameterize_model if has_only_library_modules else copy.deepcopy)(network.cpu().eval())


def trace_network(network: Network, opset: int = DEFAULT_OPSET) -> Any:
    """Return the `torch.onnx.ONNXProgram` of `network.model`, with a dynamic batch size."""
    example = torch.zeros(2, 3, *network.size)  # the exporter specializes an axis of length 1
    try:
        with suppress_library_output():
            return torch.onnx.export(
                network.model.eval(),
                (example,),
                input_names=["images"],
                output_names=[network.metadata.output],
                dynamic_shapes=({0: "batch"},),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ or error)
        raise InputError(f"PyTorch cannot export this model to ONNX: {cause}") from error


def _verify_outputs(network: Network, path: Path, batch_size: int | None, tolerance: float) -> float:
    """Return the largest absolute difference between the file's outputs and PyTorch's on random images."""
    exported = OnnxModel(path)
    reference = TorchPredictor(network)
    if exported.image_input.batch_size != batch_size:
        raise InputError(
            f"The model's code fixes the batch size at {exported.image_input.batch_size}, "
            "so it cannot be exported with a dynamic batch size."
        )
    max_difference = 0.0
    for image_count in (1, 3):
        crops = np.random.default_rng(image_count).integers(0, 256, (image_count, *network.size, 3), np.uint8)
        expected = reference(crops)
        difference = float(np.abs(exported(crops) - expected).max())
        if not difference <= tolerance * max(1.0, np.abs(expected).max()):
            raise InputError(
                f"Export failed: ONNX Runtime's outputs differ from PyTorch's by {difference:.3g}. "
                "An operator may export incorrectly; try another --opset, --precision or model."
            )
        max_difference = max(max_difference, difference)
    return max_difference


def write_onnx(
    network: Network,
    path: Path,
    opset: int = DEFAULT_OPSET,
    input_spec: InputSpec | None = None,
    fp16: bool = False,
) -> float:
    """Write `path` and return the largest difference from PyTorch's outputs.

    The file is verified after it is written, so `path` should be temporary.
    """
    if (byte_count := 4 * network.parameter_count) > MAX_FILE_BYTES:
        raise InputError(
            f"The model's weights take {byte_count / 1e9:.1f} GB; an ONNX file holds at most 2 GB."
        )
    model = trace_network(prepare_for_export(network), opset).model_proto
    actual_opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    input_spec = input_spec or InputSpec()
    input_spec.write_model(convert_to_fp16(model) if fp16 else model, network.metadata, path)
    try:
        if actual_opset != opset:  # the exporter only warns when the conversion fails
            raise onnx.checker.ValidationError(f"conversion from opset {actual_opset} failed")
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise InputError(
            f"This model cannot be written in opset {opset}: {get_first_line(error)}. Try --opset {DEFAULT_OPSET}."
        ) from error
    return _verify_outputs(network, path, input_spec.batch_size, FP16_TOLERANCE if fp16 else FP32_TOLERANCE)


def write_for_timing(network: Network, path: Path) -> Path:
    """Write an unverified file with external weights, which has no size limit."""
    trace_network(prepare_for_export(network)).save(path, external_data=True)
    return path
