"""Detect edits to a model card from release 0.4, which recorded no digest. The template here is frozen."""

import json
import re
from pathlib import Path

from kdtool.results import Summary
from kdtool.utils.errors import format_list

_HEADER = (
    r"---\nlibrary_name: (timm|pytorch)\npipeline_tag: image-(classification|segmentation|feature-extraction)\n"
    r"tags:\n- kdtool\n(base_model: timm/\S+\n)?---"
)
_USAGE = (
    re.escape("## Use\n\n```python\nimport timm\n")
    + r"(import kdtool\.models\.(segmenter|cifar)  # registers the architecture\n)?"
    + re.escape(
        '\nmodel = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()  # or "hf-hub:USER/NAME"\n'
        "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))\n"
        'classes = model.pretrained_cfg.get("label_names")\n```'
    )
    + r"|It is built by the code \S+, which is not in this folder\."
)
_FOOTER = re.escape(
    "The licences of the starting weights, the teacher and the data may apply to this model.\n"
)


def _remove_escapes(text: str) -> str:
    return re.sub("[\\\\\u200b]", "", text)


def _build_name_pattern(name: str) -> str:
    return f"({re.escape(_remove_escapes(name))}|{re.escape(_remove_escapes(Path(name).name))})"


def _build_card_pattern(summary: Summary, classes: list[str]) -> str:
    student, teacher, counts = summary.student, summary.teacher, summary.images
    origin = f"Distilled from {_build_name_pattern(teacher.model)}" if teacher else "Trained"
    millions = student.params / 1e6
    description = (
        f" with kdtool, on {counts.train} labelled and {counts.unlabelled} unlabelled images. It has "
        f"{millions:.{1 if millions >= 10 else 2}f} M parameters, and takes images of {student.size} px."
    )
    outputs = f"Classes: {format_list(classes, 50)}." if classes else "It outputs an embedding."
    accuracies = {
        "this model": student.float_accuracy or student.accuracy,
        "its teacher": teacher.accuracy if teacher else None,
        "the same model, trained with no teacher": summary.control.accuracy if summary.control else None,
    }
    rows = "".join(f"\n| {name} | {value:.1f}% |" for name, value in accuracies.items() if value is not None)
    table = re.escape(f" on {counts.val} validation images |\n| --- | ---: |{rows}")
    blocks = [
        _HEADER,
        f"# {_build_name_pattern(student.model)}",
        origin + re.escape(description),
        re.escape(_remove_escapes(outputs)),
        *([rf"\| \| (accuracy|mean IoU|k-NN){table}"] if rows else []),
        f"({_USAGE})",
        _FOOTER,
    ]
    return "\n\n".join(blocks)


def is_unedited_legacy_model_card(run_path: Path) -> bool:
    """Return whether student/README.md is the card that release 0.4 generated from this run's summary."""
    try:
        summary = Summary.model_validate_json((run_path / "summary.json").read_bytes())
        classes = json.loads((run_path / "student/config.json").read_bytes())["kdtool"]["classes"]
        card = (run_path / "student/README.md").read_text(encoding="utf-8")
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return re.fullmatch(_build_card_pattern(summary, classes), _remove_escapes(card)) is not None
