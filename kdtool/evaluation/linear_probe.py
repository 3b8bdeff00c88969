"""Fit a linear classifier on frozen embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

L2_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
DEFAULT_L2_PENALTY = 1e-3  # when there are too few images to hold any out
CHUNK_SIZE = 8192
MAX_LBFGS_LOGITS = 4_000_000  # images times classes; above it, L-BFGS takes minutes on a CPU
LOGIT_SCALES = [0.7**power for power in range(16)]


def _minimize_cross_entropy(head: nn.Linear, inputs: Tensor, labels: Tensor, penalty: float) -> None:
    optimizer = torch.optim.LBFGS(
        head.parameters(), max_iter=50, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        total_loss = penalty * head.weight.square().sum()
        total_loss.backward()
        for rows, targets in zip(inputs.split(CHUNK_SIZE), labels.split(CHUNK_SIZE), strict=True):
            chunk_loss = F.cross_entropy(head(rows), targets, reduction="sum") / len(inputs)
            chunk_loss.backward()
            total_loss = total_loss.detach() + chunk_loss.detach()
        return total_loss

    optimizer.step(compute_loss)


def _create_validation_mask(labels: Tensor) -> Tensor:
    """Select the second image of each class, and every fifth image of the class after it."""
    sorted_labels, order = labels.sort(stable=True)
    class_starts = torch.searchsorted(sorted_labels, sorted_labels)
    indices_in_class = torch.arange(len(labels), device=labels.device) - class_starts
    return torch.empty_like(labels).scatter_(0, order, indices_in_class) % 5 == 1


def _fit_lda(head: nn.Linear, inputs: Tensor, labels: Tensor, penalty: float) -> None:
    """Linear discriminant analysis: one pass over `inputs`, where L-BFGS needs hundreds."""
    counts = labels.bincount(minlength=head.out_features).clamp(min=1)[:, None]
    means = torch.zeros_like(head.weight).index_add_(0, labels, inputs) / counts
    scatter = (inputs.T @ inputs - means.T @ (counts * means)) / len(inputs)
    scatter.diagonal().add_(penalty)
    head.weight.data = torch.linalg.solve(scatter, means.T).T.contiguous()
    head.bias.data = counts[:, 0].log() - (head.weight.data * means).sum(1) / 2


@torch.no_grad()
def _fit_calibrated_lda(head: nn.Linear, inputs: Tensor, labels: Tensor, validation_mask: Tensor) -> float:
    """Fit LDA, then calibrate the logit scale on `validation_mask`. Return the accuracy there."""
    validation_mask = validation_mask & (validation_mask.cumsum(0) <= CHUNK_SIZE // 4)
    _fit_lda(head, inputs[~validation_mask], labels[~validation_mask], L2_PENALTIES[0])
    logits, targets = head(inputs[validation_mask]), labels[validation_mask]
    best_scale = min(LOGIT_SCALES, key=lambda scale: F.cross_entropy(scale * logits, targets).item())
    for parameter in head.parameters():
        parameter.mul_(best_scale)
    return (logits.argmax(1) == targets).float().mean().item()


def _fit_logistic_regression(
    head: nn.Linear, inputs: Tensor, labels: Tensor, validation_mask: Tensor
) -> float:
    """Select the penalty by the loss on `validation_mask`, then fit on all rows. Return the accuracy there."""
    best_loss, best_penalty, best_accuracy = torch.inf, DEFAULT_L2_PENALTY, 0.0
    for penalty in L2_PENALTIES if validation_mask.any() else ():
        _minimize_cross_entropy(head, inputs[~validation_mask], labels[~validation_mask], penalty)
        with torch.no_grad():
            logits, targets = head(inputs[validation_mask]), labels[validation_mask]
        loss = F.cross_entropy(logits, targets).item()
        if loss >= best_loss:
            break
        best_loss, best_penalty = loss, penalty
        best_accuracy = (logits.argmax(1) == targets).float().mean().item()
    _minimize_cross_entropy(head, inputs, labels, best_penalty)
    return best_accuracy


def fit_linear_probe(embeddings: Tensor, labels: Tensor, class_count: int) -> tuple[nn.Linear, float]:
    """Return the classifier and its held-out accuracy from 0 to 1, which is 0 if no image can be held out."""
    mean = embeddings.float().mean(0)
    inputs = embeddings.to(torch.float32, copy=True).sub_(mean)
    std = inputs.std().clamp(min=1e-8)
    inputs /= std
    head = nn.Linear(inputs.shape[1], class_count, device=inputs.device)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)

    validation_mask = _create_validation_mask(labels)
    use_lda = len(inputs) * class_count > MAX_LBFGS_LOGITS and validation_mask.any()
    accuracy = (_fit_calibrated_lda if use_lda else _fit_logistic_regression)(
        head, inputs, labels, validation_mask
    )

    head.requires_grad_(False).zero_grad()
    head.weight.div_(std)
    head.bias.sub_(head.weight @ mean)
    return head, accuracy
