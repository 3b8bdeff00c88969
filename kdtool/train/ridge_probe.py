"""Quick leave-one-out ridge regression on frozen embeddings of training images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kdtool.models.network import Network
from kdtool.train.view_batch import ViewBatch

PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)


@torch.no_grad()
def compute_embeddings(network: Network, views: ViewBatch) -> Tensor:
    """Return the embedding of each view, on the host. The processes share the work, and each gets the whole."""
    device, preprocess, location = views.store.device, network.metadata.preprocess, network.mean.device
    network.to(device.torch_device).eval()
    chunks = views[device.get_rank_slice(len(views))].iterate_chunks(
        device.get_inference_batch_size(network.size.area)
    )
    parts = [network(chunk.render_pixels(preprocess))["embedding"].cpu() for chunk in chunks]
    network.to(location)
    return torch.cat([part for rank_parts in device.gather(parts) for part in rank_parts])


def compute_loo_scores(
    embeddings: Tensor, targets: Tensor, penalties: Sequence[float], queries: Tensor | None = None
) -> list[Tensor]:
    """For each penalty, predict each row's target from a fit on all other rows.

    With `queries`, that fit is applied to the same row of `queries` in place of `embeddings`.
    """
    center, targets = embeddings.mean(0), targets.double()
    inputs = F.normalize(embeddings - center).double()
    kernel = inputs @ inputs.T + 1  # the 1 is an intercept
    query_kernel = kernel if queries is None else F.normalize(queries - center).double() @ inputs.T + 1
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel)
    scores = []
    for penalty in penalties:
        inverse = (eigenvectors / (eigenvalues + penalty)) @ eigenvectors.T
        coefficients = inverse @ targets
        # Removing row i subtracts inverse[:, i] * coefficients[i] / inverse[i, i] from the coefficients.
        leverages = (query_kernel * inverse).sum(1) / inverse.diagonal()
        scores.append(query_kernel @ coefficients - leverages[:, None] * coefficients)
    return scores


def compute_loo_accuracy(embeddings: Tensor, targets: Tensor) -> float:
    """Return the leave-one-out accuracy in percent, at the best penalty."""
    all_scores = compute_loo_scores(embeddings, targets, PENALTIES)
    return max(100 * (scores.argmax(1) == targets.argmax(1)).double().mean().item() for scores in all_scores)
