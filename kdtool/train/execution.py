"""Choose how the training step runs: eagerly, under `torch.compile`, and as a CUDA graph."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils._triton import has_triton

from kdtool.hardware.cpu_kernels import use_fast_depthwise
from kdtool.hardware.device import configure_cudnn
from kdtool.train.cuda_graph import GraphedStep
from kdtool.train.loader import BatchLoader
from kdtool.train.model import Batch
from kdtool.train.step import StateSnapshot, StepResult, TrainStep
from kdtool.utils.console import logger
from kdtool.utils.errors import get_first_line

MIN_COMPILE_PIXELS = 2_000_000 * 224**2  # for each GPU

StepRunner = Callable[[int, Batch], StepResult]


def should_compile(step: TrainStep) -> bool:
    if step.model.is_quantized or not step.is_capturable:
        if step.model.config.compile:
            logger.info(
                "This recipe trains without torch.compile: it has `qat`, or a method that is not capturable."
            )
        return False
    if step.model.config.compile is not None:
        return step.model.config.compile
    device, sampler = step.device, step.sampler
    pixel_count = sampler.step_count * sampler.batch_size * step.model.student.size.area / device.world_size
    # Triton builds its launchers with the system's C compiler, which slim containers lack.
    return device.is_cuda and pixel_count >= MIN_COMPILE_PIXELS and has_triton() and bool(shutil.which("gcc"))


def should_capture(step: TrainStep) -> bool:
    device = step.device
    return device.is_cuda and device.world_size == 1 and step.model.config.cuda_graph and step.is_capturable


def _compile_models(step: TrainStep, loader: BatchLoader) -> None:
    """Compile the student and a live teacher on a trial batch. If that fails, both stay eager."""
    logger.info("Compiling with torch.compile, which takes a minute or two.")
    model, run_teacher, initial_state = step.model, loader.run_teacher, StateSnapshot(step)
    loader.run_teacher = run_teacher and torch.compile(run_teacher, dynamic=False)
    vars(model)["forward"] = torch.compile(model.forward, dynamic=False)
    try:
        step.begin_step(0)
        model(next(loader.iterate_batches(0)), step.progress)[0]["loss"].backward()
    except TorchDynamoException as error:
        logger.info(f"Training continues without torch.compile: {get_first_line(error)}")
        loader.run_teacher = run_teacher
        del vars(model)["forward"]
    initial_state.restore_state()


@contextmanager
def create_step_runner(
    step: TrainStep, loader: BatchLoader, allow_compile: bool = True
) -> Iterator[StepRunner]:
    """Yield a function that runs the step of a given index on a batch."""

    def run_eagerly(step_index: int, batch: Batch) -> StepResult:
        step.begin_step(step_index)
        return step(batch)

    model, device = step.model.train(), step.device
    with ExitStack() as stack:
        stack.enter_context(model.register_hooks())
        stack.enter_context(configure_cudnn(benchmark=True, allow_tf32=device.mixed_precision))
        if loader.teacher:
            stack.enter_context(loader.teacher.network.register_hooks(loader.signal_names))
        if allow_compile and should_compile(step):
            _compile_models(step, loader)
        elif device.is_cpu:
            stack.enter_context(use_fast_depthwise(model))
        if device.world_size > 1:
            step.distribute_model()
        yield GraphedStep(step) if should_capture(step) else run_eagerly
