import pytest
import torchvision
from torch import nn

from kdtool.models.features import STAGES
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network


def create_network(model, side=64):
    network = Network(model, ModelMetadata())
    network.set_preprocess(height=side, width=side)
    return network


def get_stage_names(network):
    names = {module: name for name, module in network.model.named_modules()}
    return [names[module] for module in network.adapter.find_stages(network.layers, network.size).values()]


@pytest.mark.parametrize(
    ("architecture", "side", "expected"),
    [
        ("resnet18", 64, ["layer1", "layer2", "layer3", "layer4"]),
        ("resnet18", 32, ["layer1", "layer2", "layer3", "layer4"]),
        ("regnet_y_400mf", 64, [f"trunk_output.block{index}" for index in (1, 2, 3, 4)]),
        ("mobilenet_v2", 64, ["features.3", "features.6", "features.13", "features.18"]),
    ],
)
def test_cnn_stages_are_last_module_at_each_resolution(architecture, side, expected):
    assert get_stage_names(create_network(torchvision.models.get_model(architecture), side)) == expected


def test_vit_stages_are_quarters_of_blocks():
    network = create_network(torchvision.models.VisionTransformer(64, 32, 8, 2, 8, 8))
    assert get_stage_names(network) == [f"encoder.layers.encoder_layer_{index}" for index in (1, 3, 5, 7)]
    assert network.get_shapes()["stage4"] == (8, 2, 2)


def test_single_resolution_cnn_provides_stages():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    )
    assert create_network(model).get_shapes()["features"] == (4, 62, 62)


def test_tracing_keeps_training_mode_and_batch_norm_statistics():
    network = create_network(torchvision.models.resnet18())
    network.model.layer1.eval()
    get_stage_names(network)
    assert network.model.bn1.training and not network.model.layer1.training
    assert network.model.bn1.num_batches_tracked == 0


def test_patch_embedding_is_not_used_for_unknown_token_layout():
    class SequenceFirstViT(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, 8, 16, 16)
            self.block = nn.TransformerEncoderLayer(8, 2, 8)
            self.head = nn.Linear(8, 2)

        def forward(self, images):
            return self.head(self.block(self.patches(images).flatten(2).permute(2, 0, 1)).mean(0))

    network = create_network(SequenceFirstViT())
    assert set(network.get_shapes()) == {"logits", "embedding"}
    network.layers = ["patches"]
    assert set(STAGES) <= set(network.get_shapes())
