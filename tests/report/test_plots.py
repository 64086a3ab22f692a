import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

from tests.support import reference
from tsmix import Confidences, plot, reliability_bins

PLOTS = plot.reliability_diagram, plot.confidence_histogram, plot.smooth_reliability_diagram
FORECASTS = Confidences([0.25] * 4 + [0.95] * 6), [0] * 4 + [1] * 3 + [0] * 3


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("draw", PLOTS)
def test_axes_go_in_and_come_out(draw, ax):
    logits, labels = reference.predictions(0)
    assert draw(logits, labels, ax=ax) is ax and not plt.get_fignums()
    figure = draw(logits, labels).figure
    figure.canvas.draw()
    plt.close(figure)
    with pytest.raises(ValueError, match="label 9 in row 0"):
        draw([[0.0, 1.0]], [9], ax=ax)


def test_only_filled_bins_are_drawn_with_wilson_intervals(ax):
    plot.reliability_diagram(*FORECASTS, ax=ax, level=0.9)
    assert_allclose(ax.lines[-1].get_xydata(), [[0.25, 0], [0.95, 0.5]], rtol=1e-6)
    expected = [stats.binomtest(k, n).proportion_ci(0.9, "wilson") for k, n in ((0, 4), (3, 6))]
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 1], expected, atol=1e-7)


def test_histogram_shows_shares_and_means(ax):
    plot.confidence_histogram(*FORECASTS, ax=ax, num_bins=4)
    assert_allclose([bar.get_height() for bar in ax.patches], [0.4, 0, 0, 0.6])
    assert_allclose([line.get_xdata()[0] for line in ax.lines], [0.67, 0.3], rtol=1e-6)


@pytest.mark.parametrize("draw", PLOTS[:2])
def test_bins_draw_as_their_rows_do(draw, ax):
    bins = reliability_bins(*FORECASTS)
    lines = (draw(*given, ax=Figure().subplots()).lines for given in (FORECASTS, [bins]))
    for of_rows, of_bins in zip(*lines, strict=True):
        assert_allclose(of_bins.get_xydata(), of_rows.get_xydata())
    with pytest.raises(TypeError, match="give no labels"):
        draw(bins, FORECASTS[1], ax=ax)
    with pytest.raises(TypeError, match="labels are needed"):
        draw(FORECASTS[0], ax=ax)
    with pytest.raises(ValueError, match="a diagram per class"):
        draw(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), bins), ax=ax)


def test_smooth_curve_follows_the_truth_and_stops_with_the_data(ax):
    random = np.random.default_rng(0)
    confidence = random.uniform(0.5, 1, 50_000)
    outcomes = random.random(50_000) < confidence**2
    plot.smooth_reliability_diagram(Confidences(confidence), outcomes, ax=ax, bandwidth=0.03)
    x, y = ax.lines[-1].get_xydata().T
    assert np.isnan(y[:100]).all() and np.nanmin(x) > 0.5
    assert np.nanmax(np.abs(y - x**2)) < 0.03
