"""`ModelMetadata` as the key-value properties of an ONNX file."""

import json
from collections.abc import Mapping
from pathlib import Path

from kdtool.models.metadata import ModelMetadata, migrate_metadata
from kdtool.utils.errors import InputError

METADATA_KEY = "kdtool"
_PUBLIC_KEYS = ("classes", "preprocess")  # separate properties, for programs that do not use kdtool


def serialize_metadata(metadata: ModelMetadata) -> dict[str, str]:
    fields = metadata.model_dump(mode="json")
    return {key: json.dumps(fields.pop(key)) for key in _PUBLIC_KEYS} | {METADATA_KEY: json.dumps(fields)}


def deserialize_metadata(properties: Mapping[str, str], path: Path) -> ModelMetadata:
    try:
        public_fields = {key: json.loads(properties[key]) for key in _PUBLIC_KEYS}
        return ModelMetadata(**migrate_metadata({**json.loads(properties[METADATA_KEY]), **public_fields}))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"The metadata of '{path}' is damaged, or from a newer kdtool.") from error
