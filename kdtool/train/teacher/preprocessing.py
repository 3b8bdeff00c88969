"""Correct a teacher's assumed preprocessing by the labels of the training images."""

from kdtool.config import TeacherConfig
from kdtool.data.dataset import Dataset
from kdtool.evaluation.assumed_preprocess import COLOR_KEYS, get_fixed_keys, get_stated_keys
from kdtool.evaluation.preprocess_search import search_preprocess
from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.hardware.device import Device
from kdtool.models.network import Network
from kdtool.models.source import ModelSource
from kdtool.train.teacher.head_adaptation import list_class_mappings
from kdtool.utils.console import logger


def correct_preprocess(
    network: Network, source: ModelSource, config: TeacherConfig, dataset: Dataset, device: Device
) -> None:
    """Only a teacher whose outputs may be the data's classes can be checked. It is left on its own device."""
    overridden_keys = set(config.model_dump(include={"mean", "std"}, exclude_none=True))
    fixed_keys, location = get_fixed_keys(get_stated_keys(source), overridden_keys), network.mean.device
    if fixed_keys >= COLOR_KEYS or not dataset.classes:
        return
    if not (mappings := list_class_mappings(network.metadata, dataset.classes)):
        return
    names_by_index = dict(zip(mappings[0], dataset.classes, strict=True))
    class_names = [names_by_index.get(index, "") for index in range(len(network.metadata.classes))]
    result = search_preprocess(
        TorchPredictor(network, device), dataset.train, class_names, fixed_keys=fixed_keys
    )
    network.to(location).set_preprocess(**result.preprocess.model_dump())
    if change := result.format_change():
        logger.warning(
            f"The teacher's preprocessing was selected on {result.image_count} training images: {change}."
        )
