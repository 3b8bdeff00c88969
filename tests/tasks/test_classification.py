import numpy as np
import pytest

from kdtool.tasks.classification.metric import ClassificationMetric, compute_paired_difference


def create_metric(predictions, targets):
    return ClassificationMetric(np.array(predictions), np.array(targets), np.ones(len(targets)))


def test_paired_margin_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    outcomes = rng.choice(4, (2000, 300), p=[0.7, 0.1, 0.05, 0.15])  # correct: both, first, second, neither
    results = [compute_paired_difference(np.isin(row, (0, 1)), np.isin(row, (0, 2))) for row in outcomes]
    assert 0.93 < np.mean([abs(gain - 5) <= margin for gain, margin in results]) < 0.97


def test_error_analysis_selects_errors_that_the_reference_avoids():
    student, teacher = create_metric([1, 1, 0, 1], [0, 0, 1, 1]), create_metric([0, 1, 1, 1], [0, 0, 1, 1])
    assert student.count_confusions() == {(0, 1): 2, (1, 0): 1}
    assert student.count_exclusive_errors(teacher) == 2
    assert student.select_errors(["a", "b"], teacher) == {0: "a, predicted as b", 2: "b, predicted as a"}
    assert student.compute_class_scores(["a", "b"]) == {"a": 0, "b": 50}


@pytest.mark.parametrize(
    ("predictions", "targets", "expected"),
    [
        pytest.param([0] * 100, [0, 1] * 50, True, id="constant"),
        pytest.param([0] * 10, [0, 1] * 5, False, id="too_few_images"),
        pytest.param([0, 1] * 35 + [1, 0] * 15, [0, 1] * 50, False, id="weak_model"),
        pytest.param([0] * 100, [0] * 100, False, id="one_class"),
        pytest.param([0] * 99 + [1], [0] * 99 + [1], False, id="dominant_class"),
    ],
)
def test_is_at_chance(predictions, targets, expected):
    assert create_metric(predictions, targets).is_at_chance() == expected
