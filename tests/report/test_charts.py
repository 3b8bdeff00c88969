import pytest
from hypothesis import given
from hypothesis import strategies as st

from kdtool.report.charts import MAX_POINTS, PLOT_BOTTOM, PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, create_chart


@given(st.lists(st.tuples(st.floats(0.001, 1e4), st.floats(0, 100)), min_size=1), st.booleans())
def test_points_are_inside_plot_area(points, log_x):
    chart = create_chart("", "", [("a", points)], log_x)
    assert all(
        PLOT_LEFT <= x <= PLOT_RIGHT and PLOT_TOP <= y <= PLOT_BOTTOM for x, y in chart.series[0].points
    )
    assert 2 <= len(chart.y_ticks) <= 8


@pytest.mark.parametrize("epoch_count", [500, 10_000])
def test_long_series_is_downsampled_with_exact_endpoints(epoch_count):
    points = [(epoch, 100 * epoch / epoch_count) for epoch in range(epoch_count + 1)]
    (series,) = create_chart("", "", [("a", points)]).series
    assert MAX_POINTS / 2 <= len(series.points) <= MAX_POINTS
    assert (series.points[0], series.points[-1]) == ((PLOT_LEFT, PLOT_BOTTOM), (PLOT_RIGHT, PLOT_TOP))
