import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tsmix
from tests.support import reference

nll, ece = tsmix.negative_log_likelihood, tsmix.expected_calibration_error


@pytest.fixture
def key():
    return jax.random.key(0)


def assert_normal_interval(interval, values, level=0.95):
    error = values.std() / np.sqrt(len(values))
    assert_allclose(interval.estimate, values.mean(), atol=1e-6)
    expected = stats.norm(values.mean(), error).interval(level)
    assert_allclose((interval.low, interval.high), expected, atol=0.25 * error)


def test_the_interval_of_a_mean_is_the_normal_one(key):
    logits, labels = reference.predictions(0, rows=2000)
    interval = tsmix.bootstrap_interval(key, nll, logits, labels, level=0.8)
    assert_normal_interval(interval, reference.losses(logits, labels), 0.8)


def test_masked_rows_are_never_drawn_and_do_not_count(key):
    logits, labels = reference.predictions(0, rows=2000)
    mask = np.arange(2000) % 4 == 1
    logits[~mask] = np.nan
    interval = tsmix.bootstrap_interval(key, nll, logits, labels, mask=mask, num_resamples=3000)
    assert_normal_interval(interval, reference.losses(logits[mask], labels[mask]))


def test_a_difference_is_paired(key):
    logits, labels = reference.predictions(0, rows=2000)
    interval = tsmix.bootstrap_difference(key, nll, logits, 0.95 * logits, labels)
    differences = reference.losses(logits, labels) - reference.losses(0.95 * logits, labels)
    assert_normal_interval(interval, differences)


def test_any_function_is_a_metric_also_under_jit(key):
    logits, labels = reference.predictions(0, rows=2000)

    def mean_top(logits, labels):
        return jnp.mean(logits.max(1))

    interval = jax.jit(tsmix.bootstrap_interval, static_argnums=1)(key, mean_top, logits, labels)
    assert_normal_interval(interval, logits.max(1))


@pytest.mark.parametrize(
    "predictions",
    [
        np.log([[0.7, 0.2, 0.1]] * 50),
        tsmix.Probabilities([[0.0, 0.3, 0.7]] * 50),
        tsmix.Confidences([0.7] * 50),
    ],
)
def test_baseline_is_the_binomial_expectation(key, predictions):
    hits = np.arange(51)
    expected = stats.binom(50, 0.7).pmf(hits) @ np.abs(hits / 50 - 0.7)
    baseline = tsmix.calibrated_baseline(key, ece, predictions, num_resamples=4000)
    assert_allclose(baseline.estimate, expected, atol=0.002)
    assert baseline.low < expected < baseline.high


def test_an_infinite_loss_gives_an_infinite_end(key):
    interval = tsmix.bootstrap_interval(key, nll, [[0.0, -np.inf]] * 9, [0] * 8 + [1])
    assert (interval.low, interval.high) == (0, np.inf)


def test_bad_input(key):
    with pytest.raises(ValueError, match="label 3 in row 0"):
        tsmix.bootstrap_interval(key, nll, [[0.0, 1.0]], [3])
    with pytest.raises(ValueError, match="NaN in row 0"):
        tsmix.calibrated_baseline(key, ece, [[np.nan, 1.0]])
    with pytest.raises(ValueError, match="level"):
        tsmix.bootstrap_interval(key, nll, [[0.0, 1.0]], [0], level=95)
    with pytest.raises(TypeError, match="JAX scalar"):
        tsmix.bootstrap_interval(key, tsmix.softmax_cross_entropy, [[0.0, 1.0]], [0])


@pytest.mark.parametrize(
    ("classes", "rows", "sharper"), [(2, 200, 1), (100, 100, 1), (10, 500, 1.5)]
)
def test_the_interval_of_a_calibration_error_allows_for_its_bias(classes, rows, sharper):
    pool, _ = reference.predictions(0, rows=40_000, classes=classes, temperature=1)
    ece, random = tsmix.expected_calibration_error, np.random.default_rng(0)
    truth, covered = ece(sharper * pool, reference.softmax(pool)), 0
    for logits in pool[: 40 * rows].reshape(40, rows, classes):
        labels = np.argmax(logits + random.gumbel(size=logits.shape), axis=1)
        found = tsmix.bootstrap_interval(
            jax.random.key(0), ece, sharper * logits, labels, num_resamples=200
        )
        covered += found.low - 1e-6 <= truth <= found.high
    assert covered >= 35
