"""Load the network that a model source refers to, at a given input size."""

from typing import Any

from kdtool.data.image_size import ImageSize
from kdtool.models.adapters.registry import get_adapter_class
from kdtool.models.config_file import read_metadata
from kdtool.models.configs import require_weights
from kdtool.models.errors import SizeError
from kdtool.models.network import Network
from kdtool.models.source import ModelSource
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, get_first_line


def _validate_size(network: Network, source: ModelSource, native_size: ImageSize) -> None:
    size, multiple = network.size, network.size_multiple
    if size != native_size and (size.height % multiple or size.width % multiple):
        nearest = ImageSize(*(max(multiple, round(side / multiple) * multiple) for side in size))
        raise SizeError(
            f"'{source.name}' needs a size that is a multiple of {multiple}: try {nearest}.", nearest
        )
    if error := network.get_size_error(size):
        raise SizeError(
            f"'{source.name}' cannot take RGB images of {size} px; its default size is {native_size}. "
            f"The forward pass failed with: {get_first_line(error)}",
            native_size,
        ) from error


def load_network(
    source: ModelSource,
    input_size: ImageSize | None = None,
    pretrained: bool = True,
    *,
    allow_onnx: bool = False,
    warn_if_assumed: bool = True,
    **options: Any,
) -> Network:
    """Return the network in eval mode, at `input_size` or else its own. `options` go to timm's constructor.

    A caller that reports assumed preprocessing itself passes `warn_if_assumed=False`.
    """
    if source.kind == "onnx" and not allow_onnx:
        raise InputError(f"'{source.name}' is an ONNX file. This needs a run directory or a PyTorch model.")
    if pretrained:
        require_weights(source)
    network = get_adapter_class(source).load(source, input_size, pretrained, options).eval()
    native_size = network.size
    if input_size:
        network.set_preprocess(**input_size._asdict())
    network.use_channels_last()
    _validate_size(network, source, native_size)
    network.metadata = network.adapter.describe_outputs(network, source)
    if warn_if_assumed and pretrained and source.weights and not read_metadata(source):
        preprocess = network.metadata.preprocess
        logger.warning(
            f"'{source.weights.name}' does not store its normalization. Unless it is overridden, the "
            f"architecture's default is assumed: mean={preprocess.mean}, std={preprocess.std}."
        )
    return network.eval()


def load_network_at_nearest_size(
    source: ModelSource, size: ImageSize | None, pretrained: bool = True, **options: Any
) -> Network:
    """Load at `size`, or at the nearest supported size. For sizes that the user did not choose."""
    try:
        return load_network(source, size, pretrained, **options)
    except SizeError as error:
        return load_network(source, error.suggested_size, pretrained, **options)
