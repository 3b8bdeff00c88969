"""The typed settings of a run. Each method's own settings are in its module."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from kdtool.utils.errors import InputError, format_list, suggest_name

MIN_SIZE, MAX_SIZE = 8, 2048
DEFAULT_MIN_AREA = 0.5

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
InputSide = Annotated[int, Field(ge=MIN_SIZE, le=MAX_SIZE)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ResizeMode = Literal["squash", "pad", "crop"]
# YAML reads a directory called 2024 as a number.
PathValue = Annotated[Path, BeforeValidator(lambda name: str(name) if isinstance(name, int | date) else name)]


class BaseConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_true_as_number(cls, raw: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        value = parse(raw)
        if raw is True and not isinstance(value, bool):
            raise ValueError("it must be numeric")
        return value


class DataConfig(BaseConfig):
    path: PathValue | None = None  # none: the packaged sample
    unlabelled: PathValue | None = None
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2  # used when the data has no validation split
    seed: Seed = (
        0  # separate from the run's seed, so that a teacher and its students hold out the same images
    )


class ModelConfig(BaseConfig):
    model: str | None = None
    size: InputSide | None = None
    mean: tuple[float, float, float] | None = None  # for weights that were trained with another normalization
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    decoder: Literal["deeplab", "light"] | None = (
        None  # for segmentation; none: deeplab for a teacher, else light
    )
    layers: Annotated[list[str], Field(max_length=4)] = []  # modules to tap, in place of the automatic ones


class TeacherConfig(ModelConfig):
    adapt: Literal["head", "finetune"] = "head"
    trust: Literal["full", "earned"] = "full"  # earned: a lower weight if it barely outperforms the student
    finetune_epochs: PositiveInt = 5
    finetune_learning_rate: PositiveFloat = 5e-5


class StudentConfig(ModelConfig):
    pretrained: bool = True
    # The fraction of the short side that it is evaluated and exported with; none: `views.centre`. Training
    # crops magnify objects, and a student is most accurate at the scale that it was trained on.
    centre: PositiveFraction | None = None
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0


class ViewsConfig(BaseConfig):
    count: PositiveInt | None = 2  # per image, each seen once by the teacher; none: a new one every epoch
    jitter: Annotated[float, Field(ge=0, lt=1)] = (
        0.0  # the student alone also gets a flip, and loses up to this area
    )
    min_area: PositiveFraction | None = (
        None  # of a training crop; none: 0.5, or 1 if `resize` keeps the whole frame
    )
    shift: Annotated[float, Field(ge=0, le=0.5)] = (
        0.0  # as a fraction of the side; uncovered pixels are black
    )
    flip: bool | Literal["auto"] = "auto"  # auto: only if the training images show that it is harmless
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0  # degrees, on half of the views
    # How a frame becomes the input. auto: crop if the training images show that it is harmless, else squash;
    # none: crop, or squash for masks.
    resize: ResizeMode | Literal["auto"] | None = "auto"
    centre: PositiveFraction = 1.0  # fraction of the short side that evaluation keeps
    seed: Seed = 0  # separate from the run's seed, so that runs share the teacher's cached signals

    @model_validator(mode="before")
    @classmethod
    def _migrate_resize(cls, settings: Any) -> Any:
        """A recipe that kdtool 0.4 or earlier stored lists every setting but `resize`."""
        is_stored = isinstance(settings, dict) and set(cls.model_fields) - set(settings) == {"resize"}
        return {**settings, "resize": None} if is_stored else settings


class AugmentConfig(BaseConfig):
    """Augmentations that both models see."""

    policy: Literal["randaugment", "trivial"] | None = None
    erasing: Fraction = 0.0
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    mix_probability: Fraction = 1.0  # that a view is mixed, if `mixup` or `cutmix` is set

    @property
    def mixes(self) -> bool:
        """Mixing is part of a view, so the teacher's signals can be cached."""
        return bool(self.mixup or self.cutmix)

    @property
    def distorts(self) -> bool:
        """Distortions are drawn anew at every step, so the teacher must run live."""
        return bool(self.policy or self.erasing)


