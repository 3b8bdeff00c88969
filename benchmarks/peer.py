"""One training run of a peer: timm's distillation task, torchdistill, or a plain loop with no teacher.

`against_peers.py` starts this. The losses are those of each peer's documentation. The optimizer, schedule,
crops, head initialization and `channels_last` match kdtool's default settings, before any recipe overrides them.
"""

import argparse
import json
import math
import os
import random
import time
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data import create_loader
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from timm.task import LogitDistillationTask
from timm.utils import random_seed
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import Normalize

LEARNING_RATE, WEIGHT_DECAY, LABEL_SMOOTHING, TEMPERATURE = 1e-3, 0.02, 0.1, 4.0
CROP_FRACTIONS = (1.0, 0.875)  # the reported accuracy is the maximum over these center crops

Loss = Callable[[Tensor, Tensor], Tensor]


def create_timm_loss(
    student: nn.Module, teacher: nn.Module, device: torch.device, compiled: bool = False
) -> Loss:
    criterion = nn.CrossEntropyLoss(label_smoothing=LABEL_SMOOTHING)
    task = LogitDistillationTask(
        student, teacher, criterion, task_loss_weight=0.3, temperature=TEMPERATURE, device=device
    )
    task.to(device).train()
    if compiled:
        task.compile()
    return lambda images, labels: task(images, labels)["loss"]


def create_torchdistill_loss(student: Any, teacher: Any, device: torch.device) -> Loss:
    from torchdistill.core.distillation import DistillationBox

    # torchdistill feeds both models one tensor, so the teacher gets its own normalization here.
    student_stats, teacher_stats = (
        {key: np.array(model.pretrained_cfg[key]) for key in ("mean", "std")} for model in (student, teacher)
    )
    renormalize = Normalize(
        (teacher_stats["mean"] - student_stats["mean"]) / student_stats["std"],
        teacher_stats["std"] / student_stats["std"],
    )
    outputs = {
        f"{role}_module_{key}": value
        for role in ("student", "teacher")
        for key, value in (("path", "."), ("io", "output"))
    }
    settings = {**outputs, "temperature": TEMPERATURE, "alpha": 0.5, "label_smoothing": LABEL_SMOOTHING}
    terms = {"kd": {"criterion": {"key": "KDLoss", "kwargs": settings}, "weight": 1.0}}
    config = {
        "num_epochs": 1,
        "teacher": {"forward_proc": "forward_batch_only", "requires_grad": False},
        "student": {"forward_proc": "forward_batch_only"},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": terms}},
    }
    box = DistillationBox(nn.Sequential(renormalize, teacher), student, {}, config, device, None, False, 1.0)
    box.pre_epoch_process(epoch=0)
    return box.forward_process


def create_plain_loss(student: nn.Module, _: nn.Module, __: torch.device) -> Loss:
    criterion = nn.CrossEntropyLoss(label_smoothing=LABEL_SMOOTHING)
    return lambda images, labels: criterion(student(images), labels)


LOSS_FACTORIES = {
    "timm": create_timm_loss,
    "torchdistill": create_torchdistill_loss,
    "plain": create_plain_loss,
}


def create_image_loader(
    images: Dataset,
    student: Any,
    size: int,
    batch_size: int,
    device: torch.device,
    crop_fraction: float | None = None,
) -> Any:
    """Create the loader as timm's train.py does. Without `crop_fraction`, it is a training loader."""
    stats = {key: student.pretrained_cfg[key] for key in ("mean", "std", "interpolation")}
    cpu_count, is_gpu = len(os.sched_getaffinity(0)), device.type == "cuda"
    worker_count = 0 if crop_fraction else max(1, cpu_count - 2) if is_gpu else cpu_count // 4
    return create_loader(
        images, size, batch_size, is_training=not crop_fraction, scale=(0.5, 1.0), color_jitter=0.0,
        crop_pct=crop_fraction, num_workers=worker_count, persistent_workers=worker_count > 0, pin_memory=is_gpu,
        use_prefetcher=is_gpu, device=device, **stats,
    )  # fmt: skip


@torch.no_grad()
def compute_accuracy(student: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> float:
    correct = [
        student.eval()(images.contiguous(memory_format=torch.channels_last)).argmax(1) == labels
        for images, labels in batches
    ]
    return 100 * torch.cat(correct).float().mean().item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=LOSS_FACTORIES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", required=True, help="a saved model directory")
    parser.add_argument("--student", required=True, help="a timm name")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument(
        "--head-rate", type=float, default=1.0, help="the classifier's learning rate multiplier"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--steps", type=int, help="only time this many steps, after 25%% as many warm-up steps"
    )
    parser.add_argument("--mixed", action="store_true", help="bfloat16 autocast")
    return parser.parse_args()


def main() -> None:
    args, device = parse_arguments(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    random_seed(args.seed)
    images = ImageFolder(args.data / "train")
    student = timm.create_model(args.student, pretrained=True, num_classes=len(images.classes))
    nn.init.normal_(student.get_classifier().weight, std=0.005)
    teacher = timm.create_model(f"local-dir:{args.teacher}", pretrained=True).eval()
    for model in (student, teacher):
        model.to(device, memory_format=torch.channels_last)
    compute_loss = LOSS_FACTORIES[args.peer](student, teacher, device)

    warmup_step_count = math.ceil((args.steps or 0) / 4)
    if args.steps:  # one long epoch, as on large data
        images.samples = random.choices(images.samples, k=(warmup_step_count + args.steps) * args.batch)
    batches = create_image_loader(images, student, args.size, args.batch, device)
    step_count, head_parameters = args.epochs * len(batches), set(student.get_classifier().parameters())
    groups = [
        {
            **group,
            "params": [p for p in group["params"] if (p in head_parameters) == is_head],
            "lr": LEARNING_RATE * rate_factor,
        }
        for group in param_groups_weight_decay(student, WEIGHT_DECAY)
        for is_head, rate_factor in ((False, 1.0), (True, args.head_rate))
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    scheduler = CosineLRScheduler(
        optimizer, step_count, warmup_t=step_count // 10, warmup_lr_init=0, t_in_epochs=False
    )
    timestamps = []
    for step, (pixels, labels) in enumerate(chain.from_iterable(repeat(batches, args.epochs)), 1):
        scheduler.step_update(step)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.mixed):
            loss = compute_loss(pixels.contiguous(memory_format=torch.channels_last), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (warmup_step_count, step_count):
            loss.item()  # synchronizes with the GPU
            timestamps.append(time.monotonic())

    if args.steps:
        print(json.dumps({"images_per_second": args.steps * args.batch / (timestamps[1] - timestamps[0])}))
        return
    validation_images = ImageFolder(args.data / "val")
    accuracies = [
        compute_accuracy(
            student, create_image_loader(validation_images, student, args.size, 64, device, crop_fraction)
        )
        for crop_fraction in CROP_FRACTIONS
    ]
    print(json.dumps({"accuracy": max(accuracies), "by_crop_fraction": accuracies}))


if __name__ == "__main__":
    main()
