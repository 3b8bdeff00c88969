"""Find the methods that a recipe names. A new built-in method needs no entry here: its file is enough."""

import importlib
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import kdtool.methods
from kdtool.config import Recipe, ViewsConfig, validate_settings
from kdtool.methods.base import Method, MethodConfig
from kdtool.utils.errors import InputError, format_list, suggest_name
from kdtool.utils.plugins import import_attribute, is_import_path


@dataclass(frozen=True)
class MethodSpec:
    name: str
    method_class: type[Method]
    config: MethodConfig


def list_builtin_methods() -> dict[str, type[Method]]:
    methods = {}
    for module_info in pkgutil.iter_modules(kdtool.methods.__path__):
        module = importlib.import_module(f"kdtool.methods.{module_info.name}")
        for value in vars(module).values():
            if value in Method.__subclasses__() and value.__module__ == module.__name__:
                methods[module_info.name] = value
    return methods


def _find_method(name: str, trusted: Collection[str]) -> type[Method]:
    if not is_import_path(name):
        known = list_builtin_methods()
        if name not in known:
            raise InputError(
                f"Unknown method '{name}'.{suggest_name(name, known)} There are {format_list(known, 30)}."
            )
        return known[name]
    if name not in trusted:
        raise InputError(f"The recipe would run the code {name}. If you trust it, add: --method {name}")
    method_class = import_attribute(name)
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(f"'{name}' must be a subclass of kdtool.methods.base.Method.")
    return method_class


def resolve_methods(recipe: Recipe, trusted: Collection[str] = ()) -> list[MethodSpec]:
    """`trusted` holds the `module:Class` names that the user typed."""
    specs = []
    for name, settings in recipe.methods.items():
        method_class = _find_method(name, trusted)
        specs.append(
            MethodSpec(
                name, method_class, validate_settings(method_class.Config, settings or {}, f"methods.{name}.")
            )
        )
    if len(specs) > 1 and (
        label_free := [method.name for method in specs if not method.method_class.needs_labels]
    ):
        raise InputError(
            f"The method {label_free[0]} trains an embedding model and cannot be combined with others."
        )
    return specs


def get_default_settings(specs: list[MethodSpec]) -> dict[str, Any]:
    """Return the value that each setting had in runs that were stored before it existed."""
    fields = {
        method.name: method.method_class.Config.model_construct().model_dump(mode="json") for method in specs
    }
    return Recipe(methods=dict(fields), views=ViewsConfig(resize=None)).model_dump(mode="json")


def expand_method_settings(recipe: Recipe, specs: list[MethodSpec]) -> Recipe:
    """Return the recipe with every setting of its methods written out."""
    settings = {method.name: method.config.model_dump(mode="json") for method in specs}
    return recipe.model_copy(update={"methods": settings})
