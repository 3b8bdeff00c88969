"""Resolve `--classes` against the names that a model already has."""

import re

from kdtool.models.metadata import ModelMetadata
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

# Published spellings of ImageNet's classes reuse a few names, such as "crane", at other indices.
CLASSES_PER_HOMONYM = 200


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _reorder_names(names: list[str], model_names: list[str]) -> list[str] | None:
    """Return `names` in the order of `model_names`, if they are a permutation apart from case and separators."""
    if sorted(names) == sorted(model_names):
        return model_names
    names_by_key = {_normalize_name(name): name for name in names}
    keys = list(map(_normalize_name, model_names))
    return [names_by_key[key] for key in keys] if sorted(names_by_key) == sorted(keys) else None


def resolve_output_names(metadata: ModelMetadata, names: list[str]) -> list[str]:
    """Return the name of each output. `names` may rename the outputs, but never moves one of their names."""
    if len(names) != len(metadata.classes):
        raise InputError(
            f"--classes lists {len(names)} names, but the model has {len(metadata.classes)} classes."
        )
    for model_names in (metadata.classes, *metadata.aliases) if metadata.named else ():
        if reordered := _reorder_names(names, model_names):
            if reordered != names:
                logger.warning("--classes lists the model's own names in another order. The model's is used.")
            return reordered
        keys = list(map(_normalize_name, model_names))
        key_indices = {key: index for index, key in enumerate(keys)}
        moved = [
            (name, index, key_indices[key])
            for index, name in enumerate(names)
            if (key := _normalize_name(name)) in key_indices and key != keys[index]
        ]
        if len(moved) > len(names) // CLASSES_PER_HOMONYM:
            name, index, model_index = moved[0]
            raise InputError(
                f"--classes gives the name '{name}' to output {index}, but the model has that name for output "
                f"{model_index}. List the names in the order of the outputs, or omit --classes."
            )
    return names
