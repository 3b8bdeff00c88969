"""Attention maps of a vision transformer's class token."""

import numpy as np
import torch
from PIL import Image, ImageOps

from kdtool.data.samples import Sample, load_crops
from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.utils.errors import InputError


@torch.no_grad()
def compute_attention_maps(predictor: TorchPredictor, crops: np.ndarray) -> np.ndarray:
    """Return the last block's attention from the class token to each patch: (B, heads, H, W)."""
    network = predictor.network
    if not network.adapter.find_last_attention() or getattr(network.model, "cls_token", None) is None:
        raise InputError(
            "--attention needs a vision transformer with a class token, such as dino_s or vit_b."
        )
    # Fused attention returns no weights, so they are recomputed from Q and K.
    queries, keys, _ = network(predictor.device.convert_crops(crops), {"qkv"})["qkv"].unbind(1)
    weights = (queries[:, :, :1] @ keys.mT / queries.shape[-1] ** 0.5).softmax(-1)
    maps = network.adapter.to_feature_map(weights[:, :, 0].mT, network.size)
    assert maps is not None
    return maps.cpu().numpy()


def render_attention(predictor: TorchPredictor, sample: Sample) -> Image.Image:
    """Return a row of panels: the input crop, then one heatmap per attention head."""
    crops = load_crops([sample], predictor.metadata.preprocess)
    panels = [crops[0]]
    for weights in compute_attention_maps(predictor, crops)[0]:
        grayscale = Image.fromarray((255 * weights / weights.max()).astype(np.uint8))
        heatmap = ImageOps.colorize(grayscale, "midnightblue", "yellow", "teal")
        panels.append(np.asarray(heatmap.resize(crops.shape[2:0:-1], Image.Resampling.NEAREST)))
    return Image.fromarray(np.hstack(panels))
