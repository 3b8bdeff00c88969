from typing import Annotated

import typer

from kdtool.cli.options import create_flag
from kdtool.cli.runner import handle_errors, print_renderables


def command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this recipe.")] = None,
    resolved: Annotated[bool, create_flag("--resolved", "Show every setting, including defaults.")] = False,
) -> None:
    """List the recipes, or show one."""
    from kdtool import recipe
    from kdtool.report.tables import create_table
    from kdtool.utils.files import read_text

    with handle_errors():
        if name is None:
            rows = recipe.get_recipe_descriptions().items()
            print_renderables([create_table(["recipe", "use case"], rows, text_column_count=2)])
        elif resolved:
            from kdtool.methods.registry import expand_method_settings, resolve_methods

            loaded_recipe = recipe.load_recipe(name)
            resolved_recipe = expand_method_settings(loaded_recipe, resolve_methods(loaded_recipe))
            print_renderables([recipe.dump_recipe(resolved_recipe).rstrip()])
        else:
            print_renderables([read_text(recipe.find_recipe(name)).rstrip()])
