from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from kdtool.data.image_size import ImageSize
from kdtool.data.samples import Sample
from kdtool.data.split import hold_out


@given(st.lists(st.integers(0, 40), min_size=1), st.floats(0.01, 0.99), st.integers(0, 9))
def test_hold_out_keeps_duplicates_together_and_every_class_in_training(image_ids, fraction, seed):
    samples = [
        Sample(Path(str(index)), str(image_id % 3), bytes([image_id]), ImageSize(1, 1))
        for index, image_id in enumerate(image_ids)
    ]
    train, val = hold_out(samples, fraction, seed)
    assert len(train) + len(val) == len(samples)
    assert not {sample.digest for sample in train} & {sample.digest for sample in val}
    assert {sample.label for sample in train} == {sample.label for sample in samples}
    assert set(hold_out(samples[::-1], fraction, seed)[1]) == set(val)
