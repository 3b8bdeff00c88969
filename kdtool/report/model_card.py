"""Render the README of `student/`, with which the directory can be uploaded to the Hugging Face Hub."""

import json
from pathlib import Path

from huggingface_hub import ModelCardData
from timm.models import is_model_in_modules

from kdtool.config import Recipe
from kdtool.models.metadata import ModelMetadata
from kdtool.models.source import ALIASES, CONFIG_FILE
from kdtool.report.formatting import format_millions, format_percent
from kdtool.report.markdown import escape_markdown
from kdtool.report.redaction import redact_value
from kdtool.results import Summary
from kdtool.tasks import get_summary_task
from kdtool.utils.errors import format_list
from kdtool.utils.files import read_text

MAX_LISTED_CLASSES = 50

_USAGE_TEMPLATE = """## Usage

```python
import timm
{imports}
model = timm.create_model("local-dir:THIS_DIRECTORY", pretrained=True).eval()  # or "hf-hub:USER/NAME"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
classes = model.pretrained_cfg.get("label_names")
```
"""


def _format_model_name(name: str) -> str:
    """Reduce a local model, whose path may also be relative, to its file name."""
    is_local = Path(name.partition("@")[2] or name).expanduser().exists()
    return escape_markdown(Path(name).name if is_local else redact_value(name))


def _format_header(summary: Summary, recipe: Recipe, factory: str | None) -> str:
    timm_name = ALIASES.get(summary.student.model) if recipe.student.pretrained else None
    card_data = ModelCardData(
        base_model=timm_name and f"timm/{timm_name}",
        library_name="pytorch" if factory else "timm",
        pipeline_tag=get_summary_task(summary).pipeline_tag,
        tags=["kdtool"],
    )
    return f"---\n{card_data.to_yaml()}\n---"


def _format_results(summary: Summary) -> str:
    accuracies = {
        "this model": summary.student.float_accuracy or summary.student.accuracy,
        "its teacher": summary.teacher.accuracy if summary.teacher else None,
        "the same model, trained with no teacher": summary.control.accuracy if summary.control else None,
    }
    rows = [
        f"| {name} | {format_percent(value)} |" for name, value in accuracies.items() if value is not None
    ]
    header = f"| | {get_summary_task(summary).metric_name} on {summary.images.val} validation images |"
    return "\n".join([header, "| --- | ---: |", *rows]) if rows else ""


def _format_usage(model_directory: Path, factory: str | None) -> str:
    if factory:
        return (
            f"It is built by the Python factory {escape_markdown(factory)}, which is not in this directory."
        )
    architecture = json.loads(read_text(model_directory / CONFIG_FILE)).get("architecture", "")
    imports = "".join(
        f"import kdtool.models.{module}  # registers the architecture\n"
        for module in ("segmenter", "cifar")
        if is_model_in_modules(architecture, [module])
    )
    return _USAGE_TEMPLATE.format(imports=imports)


def render_model_card(
    model_directory: Path, summary: Summary, metadata: ModelMetadata, recipe: Recipe, factory: str | None
) -> str:
    """Return the card for the student that is saved in `model_directory`. It contains no local directory names."""
    student, teacher, counts = summary.student, summary.teacher, summary.images
    origin = f"Distilled from {_format_model_name(teacher.model)}" if teacher else "Trained"
    class_list = escape_markdown(format_list(metadata.classes, MAX_LISTED_CLASSES))
    blocks = [
        _format_header(summary, recipe, factory),
        f"# {_format_model_name(student.model)}",
        f"{origin} with kdtool, on {counts.train} labelled and {counts.unlabelled} unlabelled images. It has "
        f"{format_millions(student.params)} parameters and an input size of {student.size} px.",
        f"Classes: {class_list}." if metadata.classes else "It outputs an embedding.",
        _format_results(summary),
        _format_usage(model_directory, factory),
        "The licenses of the initial weights, the teacher and the data may apply to this model.",
    ]
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"
