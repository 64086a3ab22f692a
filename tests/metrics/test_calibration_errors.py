import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tsmix import Confidences


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("num_bins", [10, 15, 100])
def test_a_typed_edge_closes_its_own_bin(dtype, num_bins):
    edges = (np.arange(num_bins + 1) / num_bins).astype(dtype)
    bins = tsmix.reliability_bins(Confidences(edges), np.ones(num_bins + 1), num_bins=num_bins)
    assert_array_equal(bins.count, [2] + [1] * (num_bins - 1))


def test_the_next_float_after_an_edge_opens_the_next_bin():
    values = np.nextafter(np.float32(np.arange(1, 15) / 15), np.float32(1))
    assert_array_equal(tsmix.reliability_bins(Confidences(values), values).count, [0] + [1] * 14)


def test_bins_hold_the_means_and_nan_where_empty():
    logits, labels = reference.predictions(0)
    bins = tsmix.reliability_bins(logits, labels)
    groups = reference.bins(*reference.forecasts(logits, labels)[0], 15)
    filled = np.asarray(bins.count) > 0
    assert_allclose(bins.confidence[filled], [c.mean() for c, _ in groups], rtol=1e-6)
    assert_allclose(bins.accuracy[filled], [o.mean() for _, o in groups], rtol=1e-6)
    assert not filled[0] and np.isnan(bins.accuracy[~filled]).all()
    assert tsmix.reliability_bins(logits, labels, mode="classwise").count.shape == (4, 15)


def test_the_unit_of_the_weights_does_not_move_adaptive_bins():
    logits, labels = reference.predictions(0, rows=300)
    for weight in (0.1, 1 / 300, 1e-20, 7e20):
        error = tsmix.adaptive_calibration_error(logits, labels, weights=np.full(300, weight))
        assert_allclose(error, reference.binned("adaptive", logits, labels), atol=1e-6)


def test_one_call_stays_accurate_past_float32_counts():
    rows = 2**24 + 2**22
    confidence, outcome = np.full(rows, 0.7, np.float32), np.arange(rows) % 4 > 0
    error = tsmix.expected_calibration_error(Confidences(confidence), outcome)
    assert_allclose(error, 0.75 - np.float64(confidence[0]), atol=1e-7)


def test_large_inputs_go_in_blocks():
    logits, labels = reference.predictions(0, 7_001, 300)
    ece = tsmix.expected_calibration_error(logits, labels)
    assert_allclose(ece, reference.binned("expected", logits, labels), atol=1e-6)
    value, gradient = jax.value_and_grad(tsmix.negative_log_likelihood)(logits, labels)
    assert_allclose(value, reference.nll(logits, labels), rtol=1e-6)
    assert_allclose(gradient * 7_001, reference.softmax(logits) - np.eye(300)[labels], atol=1e-5)


def test_debiasing_removes_the_noise_of_a_calibrated_model():
    random = np.random.default_rng(0)
    confidence = random.random((400, 300))
    outcome = random.random((400, 300)) < confidence
    errors = jax.vmap(tsmix.debiased_squared_calibration_error)(Confidences(confidence), outcome)
    assert abs(errors.mean()) < 5e-4  # the plain estimate has mean 15 / 300 / 6 = 8e-3
    with pytest.raises(ValueError, match="no bin holds two rows"):
        tsmix.debiased_squared_calibration_error(Confidences([0.1, 0.9]), [0, 1])


def test_smooth_ece_with_a_given_bandwidth_and_mass_on_the_boundary():
    confidence, outcome = np.array([0, 0, 0.31, 0.5, 1, 1]), np.array([1, 0, 0, 1, 0, 1])
    for bandwidth in (0.02, 0.3):
        error = tsmix.smooth_calibration_error(
            Confidences(confidence), outcome, bandwidth=bandwidth
        )
        assert_allclose(error, reference.smooth_at(confidence, outcome, bandwidth), atol=5e-6)
    assert tsmix.smooth_calibration_error(Confidences([0.0, 1.0]), [0, 1]) == 0
    assert_allclose(tsmix.smooth_calibration_error(Confidences([1.0, 1.0]), [0, 0]), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("predictions", "options", "error", "message"),
    [
        (np.zeros((2, 3)), {"mode": "positive_class"}, ValueError, "needs 2 classes"),
        (np.zeros((2, 3)), {"mode": "top"}, ValueError, "mode must be one of"),
        (np.zeros((2, 3)), {"num_bins": 0}, ValueError, "num_bins must be at least 1"),
        (np.zeros((2, 3)), {"num_bins": 2.0}, TypeError, "num_bins"),
        (Confidences([0.5, 0.5]), {"mode": "classwise"}, ValueError, "classwise"),
        (Confidences([0.5, -0.01]), {}, ValueError, r"confidences has -0\.01 in row 1"),
        (Confidences([np.nan, 0.5]), {}, ValueError, "confidences has nan in row 0"),
    ],
)
def test_bad_arguments(predictions, options, error, message):
    with pytest.raises(error, match=message):
        tsmix.expected_calibration_error(predictions, [0, 1], **options)


@pytest.mark.parametrize(("loss", "formula"), [("nll", reference.nll), ("brier", reference.brier)])
def test_decomposition(loss, formula):
    logits, labels = reference.predictions(0)
    parts = tsmix.decompose_loss(logits, labels, loss=loss)
    total = formula(logits, labels)
    left = formula(logits / reference.temperature(logits, labels), labels)
    found = parts.total, parts.calibration, parts.refinement
    assert_allclose(found, (total, total - left, left), atol=1e-6)


def test_a_forecast_of_one_has_its_full_weight_in_the_smooth_error():
    forecasts, outcomes = [1.0] * 500 + [0.5] * 500, [0] * 750 + [1] * 250
    error = tsmix.smooth_calibration_error(tsmix.Confidences(forecasts), outcomes)
    assert abs(float(error) - 0.5) < 1e-4


@pytest.mark.parametrize("classes", [4, 40])
def test_of_tied_classes_the_first_is_the_prediction(classes):
    random = np.random.default_rng(0)
    logits = random.integers(3, size=(500, classes)).astype(np.float32)
    labels = random.integers(4, size=500)
    gap = np.mean(logits.argmax(1) == labels) - reference.softmax(logits).max(1).mean()
    found = tsmix.expected_calibration_error(logits, labels, num_bins=1)
    assert float(found) == pytest.approx(abs(gap), abs=1e-6)
