import pytest

from kdtool.data.image_size import ImageSize
from kdtool.models.metadata import ModelMetadata
from kdtool.utils.errors import InputError
from tests.models.support import load_model


@pytest.mark.parametrize("label", ["goldfish", "n01443537", "1"])
def test_imagenet_class_matches_by_name_synset_or_index(label):
    metadata = load_model("mobilenetv3_small", ImageSize(32, 32), pretrained=False).metadata
    assert len(set(metadata.classes)) == 1000
    assert metadata.find_class_names([label]).index(label) == 1


def test_require_class_names_rejects_ambiguous_numeric_order():
    metadata = ModelMetadata().with_numbered_classes(12)
    assert metadata.require_class_names(["3", "11"])[11] == "11"
    with pytest.raises(InputError, match="--classes"):
        metadata.require_class_names([str(index) for index in range(12)])
