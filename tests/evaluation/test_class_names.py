import pytest

from kdtool.evaluation.class_names import resolve_output_names
from kdtool.models.metadata import ModelMetadata
from kdtool.utils.errors import InputError

NAMED_MODEL = ModelMetadata(classes=["cat", "wild dog", "bird"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["bird", "cat", "wild dog"], ["cat", "wild dog", "bird"]),
        (["Bird", "Cat", "Wild_Dog"], ["Cat", "Wild_Dog", "Bird"]),
        (["gato", "perro", "ave"], ["gato", "perro", "ave"]),
        (["cat", "dingo", "bird"], ["cat", "dingo", "bird"]),
        (["mammal", "mammal", "bird"], ["mammal", "mammal", "bird"]),
    ],
)
def test_outputs_are_renamed_but_not_reordered(names, expected):
    assert resolve_output_names(NAMED_MODEL, names) == expected


def test_moving_a_name_to_another_output_is_rejected():
    with pytest.raises(InputError, match=r"'bird' to output 0.*for output 2"):
        resolve_output_names(NAMED_MODEL, ["bird", "cat", "dingo"])


def test_unnamed_outputs_take_the_listed_order():
    names = sorted(map(str, range(12)))
    assert resolve_output_names(ModelMetadata().with_numbered_classes(12), names) == names


def test_homonym_among_many_classes_is_accepted():
    model_names = [f"class {index}" for index in range(998)] + ["crane bird", "crane"]
    names = [*model_names[:998], "crane", "crane"]
    assert resolve_output_names(ModelMetadata(classes=model_names), names) == names
