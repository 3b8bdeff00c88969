"""Interpret a run's results: the report's headlines, and recommendations for the next run."""

import math
from typing import NamedTuple

from kdtool.config import Recipe
from kdtool.report.run_view import build_repeat_command
from kdtool.results import Summary
from kdtool.tasks import get_summary_task

LARGE_GAP_POINTS = 3
EPOCH_FACTOR = 4
EPOCHS_PER_VIEW = 24  # beyond this, more passes over the same cached views add little


class Headline(NamedTuple):
    value: str
    description: str


def is_near_chance(accuracy: float, class_count: int) -> bool:
    chance_accuracy = 100 / class_count
    return accuracy < chance_accuracy + min(10, chance_accuracy)


def _describe_ratio(
    teacher_value: float | None, student_value: float | None, lower_label: str, higher_label: str
) -> list[Headline]:
    if not (teacher_value and student_value):
        return []
    ratio = max(teacher_value, student_value) / min(teacher_value, student_value)
    label = lower_label if student_value <= teacher_value else higher_label
    return [Headline(f"{ratio:.{0 if ratio >= 10 else 1}f}×", f"{label} than the teacher")]


def get_headlines(summary: Summary) -> list[Headline]:
    """Return the student's accuracy, size and latency relative to the teacher, and its gain over the control."""
    teacher, student, control = summary.teacher, summary.student, summary.control
    metric_name = get_summary_task(summary).metric_name
    headlines = []
    if teacher and teacher.accuracy and student.accuracy is not None:
        description = (
            f"of the teacher's {metric_name}: {student.accuracy:.1f}% against {teacher.accuracy:.1f}%"
        )
        headlines.append(Headline(f"{100 * student.accuracy / teacher.accuracy:.0f}%", description))
    elif student.accuracy is not None:
        headlines.append(Headline(f"{student.accuracy:.1f}%", metric_name))
    if teacher:
        sizes = (teacher.bytes, student.bytes) if teacher.bytes else (teacher.params, student.params)
        headlines += _describe_ratio(*sizes, "smaller", "larger")
        headlines += _describe_ratio(teacher.latency_ms, student.latency_ms, "faster", "slower")
    elif student.latency_ms:
        headlines.append(Headline(f"{student.latency_ms:.2f} ms", "per image"))
    if control:
        source = "from the teacher" if teacher else "over the control"
        significance = ", not significant" if abs(control.gain) <= control.margin else ""
        headlines.append(
            Headline(f"{control.gain:+.1f} points", f"{source} (± {control.margin:.1f}{significance})")
        )
    elif teacher:
        headlines.append(Headline("Not measured", "gain from the teacher: run with --control"))
    return headlines


def _recommend_longer_run(summary: Summary, recipe: Recipe) -> str:
    epochs, view_count = EPOCH_FACTOR * recipe.train.epochs, recipe.views.count
    command = f"{build_repeat_command(summary.out, recipe, has_control=False)} --epochs {epochs}"
    if view_count and epochs > EPOCHS_PER_VIEW * view_count:
        command += f" --set views.count={math.ceil(epochs / EPOCHS_PER_VIEW)}"
    return f"The student is well below its teacher. A longer run usually helps most: {command}"


def get_recommendations(summary: Summary, recipe: Recipe) -> list[str]:
    recommendations = []
    teacher, student, control = summary.teacher, summary.student, summary.control
    if student.accuracy is not None and is_near_chance(student.accuracy, summary.images.classes):
        recommendations.append("The student is near chance. Check the labels, or train for more --epochs.")
    elif teacher and teacher.accuracy and teacher.accuracy - (student.accuracy or 100) > LARGE_GAP_POINTS:
        recommendations.append(_recommend_longer_run(summary, recipe))
    if teacher and teacher.accuracy is not None and (student.accuracy or 0) > teacher.accuracy:
        options = [f"a --teacher-size above {teacher.size}", "a teacher trained on similar images"]
        if recipe.teacher.adapt == "head" and not teacher.model.lower().endswith(".onnx"):
            options.insert(0, "--set teacher.adapt=finetune")
        recommendations.append(
            f"The student ({student.accuracy:.1f}%) outperforms its teacher ({teacher.accuracy:.1f}%), which "
            f"limits the gain from distillation. Try {', '.join(options[:-1])}, or {options[-1]}."
        )
    if student.float_accuracy and student.float_accuracy - (student.accuracy or 0) > 1:
        recommendations.append(
            f"INT8 costs this student more than a point: it scores {student.float_accuracy:.1f}% in fp32. "
            "Train for more --epochs, or lower methods.qat.start."
        )
    if control:
        gain = f"{control.gain:+.1f} ± {control.margin:.1f} points over the control (95%, one seed)"
        if abs(control.gain) <= control.margin:
            recommendations.append(
                f"No significant effect of distillation: {gain}. Unlabelled images (--unlabelled) help most."
            )
        else:
            effect = "improved" if control.gain > 0 else "degraded"
            recommendations.append(f"Distillation {effect} the student: {gain}.")
    return recommendations
