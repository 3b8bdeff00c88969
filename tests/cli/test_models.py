from tests.support import run_cli


def test_models_matches_published_parameter_and_mac_counts():
    models = {model["alias"]: model for model in run_cli("models", "--json").json["models"]}
    assert round(models["resnet50"]["params"] / 1e6, 1) == 25.6
    assert round(models["resnet50"]["macs"] / 1e9, 1) == 4.1
    assert round(models["vit_b"]["macs"] / 1e9, 1) == 17.6
