"""Training for embedding models. Labels serve only for evaluation."""

from kdtool.config import DEFAULT_MIN_AREA, ViewsConfig
from kdtool.data.dataset import Dataset
from kdtool.models.network import ModelOutputs
from kdtool.tasks.classification.training import ClassificationTraining
from kdtool.tasks.training import AugmentationTest, TargetSource


class EmbeddingTraining(ClassificationTraining):
    def resolve_views(self, views: ViewsConfig, dataset: Dataset, test: AugmentationTest) -> ViewsConfig:
        """Without labels there is nothing to test, and the methods rely on flips and crops."""
        resize = "crop" if views.resize == "auto" else views.resize
        min_area = views.min_area or DEFAULT_MIN_AREA
        return views.model_copy(update={"flip": bool(views.flip), "resize": resize, "min_area": min_area})

    def create_targets(self, source: TargetSource, teacher: ModelOutputs) -> None:
        return None

    def get_unlabelled_needs(self) -> set[str]:
        return set()


TASK = EmbeddingTraining()
