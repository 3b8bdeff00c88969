import pytest

from kdtool.config import Recipe
from kdtool.report.recommendations import get_recommendations
from kdtool.results import Control, DatasetCounts, ModelMetrics, Summary


@pytest.mark.parametrize(
    ("student_accuracy", "gain", "expected_fragments"),
    [
        (89, 1, ["teacher.adapt=finetune", "No significant effect"]),
        (80, -3, ["degraded"]),
        (70, 3, ["--recipe run/recipe.yaml --epochs 40", "improved"]),
        (11, 3, ["near chance", "improved"]),
    ],
)
def test_recommendations_follow_accuracy_and_gain(student_accuracy, gain, expected_fragments):
    summary = Summary.model_construct(
        out="run",
        teacher=ModelMetrics(model="t", size=96, params=1, accuracy=83),
        student=ModelMetrics(model="s", size=96, params=1, accuracy=student_accuracy),
        control=Control(accuracy=student_accuracy - gain, gain=gain, margin=2),
        images=DatasetCounts(classes=10, train=1, val=1, unlabelled=0),
    )
    recommendations = get_recommendations(summary, Recipe())
    assert all(fragment in text for fragment, text in zip(expected_fragments, recommendations, strict=True))


def test_recommendation_for_a_long_run_adds_views():
    teacher, student = (ModelMetrics(model="m", size=96, params=1, accuracy=value) for value in (90, 80))
    counts = DatasetCounts(classes=10, train=1, val=1, unlabelled=0)
    summary = Summary.model_construct(out="my run", teacher=teacher, student=student, images=counts)
    (recommendation,) = get_recommendations(summary, Recipe(train={"epochs": 36}))
    assert recommendation.endswith(
        "kdtool distill --recipe 'my run/recipe.yaml' --epochs 144 --set views.count=6"
    )
