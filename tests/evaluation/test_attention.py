from pathlib import Path

import numpy as np
from PIL import Image

from kdtool.evaluation.attention import compute_attention_maps
from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.models.loading import load_network
from kdtool.models.source import resolve_model
from tests.support import run_cli


def test_attention_maps_equal_the_unfused_weights(models):
    predictor, recorded = TorchPredictor(load_network(resolve_model(str(models["vit"])))), []
    attention = predictor.network.model.blocks[-1].attn
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda module, inputs, weights: recorded.append(weights))
    maps = compute_attention_maps(
        predictor, np.random.default_rng(0).integers(0, 256, (2, 48, 48, 3), np.uint8)
    )
    np.testing.assert_allclose(maps.reshape(2, 2, 9), recorded[0][:, :, 0, 1:], atol=1e-6)


def test_attention_writes_one_panel_per_head(models, data):
    result = run_cli("eval", models["vit"], "--data", data, "--knn", "--attention", "maps", "--json").json
    assert (result["accuracy"], result["classifier"]) == (100, "knn")
    assert [Image.open(path).size for path in Path("maps").iterdir()] == [(3 * 48, 48)] * 12


def test_attention_rejects_a_cnn(models, data):
    outcome = run_cli("eval", models["cnn"], "--data", data, "--knn", "--attention", "maps", code=2)
    assert "vision transformer" in outcome.stderr


def test_attention_needs_no_labels(models, data):
    command = ("eval", models["vit"], "--data", data / "train/red", "--attention", "maps", "--json")
    assert run_cli(*command).json["accuracy"] is None
    assert len(list(Path("maps").iterdir())) == 8
    run_cli(*command, "--min-accuracy", 2, code=2)


def test_attention_replaces_only_its_own_files(models, data):
    command = ("eval", models["vit"], "--data", data / "train/red", "--attention", "maps")
    run_cli(*command)
    run_cli(*command)
    path = next(Path("maps").iterdir())
    path.write_text("notes")
    assert "did not write" in run_cli(*command, code=2).stderr
    assert path.read_text() == "notes"
