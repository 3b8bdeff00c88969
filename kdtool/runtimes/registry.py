"""Select the runtime for a model file. A runtime's library is imported only when it is used."""

from importlib import import_module
from pathlib import Path

from kdtool.hardware.system import count_usable_cpus
from kdtool.runtimes.base import Runtime

# File suffix -> (module in this package, class).
RUNTIMES = {".onnx": ("onnx_runtime", "OnnxRuntime")}
DEFAULT_SUFFIX = ".onnx"


def get_runtime_class(suffix: str = DEFAULT_SUFFIX) -> type[Runtime]:
    module_name, class_name = RUNTIMES[suffix.lower()]
    return getattr(import_module(f"kdtool.runtimes.{module_name}"), class_name)


def load_runtime(path: Path, thread_count: int | None = None, provider: str = "cpu") -> Runtime:
    """Load `path` in the runtime of its format. `thread_count` defaults to all usable CPUs."""
    return get_runtime_class(path.suffix).load(path, thread_count or count_usable_cpus(), provider)
