"""Read the `config.json` of a saved model or a hub repository."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from kdtool.config import validate_settings
from kdtool.models.errors import handle_load_errors
from kdtool.models.metadata import ModelMetadata, migrate_metadata
from kdtool.models.source import CONFIG_FILE, WEIGHTS_FILE, ModelSource
from kdtool.utils.errors import InputError
from kdtool.utils.files import read_text

METADATA_KEY = "kdtool"


def split_revision(source: ModelSource) -> tuple[str, str | None]:
    """Return the directory or repository ID of `source`, and its revision."""
    if source.kind != "hub":
        return source.target, None
    repository, _, revision = source.target.partition(":")[2].partition("@")
    return repository, revision or None


@cache
def _download_config(repository: str, revision: str | None) -> Path:
    return Path(hf_hub_download(repository, CONFIG_FILE, revision=revision))


def _find_config(source: ModelSource) -> Path | None:
    if source.kind == "hub":
        with handle_load_errors(source):
            return _download_config(*split_revision(source))
    if source.kind == "directory":
        return Path(source.target, CONFIG_FILE)
    if source.weights and source.weights.name == WEIGHTS_FILE:
        return source.weights.with_name(CONFIG_FILE)
    return None


def read_config(source: ModelSource) -> dict[str, Any]:
    """Return the content of the `config.json` that belongs to `source`, or {} if it has none."""
    file = _find_config(source)
    if file is None or not file.exists():
        return {}
    try:
        config = json.loads(read_text(file))
    except ValueError as error:
        raise InputError(f"'{file}' is damaged: invalid JSON ({error}).") from error
    if not isinstance(config, dict):
        raise InputError(f"'{file}' is damaged: expected a JSON object, got {type(config).__name__}.")
    if not source.weights and "factory" in config:
        raise InputError(
            f"'{source.name}' is built by the code {config['factory']}, which runs only if you name it. "
            f"If you trust it, give the model as {config['factory']}@{source.name}"
        )
    if not source.weights and not {"architecture", "model_type"} & set(config):
        raise InputError(
            f"'{file}' has no `architecture` or `model_type`, so '{source.name}' is not a timm or transformers model."
        )
    return config


def read_metadata(source: ModelSource) -> ModelMetadata | None:
    """Return the metadata that kdtool saved with the model, if any."""
    settings = read_config(source).get(METADATA_KEY)
    return validate_settings(ModelMetadata, migrate_metadata(settings)) if settings else None


def create_config(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the `config.json` entries that store `metadata`."""
    return {"label_names": metadata.classes, METADATA_KEY: metadata.model_dump(mode="json")}
