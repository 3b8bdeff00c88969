"""The metadata that is stored with a model: its task, classes and preprocessing."""

from collections.abc import Collection, Set
from typing import Any, Literal

from pydantic import Field

from kdtool.config import BaseConfig
from kdtool.data.evaluation_split import TrainingHistory
from kdtool.data.preprocess import Preprocess
from kdtool.data.split import Holdout
from kdtool.utils.errors import InputError, format_list, suggest_name


class ModelMetadata(BaseConfig):
    preprocess: Preprocess = Preprocess()
    output: Literal["logits", "embedding"] = "logits"
    task: Literal["classification", "segmentation"] = "classification"
    classes: list[str] = []  # in output order
    aliases: list[list[str]] = []  # alternative class lists in output order, such as ImageNet synsets
    named: bool = True  # False: `classes` holds the output indices
    holdout: Holdout | None = None
    trained_on: str = ""  # identifies the training images, so that evaluation can exclude them
    precision: Literal["fp32", "int8"] = "fp32"  # the precision that the model was trained for
    # Whether a third-party file applies a sigmoid to its logits. It is not stored.
    has_sigmoid: bool = Field(False, exclude=True)

    @property
    def has_ambiguous_names(self) -> bool:
        """Whether a match with the data's class names may be a coincidence."""
        return not self.named or bool(self.aliases)

    def get_training_history(self, digests: Set[bytes]) -> TrainingHistory:
        """`digests` are the training images that the model's run directory lists."""
        return TrainingHistory(self.holdout, digests, self.trained_on, self.preprocess.white_level)

    def with_classes(self, classes: list[str], named: bool = True) -> "ModelMetadata":
        """Return a copy with `classes` and no aliases. With no classes, the output is the embedding."""
        output = "logits" if classes else "embedding"
        return self.model_copy(update={"classes": classes, "aliases": [], "named": named, "output": output})

    def with_numbered_classes(self, output_count: int) -> "ModelMetadata":
        """Return a copy whose classes are the output indices."""
        return self.with_classes([str(index) for index in range(output_count)], named=False)

    def find_class_names(self, labels: Collection[str]) -> list[str] | None:
        """Return the first of `classes` and `aliases` that contains all `labels`, or None."""
        return next((names for names in (self.classes, *self.aliases) if set(labels) <= set(names)), None)

    def require_class_names(self, labels: Collection[str]) -> list[str]:
        """Like `find_class_names`, but raise InputError if `labels` cannot be matched to the outputs."""
        if self.output == "embedding":
            raise InputError("This model outputs embeddings, not classes. Score it with --knn or --linear.")
        # torchvision's ImageFolder sorts class directories as strings: 0, 1, 10, 11, 2.
        if not self.named and set(labels) == set(self.classes) and sorted(self.classes) != self.classes:
            raise InputError(
                "This model does not name its outputs, and classes that are numbers may be in the order "
                "0, 1, 2 or 0, 1, 10. Give --classes FILE, with one name per line in the order of the outputs."
            )
        if names := self.find_class_names(labels):
            return names
        closest = max((self.classes, *self.aliases), key=lambda names: len(set(labels) & set(names)))
        unknown = sorted(set(labels) - set(closest))
        if not self.named:
            raise InputError(
                f"This model does not name its {len(self.classes)} outputs, so the classes {format_list(unknown)} "
                "cannot be matched. Give --classes FILE, with one name per line in the order of the outputs."
            )
        raise InputError(
            f"The data has classes that this model was not trained on: {format_list(unknown)}."
            f"{suggest_name(unknown[0], closest)}\nThe model's classes are {format_list(closest)}. "
            "Rename those classes, or move them out of the data."
        )


def migrate_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    """Update stored fields. kdtool 0.4 and earlier stored no `trained_on`, and trained with 65535 as 16-bit white."""
    if "trained_on" in fields or not isinstance(fields.get("preprocess"), dict):
        return fields
    return {**fields, "preprocess": {"white_level": 65535, **fields["preprocess"]}}
