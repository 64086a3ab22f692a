import numpy as np
from numpy.testing import assert_allclose
from scipy import special
from sklearn.isotonic import IsotonicRegression

import tsmix
from tests.support import reference
from tests.support.calibrators import biased, calibrated
from tsmix import fit_calibrator


def test_isotonic_is_sklearns_with_ties_and_weights():
    (logits, labels), (new, _) = biased(0), biased(1)
    logits[100:] = logits[:100]
    weights = np.random.default_rng(0).random(200)
    calibrator = fit_calibrator(
        logits, labels, method="isotonic", weights=weights, regularization=0
    )
    for points in (logits, new):
        curves = [
            IsotonicRegression(out_of_bounds="clip")
            .fit(reference.softmax(logits)[:, k], labels == k, weights)
            .predict(reference.softmax(points)[:, k])
            for k in range(4)
        ]
        # Where every curve is 0, the model's own probabilities stand.
        curves = np.where(np.any(curves, axis=0), curves, reference.softmax(points).T)
        expected = np.transpose(curves / np.sum(curves, axis=0))
        assert_allclose(calibrated(calibrator, points), expected, atol=2e-4)
    assert calibrator.params["knots"].shape[1] < 60


def test_isotonic_has_room_for_the_most_pools_that_hard_labels_allow():
    # A miss, then pairs of a hit and a miss in which the hit weighs ever more, then a hit.
    scores, labels = np.linspace(-4, 4, 4096), np.arange(4096) % 2
    shares = np.repeat(np.linspace(0.1, 0.9, 2047), 2)
    weights = np.r_[1, np.where(labels[1:-1], shares, 1 - shares), 1]
    logits = tsmix.logits_from_binary(scores)
    calibrator = fit_calibrator(
        logits, labels, method="isotonic", weights=weights, regularization=0
    )
    assert_allclose(calibrated(calibrator, logits)[:, 1], np.r_[0, shares, 1], atol=2e-5)


def test_histogram_gives_each_bins_frequency():
    logits = tsmix.logits_from_binary([3.0] * 4 + [-3.0] * 2)
    options = {"method": "histogram", "num_bins": 3, "regularization": 0}
    calibrator = fit_calibrator(logits, [1, 1, 1, 0, 0, 1], **options)
    probs = calibrated(calibrator, tsmix.logits_from_binary([2.0, -2.0, 0.1]))
    assert_allclose(probs[:, 1], [0.75, 0.5, 0.5], rtol=1e-6)


def test_isotonic_tells_large_margins_apart():
    random = np.random.default_rng(0)
    scores = random.uniform(-60, 60, 4000)
    labels = np.int32(random.random(4000) < special.expit(scores / 15))
    logits = tsmix.logits_from_binary(scores)
    calibrator = fit_calibrator(logits, labels, method="isotonic", regularization=0)
    expected = IsotonicRegression().fit_transform(scores, labels)
    assert_allclose(calibrated(calibrator, logits)[:, 1], expected, atol=1e-4)
