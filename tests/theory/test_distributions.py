import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import spatial, stats

from tsmix import theory

KEY = jax.random.key(0)


@pytest.mark.parametrize("k", [2, 5, 1024])
def test_the_line_is_definition_4_1(k):
    starts = [(y - 1) // 2 * k + 0.3 * ((y - 1) % 2) for y in range(1, k + 1)]
    inputs, labels = theory.sample_overlapping(KEY, 20_000, num_classes=k, alpha=0.3)
    assert stats.kstest(inputs[:, 0] - np.take(starts, labels), "uniform").pvalue > 0.01
    assert stats.chisquare(np.bincount(labels, minlength=k)).pvalue > 0.01
    assert len(np.unique(inputs)) == len(inputs)  # float32 would merge most of them


@pytest.mark.parametrize("dim", [1, 2, 3, 70])
@pytest.mark.parametrize("alpha", [0, 0.25, 1])
def test_pairs_overlap_by_one_less_alpha_and_lie_apart(dim, alpha):
    options = {"num_classes": 20, "alpha": alpha}
    inputs, labels = theory.sample_overlapping(KEY, 5000, dim=dim, **options)
    posterior = theory.overlapping_posterior(inputs, **options)
    own, partner = (posterior[np.arange(5000), y] for y in (labels, labels ^ 1))
    assert_array_equal(own + partner, 1)
    assert_allclose(np.mean(partner == 0.5), 1 - alpha, atol=0.02)
    corners = theory.overlapping_supports(dim=dim, **options)
    assert spatial.distance.pdist(corners[::2]).min() == 20


def test_bad_arguments_are_named():
    for options in ({"alpha": 1.5}, {"alpha": np.nan}, {"num_classes": 1}, {"dim": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            theory.sample_overlapping(KEY, 5, **{"num_classes": 4, "alpha": 0.5} | options)
    with pytest.raises(ValueError, match="not finite in row 1"):
        theory.overlapping_posterior([0, np.nan], num_classes=2, alpha=0.5)
