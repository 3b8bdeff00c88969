"""Add a second classifier to a student: on a distillation token for a plain ViT, else on the same embedding."""

from typing import Any

import timm
import torch
from timm.models import VisionTransformer
from torch import nn

from kdtool.data.image_size import ImageSize
from kdtool.models.adapters.timm import to_size_argument
from kdtool.models.features import DualClassifier
from kdtool.models.network import Network
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError


def _create_distilled_deit(vit: Any, size: ImageSize) -> nn.Module | None:
    """Convert `vit` to timm's distilled DeiT, which loads without kdtool. Return None if the layers differ."""
    if type(vit) is not VisionTransformer or vit.global_pool != "token" or vit.num_prefix_tokens != 1:
        return None
    block = vit.blocks[0]
    distilled = timm.create_model(
        "deit_tiny_distilled_patch16_224",
        img_size=to_size_argument(size),
        patch_size=vit.patch_embed.patch_size[0],
        embed_dim=vit.embed_dim,
        depth=len(vit.blocks),
        num_heads=getattr(block.attn, "num_heads", 1),
        mlp_ratio=getattr(block.mlp, "fc1", vit.head).out_features / vit.embed_dim,
        num_classes=vit.num_classes,
        init_values=1.0 if hasattr(getattr(block, "ls1", None), "gamma") else None,
    )
    for target_block, source_block in zip(distilled.blocks, vit.blocks, strict=True):
        for name in ("drop_path1", "drop_path2"):
            setattr(target_block, name, getattr(source_block, name, None))
    parts = ("patch_embed", "norm_pre", "blocks", "norm", "fc_norm")
    if vit.no_embed_class or any(str(getattr(distilled, part)) != str(getattr(vit, part)) for part in parts):
        return None
    state = vit.state_dict()
    state["dist_token"] = state["cls_token"]
    state["pos_embed"] = torch.cat([state["pos_embed"][:, :1], state["pos_embed"]], dim=1)
    state.update({f"head_dist.{name}": value for name, value in vit.head.state_dict().items()})
    distilled.load_state_dict(state)
    return distilled


def add_distillation_head(network: Network) -> None:
    """Make `network` provide `distillation_logits`."""
    heads = network.get_heads()
    if len(heads) == 2:
        return
    if not network.factory and (distilled := _create_distilled_deit(network.model, network.size)):
        network.replace_model(distilled)
        logger.info("Added a distillation token and a distillation head to the student.")
        return
    with network.suspend_hooks():  # the second head is a deep copy
        network.replace_module(heads[0], DualClassifier(heads[0]))
    if "distillation_logits" not in network.dry_run({"distillation_logits"}):
        raise InputError(
            f"Cannot add a distillation head to the student '{network.adapter.architecture}'. "
            "Use the recipe default, kd or dist."
        )
    logger.info(
        "The student is not a plain ViT, so it trains as a two-head model with no distillation token."
    )


@torch.no_grad()
def fuse_heads(network: Network) -> None:
    """Replace each DualClassifier by one layer with the mean parameters, which gives the same logits."""
    for dual in [module for module in network.modules() if isinstance(module, DualClassifier)]:
        first, second = dual.pair
        for target, source in zip(first.parameters(), second.parameters(), strict=True):
            target.lerp_(source, 0.5)
        network.replace_module(dual, first)
