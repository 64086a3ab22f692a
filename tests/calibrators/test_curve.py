import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

from tests.support import reference
from tests.support.calibrators import calibrated, fresh_nll
from tsmix import apply_calibrator, fit_calibrator


def thin_tailed(rows, classes):
    """A model that is too sure against its unlikely classes, and the true log-probabilities."""
    logits, labels = reference.predictions(0, rows=rows, classes=classes, temperature=1)
    truth = special.log_softmax(logits, axis=1)
    return np.float32(truth + 3 * np.minimum(truth + 3, 0)), labels, truth


def test_without_a_prior_it_is_scipys_maximum_likelihood():
    logits, labels, _ = thin_tailed(200, 4)
    calibrator = fit_calibrator(logits, labels, method="curve", regularization=0)
    points = special.log_softmax(np.float64(logits) / float(calibrator.params["unit"]), axis=1)
    knots = np.r_[-1e4, calibrator.params["knots"], 0]

    def bent(slopes):
        return np.interp(points, knots, np.r_[np.cumsum((-slopes * np.diff(knots))[::-1])[::-1], 0])

    own = bent(np.float64(calibrator.params["slopes"]))
    assert_allclose(calibrated(calibrator, logits), reference.softmax(own), atol=1e-5)
    best = optimize.minimize(
        lambda slopes: reference.nll(bent(slopes), labels), np.ones(10), bounds=[(0, None)] * 10
    )
    assert reference.nll(own, labels) == pytest.approx(best.fun, abs=2e-4)


@pytest.mark.parametrize(("rows", "classes"), [(500, 100), (1000, 1000)])
def test_it_mends_most_of_what_a_temperature_leaves_in_a_thin_tail(rows, classes):
    logits, labels, truth = thin_tailed(rows + 4000, classes)
    if classes > 100:  # nearly all of the mass lies below -3
        logits = np.float32(truth + 3 * np.minimum(truth + 6, 0))
    best = reference.nll(truth[rows:], labels[rows:])
    left = fresh_nll("temperature", logits, labels, rows) - best
    assert left > 0.03 and fresh_nll("curve", logits, labels, rows) - best < left / 2


def test_it_keeps_every_predicted_class_even_by_the_last_bit():
    logits, labels, _ = thin_tailed(200, 4)
    calibrator = fit_calibrator(1000 * logits, labels, method="curve")
    logits[:, 3] = np.nextafter(logits.max(1), np.inf)
    assert_array_equal(apply_calibrator(calibrator, logits).argmax(1), 3)
