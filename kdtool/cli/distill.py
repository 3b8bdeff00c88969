from pathlib import Path
from typing import Annotated, Literal

import kdtool
from kdtool.cli.options import (
    MODEL_HELP,
    DeviceName,
    Json,
    Markdown,
    MaxLatency,
    Provider,
    Ssh,
    SshPython,
    Threads,
    create_flag,
    create_option,
)
from kdtool.cli.runner import run_command


def command(
    teacher: Annotated[str | None, create_option("T", f"{MODEL_HELP} For example vit_b.")] = None,
    student: Annotated[
        str | None, create_option("S", "Named like the teacher, or auto: the best within --max-latency-ms.")
    ] = None,
    data: Annotated[
        Path | None, create_option("PATH", "Class directories or a path,label CSV. Default: a small sample.")
    ] = None,
    unlabelled: Annotated[
        Path | None, create_option("PATH", "A directory of images that only the teacher labels.")
    ] = None,
    recipe: Annotated[str, create_option("NAME|FILE", "See `kdtool recipes`.")] = "default",
    out: Annotated[
        Path | None, create_option("DIR", "The run directory. Default: a new one in runs/.")
    ] = None,
    epochs: Annotated[int | None, create_option("N", "Default: the recipe's.")] = None,
    size: Annotated[int | None, create_option("PX", "The student's input size.")] = None,
    teacher_size: Annotated[int | None, create_option("PX", "The teacher's input size.")] = None,
    resize: Annotated[
        Literal["squash", "pad", "crop"] | None,
        create_option(
            "MODE",
            "squash, pad or crop. Default: crop if the training images show that it is harmless, else squash.",
            case_sensitive=False,
        ),
    ] = None,
    seed: Annotated[int | None, create_option("N", "Default: 0.")] = None,
    device: DeviceName = "auto",
    settings: Annotated[
        list[str] | None, create_option("KEY=VALUE", "Change a setting of the recipe.", "--set")
    ] = None,
    method: Annotated[
        list[str] | None, create_option("NAME", "Add a method: built in, or module:Class.")
    ] = None,
    control: Annotated[bool, create_flag("--control", "Also train with no teacher, and compare.")] = False,
    resume: Annotated[bool, create_flag("--resume", "Resume an interrupted run.")] = False,
    overwrite: Annotated[bool, create_flag("--overwrite", "Replace the run that is in --out.")] = False,
    no_export: Annotated[bool, create_flag("--no-export", "Skip the ONNX export and the timing.")] = False,
    dry_run: Annotated[
        bool, create_flag("--dry-run", "Show the plan, and estimate its time and disk.")
    ] = False,
    min_accuracy: Annotated[
        float | None, create_option("PCT", "Exit 3 if the student's accuracy is below this percentage.")
    ] = None,
    max_drop: Annotated[
        float | None, create_option("PTS", "Exit 3 if the student is further below its teacher.")
    ] = None,
    max_latency_ms: MaxLatency = None,
    threads: Threads = None,
    provider: Provider = "cpu",
    ssh: Ssh = None,
    ssh_python: SshPython = "python3",
    markdown: Markdown = None,
    as_json: Json = False,
) -> None:
    """Train a small student from a teacher, export it and time it."""
    from kdtool.recipe import parse_overrides
    from kdtool.report.tables import format_run

    run_command(
        lambda: kdtool.distill(
            teacher=teacher,
            student=student,
            data=data,
            unlabelled=unlabelled,
            recipe=recipe,
            out=out,
            epochs=epochs,
            size=size,
            teacher_size=teacher_size,
            resize=resize,
            seed=seed,
            device=device,
            settings=parse_overrides(settings or []),
            methods=method or [],
            control=control,
            resume=resume,
            overwrite=overwrite,
            export=not no_export,
            min_accuracy=min_accuracy,
            max_drop=max_drop,
            max_latency_ms=max_latency_ms,
            threads=threads,
            provider=provider,
            ssh=ssh,
            ssh_python=ssh_python,
            dry_run=dry_run,
        ),
        format_run,
        as_json,
        markdown,
    )
