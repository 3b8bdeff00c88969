"""Build the student, the teacher's network and the methods of a run."""

import copy
from collections.abc import Callable
from functools import cached_property
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from kdtool.config import ModelConfig, Recipe, ResizeMode
from kdtool.data.dataset import Dataset
from kdtool.data.image_size import to_image_size
from kdtool.data.samples import Sample
from kdtool.data.training_record import encode_training_record, match_training_records
from kdtool.hardware.device import Device
from kdtool.methods.base import Setup
from kdtool.methods.registry import MethodSpec
from kdtool.models.configs import has_weights, supports_dynamic_size
from kdtool.models.distillation_head import add_distillation_head
from kdtool.models.loading import load_network, load_network_at_nearest_size
from kdtool.models.network import Network, Shapes
from kdtool.models.source import ModelSource, is_factory_name, resolve_model
from kdtool.models.weights import compute_weights_digest
from kdtool.run_directory import read_training_digests
from kdtool.tasks.training import get_training_task
from kdtool.train.augmentation_probe import AugmentationProbe
from kdtool.train.model import DistillationModel
from kdtool.train.sizes import select_student_size, select_teacher_size
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list

# `views.resize` to `Preprocess.crop_mode`.
CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}


class _DeclaredShapes(dict[str, tuple[int, ...]]):
    """Shapes by signal name. A method that looks up a signal which the model lacks raises an InputError."""

    def __init__(self, role: str, shapes: Shapes) -> None:
        super().__init__(shapes)
        self.role = role

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"This recipe needs the {self.role}'s '{name}', but that model gives only {format_list(self)}. "
            f"Name its layers with --set {self.role}.layers=[...], or use a recipe that needs only logits: "
            "kd, dkd or dist."
        )


def _load_configured(
    source: ModelSource, config: ModelConfig, default_size: int | None, pretrained: bool, **options: Any
) -> Network:
    load = load_network if config.size else load_network_at_nearest_size
    network = load(source, to_image_size(config.size or default_size), pretrained, **options)
    network.layers = config.layers
    network.set_preprocess(**config.model_dump(include={"mean", "std"}, exclude_none=True))
    return network


def _get_size_setting(network: Network) -> int | None:
    """Return the side of a square input. None keeps a model's own non-square size."""
    return network.size.height if network.size.height == network.size.width else None


