import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tsmix import theory

KEY = jax.random.key(0)


def test_margins_and_spreads():
    logits = [[5, 1, 0], [0, np.log(3), 0], [-np.inf, -np.inf, 0], [9, -np.inf, 0]]
    check = theory.check_erm_interpolator(logits, [0, 1, 2, 0])
    assert_allclose(check.margins, [4, np.log(3), np.inf, 9])
    assert check.spreads.tolist() == [1, 0, 0, np.inf] and (check.holds, check.share) == (
        False,
        0.5,
    )
    assert theory.check_erm_interpolator(logits[:1], [0]).holds
    assert not theory.check_erm_interpolator(logits[:1], [0], max_spread=1).holds
    for bad, labels, message in (([[np.nan, 0]], [0], "NaN"), ([[1, 0]], [-1], "labels has -1")):
        with pytest.raises(ValueError, match=message):
            theory.check_erm_interpolator(bad, labels)


def test_the_nearest_neighbour_interpolates_and_is_regular_at_the_papers_radius():
    inputs, labels = theory.sample_overlapping(KEY, 64 * 200, num_classes=64, alpha=0)
    model = theory.nearest_neighbor_interpolator(inputs, labels, num_classes=64)
    assert theory.check_erm_interpolator(model(inputs), labels).holds
    near, far = (
        theory.estimate_regularity(KEY, model, inputs[:400], labels[:400], radius=radius).share
        for radius in (1 / 800, 0.1)
    )
    # With no point of the other class within twice the radius, a point is surely regular.
    assert np.exp(-1) < near < 0.6 and far < 0.01


@pytest.mark.parametrize(("dim", "expected"), [(1, 0.5), (3, 11 / 16)])
def test_regularity_of_a_linear_model_is_a_slab_of_the_ball(dim, expected):
    def model(points):
        return np.stack([2 * points[:, 0], 0 * points[:, 0]], axis=1)

    arguments = KEY, model, np.zeros((2, dim)), [0, 1]
    found = theory.estimate_regularity(*arguments, radius=0.3, num_samples=20_000)
    assert_allclose(found.kept, [expected, 1], atol=0.015)
    assert_allclose(found.lipschitz, [1 if dim == 1 else 0.695, 0], atol=0.03)
    narrow = theory.estimate_regularity(
        *arguments, radius=0.3, density=lambda x, y: abs(x[:, 0]) < 0.1
    )
    assert narrow.kept.tolist() == [1, 1]


@pytest.mark.parametrize("dim", [1, 2])
def test_the_optimum_is_a_mixup_interpolator_and_the_nearest_neighbour_is_not(dim):
    data = theory.sample_overlapping(KEY, 120, num_classes=8, alpha=0.25, dim=dim)

    def optimum(points):
        options = {"num_classes": 8, "max_distance": 2, "smoothing": 1e-3}
        return np.log(theory.mixup_optimum(*data, points, **options).probs)

    nearest = theory.nearest_neighbor_interpolator(*data, num_classes=8)
    good, bad = (
        theory.check_mixup_interpolator(KEY, model, *data, max_distance=2, num_points=64)
        for model in (optimum, nearest)
    )
    assert good.holds and good.deviations.max() < 1e-3 and not bad.holds and bad.share < 0.5


def test_a_model_that_gives_probabilities_is_refused():
    def model(points):
        return np.column_stack([points, 1 - points])

    with pytest.raises(ValueError, match="holds probabilities"):
        theory.check_mixup_interpolator(KEY, model, [0.0, 1.0], [1, 0], max_distance=2)
