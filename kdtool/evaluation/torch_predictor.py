"""The `Predictor` for a PyTorch network."""

import numpy as np
import torch

from kdtool.hardware.device import Device, handle_out_of_memory
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network


class TorchPredictor:
    """Moves `network` to `device`, puts it in eval mode, and shares its metadata."""

    def __init__(self, network: Network, device: Device | None = None) -> None:
        self.device = device or Device(torch.device("cpu"))
        with handle_out_of_memory("Add --device cpu."):
            self.network = network.to(self.device.torch_device).eval()

    @property
    def metadata(self) -> ModelMetadata:
        return self.network.metadata

    @metadata.setter
    def metadata(self, metadata: ModelMetadata) -> None:
        self.network.metadata = metadata
        self.network.set_preprocess()  # recomputes the normalization buffers

    @torch.no_grad()
    def __call__(self, crops: np.ndarray) -> np.ndarray:
        with handle_out_of_memory("Add --device cpu."):
            outputs = self.network(self.device.convert_crops(crops))
        return outputs[self.metadata.output].cpu().numpy()
