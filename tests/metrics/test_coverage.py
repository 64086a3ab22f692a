"""The intervals of `tsmix evaluate`, by simulation. docs/metrics.md has the long version."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from tests.metrics import simulation
from tests.support import reference
from tests.support.models import measure
from tsmix import Predictions


@pytest.mark.parametrize(
    ("shape", "true_ece", "rows", "widest"),
    [
        ("overconfident", 0, 200, 0.16),
        ("all near 1", 0.01, 200, 0.05),
        ("one region", 0.04, 200, 0.2),
        ("soft labels", 0.15, 200, 0.09),
        ("mistakes weigh 4", 0.01, 200, 0.25),
        ("sign-changing", 0.04, 2000, 0.07),
    ],
)
def test_the_calibration_errors_intervals_cover(shape, true_ece, rows, widest):
    coverage, widths = simulation.coverage_and_width(shape, true_ece, rows, 80)
    width = dict(zip(simulation.KEYS, widths, strict=True))
    assert coverage.min() >= 0.9
    assert max(width[key] for key in ("ece", "adaptive_ce", "average_ce", "smooth_ce")) < widest


def test_a_large_error_is_pinned_down_about_as_a_mean_would_be():
    data, truth = simulation.draw("overconfident", 0.15, 20_000, np.random.default_rng(0))
    found = measure(data, 15, mode="positive_class", seed=0).intervals
    residuals = data.scores[:, 1] - data.labels
    expected = stats.norm(residuals.mean(), stats.sem(residuals)).interval(0.95)
    for key in ("ece", "adaptive_ce", "smooth_ce"):
        assert found[key] == approx(expected, abs=2e-4)
    low, high = found["maximum_ce"]
    assert low < truth["maximum_ce"] < high < low + 0.07


def test_the_scores_intervals_are_wilsons_and_the_normal_one():
    logits, labels = reference.predictions(0)
    found = measure(Predictions(logits, labels), 15, seed=0).intervals
    hits, losses = int((logits.argmax(1) == labels).sum()), reference.losses(logits, labels)
    assert found["accuracy"] == approx(stats.binomtest(hits, 200).proportion_ci(method="wilson"))
    assert found["nll"] == approx(stats.norm(losses.mean(), stats.sem(losses)).interval(0.95))


def test_the_scores_intervals_cover_when_weights_go_with_the_mistakes():
    logits, labels = reference.predictions(0, rows=50_000, temperature=1)
    random, covered = np.random.default_rng(0), []
    weights = np.where(logits.argmax(1) == labels, 1, 4) * random.uniform(0.5, 2, 50_000)
    truth = {key: reference.FORMULAS[key](logits, labels) for key in ("accuracy", "nll", "brier")}
    for rows in random.choice(50_000, (150, 200), p=1 / weights / np.sum(1 / weights)):
        found = measure(Predictions(logits[rows], labels[rows], weights=weights[rows]), 15, seed=0)
        covered.append(
            [found.intervals[k][0] < x < found.intervals[k][1] for k, x in truth.items()]
        )
    assert np.mean(covered, axis=0) == approx(0.95, abs=0.045)
