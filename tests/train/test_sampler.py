from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kdtool.config import Recipe
from kdtool.train.sampler import BatchSampler


@given(st.integers(2, 50), st.integers(2, 20), st.integers(1, 3), st.sampled_from([None, 1, 3]), st.data())
def test_batch_sampler_covers_images_and_resumes_at_step(image_count, batch_size, repeats, view_count, data):
    train = {"epochs": 3, "min_steps": 10, "batch_size": batch_size, "repeats": repeats}
    sampler = BatchSampler(image_count, Recipe(train=train, views={"count": view_count}))

    def list_batches(start_step):
        return [list(map(tuple, np.stack(batch, 1))) for batch in sampler.iterate_batches(start_step)]

    batches = list_batches(0)
    assert len(batches) == sampler.step_count >= 10
    assert {len(batch) for batch in batches} == {min(image_count, batch_size)}
    start_step = data.draw(st.integers(0, sampler.step_count))
    assert list_batches(start_step) == batches[start_step:]
    visits = Counter(index for batch in batches[: sampler.steps_per_pass] for index, _ in batch)
    assert len(visits) == image_count if repeats == 1 else max(visits.values()) <= repeats
    repeated_views = set(zip(*sampler.list_repeated_views(), strict=True))
    assert view_count is None or {view for batch in batches for view in batch} <= repeated_views
