"""Properties of a model that are known without building it or downloading its weights."""

from kdtool.models.adapters.registry import get_adapter_class
from kdtool.models.source import ModelSource
from kdtool.utils.errors import InputError


def has_weights(source: ModelSource) -> bool:
    return get_adapter_class(source).has_weights(source)


def require_weights(source: ModelSource) -> None:
    """Raise InputError if `source` has no pretrained weights, or names a repository that cannot be read."""
    if not has_weights(source):
        raise InputError(
            f"'{source.name}' has no pretrained weights. Train it first and give that run directory: "
            f"kdtool distill --recipe none --student {source.name} --data ..."
        )


def get_native_size(source: ModelSource) -> int:
    """Return the longer side of the model's default input size."""
    return max(get_adapter_class(source).get_input_size(source))


def has_fixed_size(source: ModelSource) -> bool:
    """Return whether the model is built for one input size, as most transformers are."""
    return get_adapter_class(source).has_fixed_size(source)


def supports_dynamic_size(source: ModelSource) -> bool:
    """Return whether `load_network` accepts the option `dynamic_img_size` for this model."""
    return get_adapter_class(source).supports_dynamic_size(source)
