from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.models.saving import save_network
from kdtool.utils.errors import InputError
from tests.models.support import (
    assert_head_is_linear,
    assert_head_is_replaceable,
    create_pixels,
    create_smooth_image,
    load_model,
    randomize_batch_norms,
)
from tests.support import run_cli

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}
CROP = {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}
# family: (model class, config settings, processor class, processor settings)
FAMILIES = {
    "vit": (
        "ViTForImageClassification",
        {**VIT, "intermediate_size": 16, "id2label": dict(enumerate("abcd"))},
        "ViTImageProcessor",
        SQUARE,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    ),
    "dinov2": (
        "Dinov2Model",
        VIT,
        "BitImageProcessor",
        {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
    ),
    "levit": (
        "LevitForImageClassificationWithTeacher",
        {"image_size": 64, "depths": [1, 1, 1]},
        "LevitImageProcessor",
        CROP,
    ),
    "poolformer": (
        "PoolFormerForImageClassification",
        {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]},
        "PoolFormerImageProcessor",
        CROP,
    ),
    "pp_lcnet": ("PPLCNetForImageClassification", {"scale": 0.25}, "PPLCNetImageProcessor", {}),
    "swiftformer": (
        "SwiftFormerForImageClassification",
        {"depths": [1, 1, 1, 1]},
        "ViTImageProcessor",
        SQUARE,
    ),
}


def save_model(family, **config_changes):
    """Save a tiny random model in the directory `family`, and return it with its processor."""
    model_name, config_settings, processor_name, processor_settings = FAMILIES[family]
    model_class = getattr(transformers, model_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**config_settings | config_changes))
    randomize_batch_norms(model)
    processor = getattr(transformers, processor_name)(**processor_settings)
    model.save_pretrained(family)
    processor.save_pretrained(family)
    return model.eval(), processor


@pytest.mark.parametrize(
    ("family", "classes"), [("vit", list("abcd")), ("resnet", ["0", "1"]), ("dinov2", [])]
)
def test_model_keeps_preprocessing_and_teaches(distill, family, classes):
    model, processor = save_model(family)
    network, image = load_model(family), create_smooth_image(90, 60)
    preprocess, expected = network.metadata.preprocess, processor(image, return_tensors="pt").pixel_values
    np.testing.assert_allclose(preprocess.normalize(preprocess.crop(image)[None]), expected, atol=0.04)
    assert network.metadata.classes == classes
    if classes:
        torch.testing.assert_close(network.model(expected), model(expected).logits)
    teacher = distill("--teacher", family, "--teacher-size", 48).json["teacher"]
    assert teacher["accuracy"] == 100 and teacher["latency_ms"] > 0
    distill("--teacher", family, "--recipe", "fitnet", "--no-export", "--out", "features")


@pytest.mark.parametrize("family", ["levit", "poolformer", "pp_lcnet", "swiftformer"])
def test_linear_head_is_read_replaced_and_saved(family):
    save_model(family)
    network = load_model(family)
    assert_head_is_linear(network)
    assert_head_is_replaceable(network)
    network.metadata = network.metadata.model_copy(update={"trained_on": "x" * 2**20})
    save_network(network, Path("saved"))
    loaded, pixels = load_model("saved"), create_pixels(network)
    assert loaded.metadata == network.metadata
    torch.testing.assert_close(loaded(pixels), network(pixels))


def test_poolformer_stages_are_not_patch_embeddings():
    save_model("poolformer")
    network = load_model("poolformer")
    assert [type(stage).__name__ for stage in network.adapter.find_stages([], network.size).values()][:3] == [
        "PoolFormerLayer"
    ] * 3


def test_non_square_processor_size_is_kept():
    model, _ = save_model("vit", image_size=(32, 64))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 64})
    processor.save_pretrained("vit")
    network, image = load_model("vit"), create_smooth_image(90, 60)
    assert network.size == (32, 64) and network.get_shapes()["stage4"] == (16, 4, 8)
    actual = TorchPredictor(network)(network.metadata.preprocess.crop(image)[None].copy())
    np.testing.assert_allclose(
        actual, model(**processor(image, return_tensors="pt")).logits.detach(), atol=1e-3
    )


@pytest.mark.parametrize(
    ("config", "problem_type"),
    [
        ({"problem_type": "multi_label_classification"}, "multi_label_classification"),
        ({"problem_type": "regression"}, "regression"),
        ({"id2label": {0: "age"}}, "regression"),
    ],
)
def test_predict_rejects_other_problem_types(data, config, problem_type):
    save_model("vit", **config)
    assert problem_type in run_cli("predict", "vit", data / "val/red/0.png", code=2).stderr
    with pytest.raises(InputError, match=problem_type):
        load_model("vit").require_classifier()


def test_multi_label_model_teaches_through_its_embedding(distill):
    labels = dict(enumerate(["blue", "green", "red"]))
    save_model("vit", problem_type="multi_label_classification", id2label=labels)
    options = ("--teacher", "vit", "--set", "teacher.adapt=finetune", "--no-export")
    assert distill(*options).json["teacher"]["accuracy"] == 100
    assert load_model("run/teacher").metadata.classes == ["blue", "green", "red"]


def test_missing_processor_file_is_named():
    save_model("vit")
    Path("vit/preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"no preprocessor_config\.json.*save_pretrained"):
        load_model("vit")


def test_fine_tuned_teacher_loads_with_same_accuracy(distill, data):
    save_model("dinov2")
    teacher = distill("--teacher", "dinov2", "--set", "teacher.adapt=finetune", "--no-export").json["teacher"]
    assert run_cli("eval", "run/teacher", "--data", data, "--json").json["accuracy"] == teacher["accuracy"]


@pytest.mark.parametrize("options", [("--student", "dinov2"), ("--teacher", "dinov2", "--method", "stkd")])
def test_model_is_rejected_as_student_or_peer(distill, options):
    save_model("dinov2")
    error = distill(*options, code=2).stderr
    assert "transformers" in error and "timm" in error


@pytest.mark.network
@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small"]
)
def test_hub_model_matches_transformers_pipeline(name):
    image, network = create_smooth_image(400, 300), load_model(name)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    with torch.no_grad():
        if network.metadata.classes:
            expected = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
        else:
            expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output
    actual = TorchPredictor(network)(network.metadata.preprocess.crop(image)[None].copy())
    assert np.corrcoef(actual[0, : expected.shape[1]], expected[0])[0, 1] > 0.999
