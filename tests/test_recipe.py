from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kdtool import recipe
from kdtool.methods.registry import expand_method_settings, resolve_methods
from kdtool.utils.errors import InputError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epochs: 1\n  epochs: 2", "set twice"),
        ("train: [", "Cannot read"),
        ("- a", "key: value"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("a: &x [1]\nb: *x", "alias"),
        ("a: !!python/object/apply:os.getcwd []", "Cannot read"),
        ("#" * 200_000, "too large"),
        ("format: 2", "'format'"),
        ("train: {weight_decay: yes}", "must be numeric"),
        ("train: {clip: none}", "write null"),
        ("seed: !!bool x", "Cannot read"),
        ("train: {epochs: 1}\ntrain.epochs: 2", "set twice"),
    ],
    ids=lambda value: value[:20],
)
def test_load_recipe_rejects_invalid_file(text, message):
    Path("r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        recipe.load_recipe("r.yaml")


def test_load_recipe_accepts_bom_crlf_exponents_and_empty_sections():
    Path("r.YML").write_bytes(
        "\ufefftrain:\r\n  learning_rate: 1e-3\r\nviews:\r\nmethods:\r\n  kd:\r\n".encode()
    )
    loaded = recipe.load_recipe("r.YML", recipe.parse_overrides(["methods.kd.temperature = 2e0"]))
    assert (loaded.train.learning_rate, resolve_methods(loaded)[0].config.temperature) == (0.001, 2)


def test_overrides_propagate_center_crop_and_parse_off_and_leading_zeros():
    overrides = recipe.parse_overrides(["views.centre=0.7", "views.jitter=off", "data.path=007"])
    loaded = recipe.load_recipe("default", overrides)
    assert (loaded.student.centre, loaded.views.jitter, loaded.data.path) == (None, 0, Path("007"))


def test_load_recipe_accepts_dotted_keys_leading_zeros_and_numeric_paths():
    Path("r.yaml").write_text(
        "train.epochs: 010\nviews.count: null\ndata: {path: 2024, unlabelled: 2024-05-01}"
    )
    loaded = recipe.load_recipe("r.yaml")
    assert (loaded.train.epochs, loaded.views.count) == (10, None)
    assert (loaded.data.path, loaded.data.unlabelled) == (Path("2024"), Path("2024-05-01"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(recipe.list_builtin_recipes())), st.floats(1e-9, 10), st.text(min_size=1))
def test_resolved_recipe_round_trips(name, learning_rate, model):
    loaded = recipe.load_recipe(name, {"train.learning_rate": learning_rate, "student.model": model})
    resolved = expand_method_settings(loaded, resolve_methods(loaded))
    Path("r.yaml").write_text(recipe.dump_recipe(resolved), encoding="utf-8")
    assert recipe.load_recipe("r.yaml") == resolved
