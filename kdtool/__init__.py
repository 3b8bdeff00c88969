"""Distil a large vision model into a small, fast one.

Each function implements a command and returns the object that its `--json` prints. The functions are imported
lazily, because some of them import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kdtool.utils.errors import InputError

__all__ = ["InputError", "bench", "distill", "evaluate", "export", "predict"]

if TYPE_CHECKING:
    from kdtool.api.bench import bench
    from kdtool.api.distill import distill
    from kdtool.api.evaluate import evaluate
    from kdtool.api.export import export
    from kdtool.api.predict import predict
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'kdtool' has no attribute '{name}'")
        return getattr(import_module(f"kdtool.api.{name}"), name)