class ModelBuilder:
    def __init__(
        self,
        recipe: Recipe,
        dataset: Dataset,
        methods: list[MethodSpec],
        student: ModelSource,
        teacher: ModelSource | None,
    ) -> None:
        """Load the networks, each at its input size and with a head for the task."""
        self.dataset, self.methods, self.sources = dataset, methods, {"student": student, "teacher": teacher}
        needs_labels = all(method.method_class.needs_labels for method in methods)
        # Without classes, a network outputs its embedding.
        self._classes = dataset.classes if needs_labels else []
        data_task = get_training_task(dataset.task)
        data_task.validate_recipe(recipe, {method.name: method.method_class for method in methods})
        self.task = data_task if needs_labels else get_training_task("embedding")
        self.recipe = self.task.resolve_recipe(recipe, len(dataset.train + dataset.unlabelled))

        torch.manual_seed(recipe.seed)
        self.student, self.student_location = self._load_student(student), student.location
        self.teacher, self.teacher_has_new_head = None, False
        if teacher:
            default_size = select_teacher_size(teacher, max(self.student.size))
            network = _load_configured(teacher, recipe.teacher, default_size, True, allow_onnx=True)
            self.teacher = self.task.attach_head(network, dataset, recipe.teacher, is_teacher=True)
            self.teacher_has_new_head = self.teacher is not network
        self.recipe = self.recipe.with_settings(
            student={"size": _get_size_setting(self.student)},
            teacher={"size": self.teacher and _get_size_setting(self.teacher)},
        )

    def _load_student(self, source: ModelSource) -> Network:
        config = self.recipe.student
        pretrained = config.pretrained and has_weights(source)
        if config.pretrained and not pretrained:
            logger.info(f"'{source.name}' has no pretrained weights, so it trains from scratch.")
        options: dict[str, Any] = {"drop_path_rate": config.drop_path} if config.drop_path else {}
        if not self._classes and supports_dynamic_size(source):  # DINO's crops have two sizes
            options["dynamic_img_size"] = True
        student = _load_configured(
            source, config, select_student_size(source, self.dataset), pretrained, **options
        )
        if not student.adapter.is_trainable:
            raise InputError(
                f"'{source.name}' is a {student.adapter.name} model. Those can teach, but a student comes from timm."
            )
        self.student_architecture = (
            source.target if source.is_builtin else student.factory or student.adapter.architecture
        )
        self.student_weights_digest = (
            compute_weights_digest(source.location) if source.location and pretrained else None
        )

        student = self.task.attach_head(student, self.dataset, config, is_teacher=False)
        if not (pretrained and student.metadata.named and student.metadata.classes == self._classes):
            student.reset_head(self._classes)
        return student

    @property
    def resize(self) -> ResizeMode:
        resize = self.recipe.views.resize
        assert resize != "auto", "resolve_views must be called first"
        return resize or self.task.default_resize

    def resolve_views(self, device: Device, stored_views: dict[str, Any]) -> None:
        """Decide the automatic view settings. A resumed run keeps the decisions in `stored_views`."""
        views = self.recipe.views
        if stored_views:
            automatic = [key for key in ("flip", "resize") if getattr(views, key) == "auto"]
            views = views.model_copy(update={key: stored_views.get(key) for key in automatic})
        network = self.student if self.student.pretrained or not self.teacher else self.teacher
        probe = AugmentationProbe(network, self.dataset.train, device)
        self.recipe = self.recipe.model_copy(
            update={"views": self.task.resolve_views(views, self.dataset, probe)}
        )

    def get_framing(self, center_fraction: float) -> dict[str, object]:
        """Return the `Preprocess` settings that frame an image as the unaugmented view does."""
        return {
            "crop_pct": center_fraction if self.resize == "crop" else 1.0,
            "crop_mode": CROP_MODES[self.resize],
        }

    def list_images_new_to_student(self) -> list[Sample]:
        """Return the labelled training images that the student's starting weights were not trained on."""
        digests, samples = read_training_digests(self.student_location), self.dataset.train
        is_trained_on = match_training_records(samples, [self.student.metadata.trained_on], digests)
        return list(compress(samples, ~is_trained_on))

    @cached_property
    def _training_record(self) -> str:
        """The images that the student learns from: the labelled ones, and those that its two models learnt from."""
        digests = read_training_digests(*(source.location for source in self.sources.values() if source))
        inherited = [network.metadata.trained_on for network in (self.student, self.teacher) if network]
        return encode_training_record(self.dataset.train if self._classes else [], inherited, digests)

    def prepare_for_training(
        self, network: Network, center_fraction: float, precision: str = "fp32"
    ) -> Network:
        """Record in `network` how it will see images, and which images it trains on."""
        network.set_preprocess(**self.get_framing(center_fraction), white_level=self.dataset.white_level)
        network.metadata = network.metadata.model_copy(
            update={
                "holdout": self.dataset.holdout,
                "precision": precision,
                "named": self.dataset.named,
                "trained_on": self._training_record,
            }
        )
        return network

    def copy_student(self) -> Network:
        """Return the untrained student, ready to train."""
        precision = (
            "int8" if any(method.method_class.precision == "int8" for method in self.methods) else "fp32"
        )
        center_fraction = self.recipe.student.centre or self.recipe.views.centre
        return self.prepare_for_training(copy.deepcopy(self.student), center_fraction, precision)

    def build_peer(self, name: str, pretrained: bool) -> Network:
        """Return a network that trains beside the student, on the student's images."""
        if is_factory_name(name):
            raise InputError(f"A recipe cannot run the code {name}. Use 'student', 'teacher' or a timm name.")
        source = self.sources[name] if name in self.sources else resolve_model(name)
        if source is None:
            raise InputError(
                "This recipe takes an architecture from the teacher, but has none. Name a model."
            )
        # A pretrained peer of a student that trains from scratch would act as a teacher.
        is_available = self.student.pretrained if name == "student" else has_weights(source)
        peer = load_network(source, self.student.size, pretrained and is_available)
        if not (pretrained or peer.adapter.is_trainable):
            raise InputError(
                f"This recipe trains a new '{source.name}', which a {peer.adapter.name} model cannot be. "
                "Name a timm model in the method's settings, or 'student'."
            )
        peer.reset_head(self._classes)
        return peer

    def build_model(
        self,
        device: Device,
        step_count: int,
        teacher_shapes: Shapes,
        compute_embeddings: Callable[[int], Tensor],
        get_teacher_head: Callable[[], tuple[Tensor, Tensor]],
    ) -> DistillationModel:
        """Build the methods around a copy of the student, and validate the signals that they declare."""
        student = self.copy_student()
        if teacher_shapes:
            grid = teacher_shapes.get("logits", ())[1:]
            teacher_shapes = {**teacher_shapes, "logits": (len(self.dataset.classes), *grid)}
        setup = Setup(
            student=_DeclaredShapes("student", student.get_shapes()),
            teacher=_DeclaredShapes("teacher", teacher_shapes),
            student_is_transformer=student.is_transformer,
            steps=step_count,
            peer=self.build_peer,
            student_copy=lambda: copy.deepcopy(student),
            teacher_embeddings=compute_embeddings,
            teacher_head=get_teacher_head,
            pixel_balance=self.recipe.train.pixel_balance,
        )
        torch.manual_seed(self.recipe.seed + 1)
        methods = {method.name: method.method_class(method.config, setup) for method in self.methods}
        for method in methods.values():
            for name in method.needs if teacher_shapes else ():
                setup.teacher[name]
            for name in method.taps - {"distillation_logits"}:
                setup.student[name]
        if any("distillation_logits" in method.taps for method in methods.values()):
            add_distillation_head(student)
        model = DistillationModel(student, methods, self.recipe.train, device)
        if model.views and (self.recipe.augment.mixes or self.recipe.augment.distorts):
            raise InputError("This method makes its own crops. Remove the recipe's `augment` settings.")
        if teacher_shapes and self.dataset.unlabelled:
            model.needs |= self.task.get_unlabelled_needs()
        return model
