"""Resolve a model name to its source: a timm name, a hub repository, a path or a factory."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kdtool.utils.errors import InputError, require_path, suggest_name
from kdtool.utils.plugins import import_attribute, is_import_path

ALIASES = {
    "vit_b": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "vit_s": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit_t": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "deit_t": "deit_tiny_patch16_224.fb_in1k",
    "dino_s": "vit_small_patch16_224.dino",
    "swin_t": "swin_tiny_patch4_window7_224.ms_in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "mobilenetv3_small": "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv4_small": "mobilenetv4_conv_small.e2400_r224_in1k",
}
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


@dataclass(frozen=True)
class ModelSource:
    name: str  # as given by the user
    kind: Literal["timm", "hub", "directory", "code", "onnx"]
    target: str  # a timm name, a hub name, a path or `module:function`
    weights: Path | None = None  # from `ARCHITECTURE@WEIGHTS`

    @property
    def is_builtin(self) -> bool:
        return self.kind == "timm" and self.weights is None

    @property
    def slug(self) -> str:
        """The name, reduced to characters that are valid in a file name."""
        return re.sub(r"[^\w-]+", "_", Path(self.name.partition("@")[0]).name).strip("_") or "model"

    @property
    def absolute_name(self) -> str:
        """The name with absolute paths, valid from any working directory."""
        if self.weights:
            return f"{self.name.partition('@')[0]}@{self.weights.absolute()}"
        return str(self.location.absolute()) if self.location else self.name

    @property
    def location(self) -> Path | None:
        """The local file or directory that holds the weights, if any."""
        return Path(self.target) if self.kind in ("directory", "onnx") else self.weights


def is_factory_name(name: str) -> bool:
    return is_import_path(name.partition("@")[0]) and not name.startswith("hf_hub:")


def _find_model_directory(path: Path) -> Path | None:
    return next(
        (directory for directory in (path / "student", path) if (directory / CONFIG_FILE).is_file()), None
    )


def _require_file(path: Path, description: str) -> Path:
    if not (path := require_path(path, description)).is_file():  # opening a FIFO would block
        raise InputError(f"{description} '{path}' is not a regular file.")
    return path


def resolve_model(name: str) -> ModelSource:
    """Validate `name` without downloading anything. Resolving a path does not import torch."""
    path = Path(name.removeprefix("local-dir:")).expanduser()
    if name.startswith(("hf-hub:", "hf_hub:")):
        return ModelSource(name, "hub", name)
    if path.suffix.lower() == ".onnx":
        return ModelSource(name, "onnx", str(_require_file(path, "The model")))
    if directory := _find_model_directory(path):
        return ModelSource(name, "directory", str(directory))

    architecture, _, weights = name.partition("@")
    if weights and not path.exists() and "/" not in architecture:
        source, file = resolve_model(architecture), require_path(Path(weights), "The weights file")
        if source.kind not in ("timm", "code"):
            raise InputError(f"In '{name}', the part before @ must be a timm name or module:function.")
        if file.is_dir():
            file = (_find_model_directory(file) or file) / WEIGHTS_FILE
        return ModelSource(name, source.kind, source.target, _require_file(file, "The weights file"))
    if is_import_path(name):
        import_attribute(name)
        return ModelSource(name, "code", name)
    if name.lower() in ALIASES:
        return ModelSource(name, "timm", ALIASES[name.lower()])
    if path.suffix.lower() in WEIGHT_SUFFIXES:
        raise InputError(f"'{name}' contains only weights. Name their architecture too: resnet50@{name}")
    return _resolve_timm_name(name, path)


def _resolve_timm_name(name: str, path: Path) -> ModelSource:
    import timm

    import kdtool.models.cifar  # noqa: F401  (registers its architectures with timm)

    tagged_names = timm.list_models(include_tags=True)
    timm_name = timm.models.get_deprecated_models().get(name.lower(), name.lower())
    if timm_name in tagged_names or ("." not in timm_name and timm.is_model(timm_name)):
        return ModelSource(name, "timm", timm_name)
    if path.exists():
        raise InputError(f"'{name}' contains no model: it is not a finished run, and has no config.json.")
    if path.parent != Path() and path.parent.exists():
        require_path(path, "The model")
    if re.fullmatch(r"(?!runs/)\w[\w.-]*/\w[\w.-]*", name):
        return ModelSource(name, "hub", f"hf-hub:{name}")
    if "/" in name:
        raise InputError(f"The model '{name}' does not exist.")
    directories = [child.name for child in Path().iterdir() if child.is_dir()]
    hint = suggest_name(
        name, [*ALIASES, *directories, *(tagged_names if "." in name else timm.list_models())]
    )
    raise InputError(f"Unknown model '{name}'.{hint} Use a timm name, or one of: {', '.join(ALIASES)}.")
