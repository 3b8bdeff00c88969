"""Digests that identify the function which a network computes."""

import hashlib
import json

import torch

from kdtool.models.network import Network

DIGEST_PREFIX = "v2-"  # format 1 runs of kdtool 0.4 and earlier store a digest with no prefix
_PREPROCESS_FIELDS = (
    "height", "width", "crop_pct", "crop_mode", "interpolation", "antialias", "channel_order", "scale", "mean", "std",
)  # fmt: skip


def _hash_weights(description: str, network: Network, include_names: bool) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in network.model.state_dict().items():
        digest.update((name if include_names else str(list(tensor.shape))).encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


@torch.no_grad()
def _run_probe(network: Network) -> list[list[float]]:
    """Return the output for a fixed image. A factory's code can change while its weights stay the same."""
    pixels = 255 * torch.rand(1, 3, *network.size, generator=torch.Generator().manual_seed(0))
    return network.eval()(pixels.to(network.mean.device))[network.metadata.output].half().tolist()


def compute_digest(network: Network) -> str:
    """Hash the weights, architecture and preprocessing. No Python class or attribute name is included.

    `--resume` compares this value with a stored one, so a change to it needs a migration.
    """
    model, preprocess = network.model, network.metadata.preprocess
    description = [
        getattr(model, "pretrained_cfg", {}).get("architecture"),
        [
            module.num_heads
            for module in model.modules()
            if isinstance(getattr(module, "num_heads", None), int)
        ],
        pooling
        if isinstance(pooling := getattr(model, "global_pool", ""), str)
        else getattr(pooling, "pool_type", ""),
        network.layers,
        [getattr(preprocess, field) for field in _PREPROCESS_FIELDS],
        _run_probe(network) if network.factory else None,
    ]
    return DIGEST_PREFIX + _hash_weights(json.dumps(description), network, include_names=False)


def compute_legacy_digest(network: Network) -> str:
    """Return the digest that kdtool 0.4 and earlier stored, with the class names of those releases."""
    legacy_names = {"FpnDecoder": "Light", "_OnnxModule": "_File"}
    model, preprocess = network.model, network.metadata.preprocess
    layers = [legacy_names.get(type(module).__name__, type(module).__name__) for module in model.modules()]
    head_counts = [getattr(module, "num_heads", None) for module in model.modules()]
    settings = " ".join(f"{field}={getattr(preprocess, field)!r}" for field in _PREPROCESS_FIELDS)
    description = f"{layers} {head_counts} {getattr(model, 'global_pool', '')} {network.layers} {settings}"
    if network.factory:
        description += f"{model} {_run_probe(network)}"
    return _hash_weights(description, network, include_names=True)
