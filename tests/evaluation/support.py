"""Models and data whose accuracy depends on the preprocessing."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from kdtool.data.preprocess import Preprocess
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_metadata import serialize_metadata

# The classes differ in brightness and in channel order, so every other convention misclassifies some of them.
CLASS_COLORS = {
    "black": (10, 10, 10),
    "brown": (120, 80, 40),
    "gray": (128, 128, 128),
    "navy": (40, 80, 120),
    "silver": (190, 190, 190),
    "white": (245, 245, 245),
}
RAW_PIXELS = {"scale": 1, "mean": (0, 0, 0), "std": (1, 1, 1)}
RAW_PIXEL_FLAGS = ("--preprocess", "scale=1", "--preprocess", "mean=[0,0,0]", "--preprocess", "std=[1,1,1]")


def write_color_images(directory, count, seed=0):
    """Write `count` noisy images per class, and `classes.txt` in the working directory."""
    rng = np.random.default_rng(seed)
    for name, color in CLASS_COLORS.items():
        Path(directory, name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(color, 4, (8, 8, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(Path(directory, name, f"{index}.png"))
    Path("classes.txt").write_text("\n".join(CLASS_COLORS))


def write_centroid_model(path, preprocess, disabled_classes=(), metadata=None):
    """Write an ONNX file that predicts the nearest class color after `preprocess`."""
    colors = np.array(list(CLASS_COLORS.values()), np.uint8)[:, None, None]
    centroids = Preprocess(**preprocess).normalize(colors)[:, :, 0, 0].astype(np.float32)
    bias = -(centroids**2).sum(1) / 2 - 1e9 * np.isin(list(CLASS_COLORS), disabled_classes)
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0),
            helper.make_node("Gemm", ["means", "weight", "bias"], ["logits"], transB=1),
        ],
        "centroids",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 8, 8])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(CLASS_COLORS)])],
        [
            numpy_helper.from_array(centroids, "weight"),
            numpy_helper.from_array(bias.astype(np.float32), "bias"),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    helper.set_model_props(model, serialize_metadata(metadata) if metadata else {})
    onnx.save(model, path)
    return path


def write_own_model(path, white_level=None, **fields):
    """Write the centroid model with kdtool's metadata. `fields` are those of `ModelMetadata`."""
    preprocess = Preprocess(height=8, width=8, white_level=white_level)
    metadata = ModelMetadata(preprocess=preprocess, classes=list(CLASS_COLORS), **fields)
    return write_centroid_model(path, {}, metadata=metadata)
