"""Find, read, override and write recipe files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from kdtool.config import Recipe, validate_settings
from kdtool.utils.errors import InputError, require_path, suggest_name
from kdtool.utils.files import read_text

MAX_RECIPE_BYTES = 100_000
MAX_NESTING_DEPTH = 8

# The recipes are inside the package in a wheel, and next to it in a checkout.
_PACKAGE_DIRECTORY = Path(__file__).parent
RECIPE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "recipes"
    if (_PACKAGE_DIRECTORY / "recipes").is_dir()
    else _PACKAGE_DIRECTORY.parent / "recipes"
)


class _RecipeLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.YAMLError(f"'{key.value}' is set twice (line {key.start_mark.line + 1})")
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal_int(self, node: yaml.ScalarNode) -> int | str:
        """Keep 010, which YAML 1.1 parses as 8, as a string: 10 in a numeric setting, and 010 in a path."""
        value = self.construct_yaml_int(node)
        return value if str(value) == node.value else node.value


_RecipeLoader.add_constructor("tag:yaml.org,2002:int", _RecipeLoader.construct_decimal_int)


def _parse_yaml(text: str, source: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _RecipeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING_DEPTH:
                raise yaml.YAMLError(f"the document nests deeper than {MAX_NESTING_DEPTH} levels")
            if isinstance(event, yaml.AliasEvent):  # a few aliases can expand to gigabytes
                raise yaml.YAMLError(
                    f"aliases are not supported; replace the alias *{event.anchor} by its value"
                )
        return yaml.load(text, _RecipeLoader)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"Cannot read {source}: {error}") from None


def list_builtin_recipes() -> dict[str, Path]:
    files = sorted(RECIPE_DIRECTORY.rglob("*.yaml"), key=lambda file: (len(file.parts), file.stem))
    return {file.relative_to(RECIPE_DIRECTORY).with_suffix("").as_posix(): file for file in files}


def get_recipe_descriptions() -> dict[str, str]:
    """Return the first line of each built-in recipe, by name."""
    return {
        name: read_text(file).splitlines()[0].removeprefix("# ")
        for name, file in list_builtin_recipes().items()
    }


def find_recipe(name: str) -> Path:
    recipes = list_builtin_recipes()
    if name.lower() in recipes:
        return recipes[name.lower()]
    if Path(name).is_file() or Path(name).suffix.lower() in (".yaml", ".yml"):
        return require_path(Path(name), "The recipe")
    raise InputError(
        f"Unknown recipe '{name}'.{suggest_name(name, recipes)} `kdtool recipes` lists them all."
    )


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator or not key.strip():
            raise InputError(f"'{pair}' is not KEY=VALUE. For example: train.epochs=20")
        overrides[key.strip()] = _parse_yaml(value, f"the value in '{pair}'")
    return overrides


def _set_nested_value(settings: dict[str, Any], key: str, value: Any, overwrite: bool = True) -> None:
    # In `methods.package.module:Class.weight`, the dots before the colon are part of the module name.
    plugin_match = re.fullmatch(r"methods\.([\w.]+:\w+)(?:\.(.+))?", key)
    *sections, leaf = ["methods", *filter(None, plugin_match.groups())] if plugin_match else key.split(".")
    for section in sections:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise InputError(f"Cannot set '{key}': '{section}' is a value, not a group of settings.")
    if leaf in settings and not overwrite:
        raise InputError(f"'{key}' is set twice in the recipe.")
    settings[leaf] = value


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    path = find_recipe(name)
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"'{path}' is too large for a recipe: the limit is {MAX_RECIPE_BYTES} bytes.")
    settings = _parse_yaml(read_text(path), f"the recipe '{path}'")
    if not isinstance(settings, dict):
        raise InputError(
            f"The recipe '{path}' must contain `key: value` lines. See `kdtool recipes default`."
        )
    # An empty section parses as None.
    settings = {key: value for key, value in settings.items() if value is not None or "." in str(key)}
    for key in [key for key in settings if "." in str(key)]:  # dotted keys, as in --set
        _set_nested_value(settings, str(key), settings.pop(key), overwrite=False)
    overrides = dict(overrides or {})
    if "views.centre" in overrides:  # the override takes precedence over the recipe's `student.centre`
        overrides.setdefault("student.centre", None)
    for key, value in overrides.items():
        _set_nested_value(settings, key, value)
    return validate_settings(Recipe, settings)


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def iterate_differences(
    old: Mapping[str, Any], new: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    """Describe each key whose value differs. A key that `old` lacks is compared with its value in `defaults`."""
    for key in {**old, **new}:
        old_value, new_value = old.get(key, defaults.get(key)), new.get(key)
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            yield from iterate_differences(old_value, new_value, defaults.get(key, {}), f"{prefix}{key}.")
        elif old_value != new_value:
            yield f"{prefix}{key} was {old_value} and is now {new_value}"