class TrainConfig(BaseConfig):
    epochs: PositiveInt = 10
    min_steps: NonNegativeInt = 100  # an epoch goes over a small data set several times to reach this
    batch_size: Annotated[int, Field(ge=2)] | Literal["auto"] = 64
    repeats: PositiveInt = 1  # repeated augmentation: copies of an image in a row
    optimiser: Literal["adamw", "sgd", "nesterov"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    transformer_rate: PositiveFloat = 0.2  # pretrained transformers forget at the rate that suits a CNN
    head_rate: PositiveFloat = 1.0  # of the classifier; a slow one leaves the learning to the features
    final_learning_rate: NonNegativeFloat = 0.0
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    milestones: list[Fraction] = []  # fractions of the run at which the rate drops; empty: a cosine
    milestone_factor: PositiveFraction = 0.1
    weight_decay: NonNegativeFloat = 0.02
    final_weight_decay: NonNegativeFloat | None = None
    clip: PositiveFloat | None = None
    clip_each_tensor: bool = False
    label_weight: NonNegativeFloat = 1.0
    label_smoothing: Fraction = 0.1
    pixel_balance: Fraction = (
        0.0  # in masks, a pixel weighs its class's fraction of the batch to minus this power
    )
    mixed_precision: bool = True  # half precision where the hardware has it; else INT8 for a wide teacher
    compile: bool | None = None  # with torch.compile; none: on CUDA, if the run is long enough to repay it
    cuda_graph: bool = True  # on CUDA, replay the step as a CUDA graph


class CacheConfig(BaseConfig):
    enabled: bool = True
    max_gb: PositiveFloat = 20.0


class Recipe(BaseConfig):
    format: Literal[1] = 1
    methods: dict[str, dict[str, Any] | None] = {}
    seed: Seed = 0
    data: DataConfig = DataConfig()
    teacher: TeacherConfig = TeacherConfig()
    student: StudentConfig = StudentConfig()
    views: ViewsConfig = ViewsConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    cache: CacheConfig = CacheConfig()

    def with_settings(self, **sections: dict[str, Any]) -> "Recipe":
        """Return a copy with some settings replaced: `recipe.with_settings(train={"epochs": 1})`."""
        update = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=update)

    def without_teacher(self) -> "Recipe":
        """Return the same schedule on labels alone. With no teacher to cache, every view is new."""
        recipe = self.with_settings(train={"label_weight": 1.0}, views={"count": None})
        return recipe.model_copy(update={"methods": {}})


def iterate_setting_names(config_class: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in config_class.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from iterate_setting_names(type(field.default), f"{prefix}{name}.")


def validate_settings[M: BaseModel](config_class: type[M], settings: object, prefix: str = "") -> M:
    """Check settings against `config_class`; name the first wrong one as `--set` would spell it."""
    try:
        return config_class.model_validate(settings)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        key = prefix + ".".join(map(str, error["loc"])).removesuffix(".constrained-int")
        if error["type"] != "extra_forbidden":
            hint = " For no value, write null." * (
                str(error["input"]).lower() == "none" and error["input"] is not None
            )
            raise InputError(f"Setting '{key}' cannot be {error['input']!r}: {error['msg']}.{hint}") from None
        known = list(iterate_setting_names(config_class, prefix))
        section, _, leaf = key.rpartition(".")
        leaf = {"lr": "learning_rate", "wd": "weight_decay"}.get(leaf, leaf)
        misplaced = [name for name in known if name.rpartition(".")[2] == leaf]
        siblings = [name for name in known if name.rpartition(".")[0] == section]
        hint = (
            suggest_name(misplaced[0] if misplaced else key, known)
            or f" There are {format_list(siblings, 20)}."
        )
        raise InputError(f"Unknown setting '{key}'.{hint}") from None
