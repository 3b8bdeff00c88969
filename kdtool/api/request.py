"""Turn the arguments of `distill` into one checked request, before anything is downloaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kdtool import recipe as recipes
from kdtool.config import Recipe
from kdtool.data.dataset import Dataset
from kdtool.methods.registry import MethodSpec, expand_method_settings, resolve_methods
from kdtool.models.config_file import read_metadata
from kdtool.models.configs import require_weights
from kdtool.models.onnx_model import read_onnx_metadata
from kdtool.models.source import ModelSource, is_factory_name, resolve_model
from kdtool.train.builder import ModelBuilder
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, require_path


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    methods: list[MethodSpec]
    student: ModelSource
    teacher: ModelSource | None
    auto: bool = False  # `student` only stands in until one is chosen

    def create_builder(self, data: Dataset) -> ModelBuilder:
        return ModelBuilder(self.recipe, data, self.methods, self.student, self.teacher)

    def read_training_records(self) -> list[str]:
        """Return the records of the images that the teacher and the starting student were trained on."""
        sources = [source for source in (self.student, self.teacher) if source]
        stored = [
            read_onnx_metadata(Path(source.target)) if source.kind == "onnx" else read_metadata(source)
            for source in sources
        ]
        return [metadata.trained_on for metadata in stored if metadata]

    def with_student(self, name: str, size: int, teacher_size: int | None) -> "Request":
        recipe = self.recipe.with_settings(
            student={"model": name, "size": size}, teacher={"size": teacher_size}
        )
        return replace(self, recipe=recipe, student=resolve_model(name))

    @property
    def labelled(self) -> bool:
        """Whether the student is a classifier, and not an embedding model."""
        return all(method.method_class.needs_labels for method in self.methods)

    @property
    def name(self) -> str:
        """For the run directory."""
        student = "auto" if self.auto else self.student.slug
        return f"{self.teacher.slug}-{student}" if self.teacher else student

    @property
    def reads(self) -> list[Path]:
        models = [source.location for source in (self.student, self.teacher) if source]
        return [path for path in (*models, self.recipe.data.path, self.recipe.data.unlabelled) if path]


def _resolve_role(role: str, name: str | None, overrides: Mapping[str, Any]) -> ModelSource:
    if not name:
        example = "vit_b (or --recipe none, to train without one)" if role == "teacher" else "mobilenetv3"
        raise InputError(f"This recipe needs a {role}. Add, for example, --{role} {example}.")
    if is_factory_name(name) and overrides.get(f"{role}.model") != name:
        raise InputError(f"The recipe would run the code {name}. If you trust it, add: --{role} {name}")
    source = resolve_model(name)
    if source.kind == "onnx" and role == "student":
        raise InputError(f"The {role} '{name}' is an ONNX file. Give a run directory or a PyTorch model.")
    return source


def make_request(
    name: str, overrides: Mapping[str, Any], added_methods: Sequence[str], control: bool
) -> Request:
    """`overrides` holds the settings that the user set on top of the recipe `name`."""
    recipe = recipes.load_recipe(name, overrides)
    added = {method: None for method in added_methods if method not in recipe.methods}
    methods = resolve_methods(recipe.model_copy(update={"methods": recipe.methods | added}), added_methods)
    recipe = expand_method_settings(recipe, methods)

    teacher_requirements = {method.method_class.needs_teacher for method in methods}
    teacher = None
    if True in teacher_requirements or (None in teacher_requirements and recipe.teacher.model):
        require_weights(teacher := _resolve_role("teacher", recipe.teacher.model, overrides))
        if teacher.kind == "onnx" and recipe.teacher.adapt == "finetune":
            raise InputError("An ONNX teacher cannot be fine-tuned. Give its run directory.")
    elif recipe.teacher.model:
        logger.info(f"The recipe '{name}' uses no teacher, so '{recipe.teacher.model}' is left out.")
        recipe = recipe.with_settings(teacher={"model": None})
    auto = (recipe.student.model or "").lower() == "auto"
    student = (
        resolve_model("mobilenetv3") if auto else _resolve_role("student", recipe.student.model, overrides)
    )

    paths = {"path": "The data", "unlabelled": "The unlabelled directory"}
    given = {key: path for key in paths if (path := getattr(recipe.data, key))}
    recipe = recipe.with_settings(
        data={key: require_path(path, paths[key]).absolute() for key, path in given.items()}
    )
    recipe = recipe.with_settings(
        student={"model": student.absolute_name}, teacher={"model": teacher and teacher.absolute_name}
    )
    request = Request(recipe, methods, student, teacher, auto)
    if auto and not (teacher and request.labelled and recipe.student.pretrained):
        raise InputError(
            "--student auto tries pretrained classifiers against a teacher. Use the default recipe."
        )
    if request.labelled and recipe.data.unlabelled and not teacher:
        raise InputError("--unlabelled needs a teacher to label the images, and this recipe has none.")
    if control and not (methods and request.labelled):
        raise InputError(f"--control compares a distilled classifier with a plain one; '{name}' makes none.")
    if not methods and not recipe.train.label_weight:
        raise InputError("With no method and a train.label_weight of 0, there is nothing to learn from.")
    return request
