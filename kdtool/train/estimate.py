"""Estimate a run's time and disk space from a few real steps. Mutates `pipeline.teacher`, and writes nothing."""

import time
from itertools import islice
from typing import Any

import torch
from torch import nn

from kdtool.train.execution import create_step_runner
from kdtool.train.loader import BatchLoader, can_cache
from kdtool.train.pipeline import Pipeline
from kdtool.train.step import TrainStep
from kdtool.train.teacher.inference import Teacher

CPU_STEP_COUNT, GPU_STEP_COUNT = 3, 6  # on a GPU, the first steps precede the graph's capture
WEIGHT_COPY_COUNT = 5  # the student, its ONNX file, and a checkpoint with Adam's two moments
DECODER_PASSES, FINETUNE_PASSES = 2, 4  # the cost of training on one image, in forward passes of the teacher


def _attach_placeholder_head(teacher: Teacher, classes: list[str]) -> None:
    shape, device = teacher.shapes.get("embedding", ()), teacher.device.torch_device
    if len(shape) == 1 and classes:
        teacher.head = nn.Linear(shape[0], len(classes)).to(device)
    elif classes:
        teacher.class_indices = torch.arange(len(classes), device=device) % teacher.shapes["logits"][0]


def _time_steps(pipeline: Pipeline) -> tuple[float, float]:
    """Return the seconds to load a batch with a live teacher, and to train on it."""
    model = pipeline.build_placeholder_model()
    loader = BatchLoader(pipeline.recipe, pipeline.data, model, pipeline.teacher)
    step_count, load_seconds, step_seconds = CPU_STEP_COUNT if model.device.is_cpu else GPU_STEP_COUNT, [], []
    with create_step_runner(TrainStep(model, loader.sampler), loader, allow_compile=False) as run_step:
        start = time.perf_counter()
        for index, batch in enumerate(islice(loader.iterate_batches(0), step_count)):
            batch.images[0].sum().item()  # waits for a GPU
            load_seconds.append(time.perf_counter() - start)
            run_step(index, batch).values.sum().item()
            step_seconds.append(time.perf_counter() - start - load_seconds[-1])
            start = time.perf_counter()
    return min(load_seconds), min(step_seconds)


def estimate_run(pipeline: Pipeline, control: bool) -> dict[str, Any]:
    """Return the measured fields of a `RunEstimate`."""
    teacher, sampler, dataset = pipeline.teacher, pipeline.sampler, pipeline.dataset
    view_count, is_cached, cache_bytes, adaptation_passes = 0, False, 0, 0
    if teacher:
        _attach_placeholder_head(teacher, dataset.classes)
        names = teacher.get_raw_names(pipeline.needs)
        is_cached = can_cache(teacher, sampler, pipeline.recipe, pipeline.crops, names)
        view_count = sampler.step_count * sampler.batch_size
        if is_cached:
            view_count = teacher.count_uncached(
                pipeline.data.get_views(*sampler.list_repeated_views()), names
            )
            cache_bytes = view_count * teacher.count_view_bytes(names)
        # A run that cached every view has cached these too.
        view_count += len(dataset.val) if view_count else 0
        config = pipeline.recipe.teacher
        passes = DECODER_PASSES * pipeline.builder.teacher_has_new_head + FINETUNE_PASSES * (
            config.adapt == "finetune"
        )
        adaptation_passes = passes * config.finetune_epochs * len(dataset.train)
    load_seconds, step_seconds = _time_steps(pipeline)
    teacher_seconds = (view_count + adaptation_passes) * load_seconds / sampler.batch_size
    return {
        "steps": sampler.step_count,
        "teacher_views": view_count,
        "teacher_cached": is_cached,
        "seconds": round(teacher_seconds + (1 + control) * sampler.step_count * step_seconds, 3),
        "cache_bytes": cache_bytes,
        "run_bytes": 4 * (WEIGHT_COPY_COUNT + 3 * control) * pipeline.builder.student.parameter_count,
    }
