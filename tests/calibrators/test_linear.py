import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from tests.support import reference
from tests.support.calibrators import biased, calibrated, fresh_nll
from tsmix import FitStatus, fit_calibrator

LINEAR = ["temperature_bias", "vector", "matrix"]


@pytest.mark.parametrize("method", ["temperature_bias", "vector"])
def test_without_a_prior_the_fit_is_scipys_maximum_likelihood(method):
    logits, labels = biased(0)
    calibrator = fit_calibrator(logits, labels, method=method, regularization=0)
    features = special.log_softmax(np.float64(logits) / float(calibrator.params["unit"]), axis=1)
    start = np.r_[np.zeros(4), np.ones(4 if method == "vector" else 1)]
    best = optimize.minimize(
        lambda p: reference.nll(features * p[4:] + p[:4], labels), start, tol=1e-8
    ).x
    assert calibrator.converged
    expected = reference.softmax(features * best[4:] + best[:4])
    assert_allclose(calibrated(calibrator, logits), expected, atol=1e-4)


def test_without_a_prior_matrix_scaling_is_logistic_regression_on_log_probabilities():
    logits, labels = biased(0)
    calibrator = fit_calibrator(logits, labels, method="matrix", regularization=0)
    features = special.log_softmax(np.float64(logits) / float(calibrator.params["unit"]), axis=1)
    peer = LogisticRegression(C=np.inf, tol=1e-10, max_iter=5000).fit(features, labels)
    assert calibrator.converged
    assert_allclose(calibrated(calibrator, logits), peer.predict_proba(features), atol=2e-4)


@pytest.mark.parametrize("method", LINEAR)
def test_linear_methods_on_awkward_input(method):
    logits, labels = biased(0)
    plain = calibrated(fit_calibrator(logits, labels, method=method), logits)
    for scale in (np.float32(1e-12), np.float32(1e12)):
        calibrator = fit_calibrator(logits * scale, labels, method=method)
        assert_allclose(calibrated(calibrator, logits * scale), plain, atol=5e-5)

    perfect = fit_calibrator(logits, logits.argmax(1), method=method)
    assert perfect.status == FitStatus.AT_ZERO
    assert_allclose(calibrated(perfect, logits), reference.softmax(logits), atol=1e-6)

    uneven = np.where(np.arange(200) % 2, labels, 0)
    flat = fit_calibrator(0 * logits, uneven, method=method)
    assert flat.converged
    assert_allclose(calibrated(flat, 0 * logits)[0], np.bincount(uneven) / 200, atol=0.02)

    for blocked in (-np.inf, -1e9):
        logits[labels != 2, 2] = blocked
        calibrator = fit_calibrator(logits, labels, method=method)
        assert calibrator.converged
        assert calibrated(calibrator, logits)[labels != 2, 2].max() <= 0.002


def test_matrix_defaults_hold_up_at_100_classes_and_still_learn_swapped_classes():
    logits, labels = reference.predictions(0, rows=15_000, classes=100)
    plain = fresh_nll("temperature", logits, labels, 5000)
    assert fresh_nll("matrix", logits, labels, 5000) < plain + 0.005
    swapped = logits[:, [1, 0, *range(2, 100)]]
    assert fresh_nll("matrix", swapped, labels, 5000) < fresh_nll("vector", swapped, labels, 5000)
