from kdtool import recipe
from tests.support import run_cli


def test_recipes_command_lists_and_prints_recipes():
    assert all(name in run_cli("recipes").stdout for name in ("default", "kd", "none", "papers/tat"))
    assert run_cli("recipes", "kd").stdout == recipe.find_recipe("kd").read_text()
    assert "temperature: 4.0" in run_cli("recipes", "kd", "--resolved").stdout
