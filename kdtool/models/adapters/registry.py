"""Select the adapter for a model source."""

from kdtool.models.adapters.base import ModelAdapter
from kdtool.models.adapters.factory import FactoryAdapter
from kdtool.models.adapters.onnx import OnnxAdapter
from kdtool.models.adapters.timm import TimmAdapter
from kdtool.models.adapters.transformers import TransformersAdapter
from kdtool.models.segmenter import SegmenterAdapter
from kdtool.models.source import ModelSource

# The first match is used.
ADAPTERS = (OnnxAdapter, FactoryAdapter, SegmenterAdapter, TimmAdapter, TransformersAdapter)


def get_adapter_class(source: ModelSource) -> type[ModelAdapter]:
    return next(adapter_class for adapter_class in ADAPTERS if adapter_class.matches(source))
