"""Float64 and published figures of real models. docs/reference.md credits the sources."""

import numpy as np
import pytest
from pytest import approx

import tsmix
from experiments._study.protocols import paper_temperature
from tests.support import reference

ece, nll = tsmix.expected_calibration_error, tsmix.negative_log_likelihood


@pytest.fixture
def load(shared_data):
    def load(name):
        arrays = dict(np.load(shared_data / "predictions" / f"{name}.npz"))
        labels = arrays.pop("label")
        scores = arrays.get("logits", arrays.get("probs"))
        return (tsmix.logits_from_probs(scores) if "probs" in arrays else scores), labels

    return load


@pytest.mark.parametrize(
    ("name", "accuracy", "loss", "before", "temperature", "after"),
    [
        ("logits_cifar10_resnet20", 0.9260, 0.2815, 0.03896, 1.6701, 0.00842),
        ("logits_cifar10_vgg19bn", 0.9391, 0.3519, 0.04999, 1.8713, 0.02124),
        ("logits_cifar100_resnet20", 0.6883, 1.2253, 0.10339, 1.4403, 0.01680),
        ("logits_pneumoniamnist_resnet50", 0.8958, 0.5303, 0.07667, 3.7774, 0.02094),
        ("logits_sst2_gpt2", 0.5865, 0.6357, 0.19995, 1.8042, 0.18994),
        ("logits_agnews_gpt2", 0.4153, 1.1282, 0.18439, 1.3569, 0.11471),
        ("logits_cifar10_resnet50_val", 0.9508, 0.1624, 0.01399, 1.0626, 0.00972),
        ("logits_cifar10_resnet50_test", 0.9502, 0.1755, 0.01552, 1.0891, 0.00820),
        ("probs_cifar10_wrn16_4", 0.9109, 0.3782, 0.05372, 2.0525, 0.00615),
        ("probs_imdb", 0.8958, 0.3006, 0.04038, 1.7182, 0.01412),
    ],
)
def test_figures(load, name, accuracy, loss, before, temperature, after):
    logits, labels = load(name)
    fit = tsmix.fit_temperature(logits, labels)
    found = tsmix.accuracy(logits, labels), nll(logits, labels), fit.temperature
    assert found == approx((accuracy, loss, temperature), abs=6e-5)
    scaled = tsmix.apply_temperature(logits, fit.temperature)
    assert (ece(logits, labels), ece(scaled, labels)) == approx((before, after), abs=6e-6)


@pytest.mark.parametrize(
    ("name", "num_bins", "accuracy", "expected"),
    [
        ("top_label_cifar100_resnet110", 15, 0.7148, 0.184805),
        ("snacks", 15, 0.8634, 0.027979),
        ("snacks", 10, 0.8634, 0.024427),
    ],
)
def test_top_label_rows(shared_data, name, num_bins, accuracy, expected):
    path = shared_data / "predictions" / f"{name}.csv"
    true, predicted, confidence = np.loadtxt(path, str, delimiter=",", skiprows=1).T
    forecasts, correct = tsmix.Confidences(confidence.astype(float)), true == predicted
    assert ece(forecasts, correct, num_bins=num_bins) == approx(expected, abs=1e-6)
    bins = tsmix.reliability_bins(forecasts, correct, num_bins=1)
    assert bins.accuracy[0] == approx(accuracy, abs=6e-5)


@pytest.mark.parametrize(
    ("name", "published"), [("logits_sst2_gpt2", 0.014), ("logits_agnews_gpt2", 0.037)]
)
def test_a_bias_mends_what_a_temperature_cannot(load, name, published):
    logits, labels = load(name)
    calibrator = tsmix.fit_calibrator(logits, labels, method="temperature_bias", regularization=0)
    # Fitted to the whole file we get 0.0147 and 0.0357; which rows the source fitted is not stated.
    assert ece(tsmix.apply_calibrator(calibrator, logits), labels) == approx(published, abs=2e-3)


@pytest.mark.parametrize("name", ["logits_cifar10_resnet50_test", "probs_cifar10_wrn16_4"])
def test_oracle_temperature_on_the_cifar10h_votes(shared_data, load, name):
    logits, _ = load(name)
    counts = np.load(shared_data / "predictions" / "cifar10h_counts.npz")["counts"]
    votes = counts / counts.sum(1, keepdims=True)
    fit = tsmix.fit_temperature(logits, votes)
    assert fit.temperature == approx(reference.temperature(logits, votes), rel=1e-5)


@pytest.mark.parametrize("method", ["temperature_bias", "vector", "matrix"])
def test_defaults_do_not_overfit_100_classes_on_5000_rows(load, method):
    logits, labels = load("logits_cifar100_resnet20")

    def held_out_nll(method):
        calibrator = tsmix.fit_calibrator(logits[:5000], labels[:5000], method=method)
        assert calibrator.converged
        return nll(tsmix.apply_calibrator(calibrator, logits[5000:]), labels[5000:])

    assert held_out_nll(method) < held_out_nll("temperature") + 0.01


@pytest.mark.parametrize(
    ("name", "pytorch"),
    [
        ("logits_cifar10_resnet20", 1.06946),
        ("logits_cifar100_resnet20", 1.05574),
        ("logits_pneumoniamnist_resnet50", 1.09686),
        ("logits_cifar10_resnet50_val", 1.01092),
    ],
)
def test_the_paper_protocols_fit_is_pytorchs(load, name, pytorch):
    assert paper_temperature(*load(name)) == approx(pytorch, abs=5e-5)
