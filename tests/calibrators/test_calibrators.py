import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import tsmix
from tests.support import reference
from tsmix import FitStatus, apply_calibrator, fit_calibrator

LINEAR = ["temperature_bias", "vector", "matrix"]
METHODS = ["temperature", *LINEAR, "isotonic", "histogram"]
FIXTURES = Path(__file__).parent.parent / "fixtures"
every_method = pytest.mark.parametrize("method", METHODS)


def biased(seed):
    logits, labels = reference.predictions(seed, temperature=1.3)
    return logits + np.float32([1.5, 0, -1, 0]), labels


def calibrated(calibrator, logits):
    return reference.softmax(apply_calibrator(calibrator, logits))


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


def test_histogram_gives_each_bins_frequency():
    logits = tsmix.logits_from_binary([3.0] * 4 + [-3.0] * 2)
    options = {"method": "histogram", "num_bins": 3, "regularization": 0}
    calibrator = fit_calibrator(logits, [1, 1, 1, 0, 0, 1], **options)
    probs = calibrated(calibrator, tsmix.logits_from_binary([2.0, -2.0, 0.1]))
    assert_allclose(probs[:, 1], [0.75, 0.5, 0.5], rtol=1e-6)


@every_method
def test_weights_masks_order_and_shifts(method):
    logits, labels = biased(0)
    logits = np.round(logits * 256) / 256
    random = np.random.default_rng(0)
    counts, mask = random.integers(0, 3, 200), random.random(200) < 0.9
    rows = random.permutation(np.repeat(np.arange(200), counts * mask))
    shifted = logits + np.float32(random.integers(-99, 99, (200, 1)))
    repeated = fit_calibrator(shifted[rows], labels[rows], method=method)
    padded = np.where(mask[:, None], logits, np.nan)
    weighted = fit_calibrator(padded, labels, method=method, mask=mask, weights=counts)
    assert_allclose(calibrated(weighted, logits), calibrated(repeated, shifted), atol=5e-5)


@every_method
def test_inside_vmap_and_shard_map(method):
    def fit_and_apply(logits, labels):
        return apply_calibrator(fit_calibrator(logits, labels, method=method), logits)

    logits, labels = map(np.stack, zip(biased(0), biased(1), strict=True))
    mesh, spec = Mesh(np.array(jax.devices()[:2]), ("d",)), PartitionSpec("d")
    sharded = jax.jit(jax.shard_map(fit_and_apply, mesh=mesh, in_specs=spec, out_specs=spec))
    expected = reference.softmax(list(map(fit_and_apply, logits, labels)))
    for mapped in (jax.vmap(fit_and_apply), sharded):
        assert_allclose(reference.softmax(mapped(logits, labels)), expected, atol=5e-5)


@every_method
def test_new_rows_gain_and_cost_no_infinite_loss(method):
    logits, labels = reference.predictions(0, rows=6000, temperature=3)
    calibrator = fit_calibrator(logits[:3000], labels[:3000], method=method)
    assert calibrator.converged
    after = reference.nll(apply_calibrator(calibrator, logits[3000:]), labels[3000:])
    assert after < 0.8 * reference.nll(logits[3000:], labels[3000:])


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

    flat = fit_calibrator(0 * logits, labels % 3, method=method)  # class 3 is never seen
    assert flat.converged
    frequencies = np.bincount(labels % 3, minlength=4) / 200
    assert_allclose(calibrated(flat, 0 * logits)[0], frequencies, atol=0.02)

    for blocked in (-np.inf, -1e9):
        logits[labels != 2, 2] = blocked
        calibrator = fit_calibrator(logits, labels, method=method)
        assert calibrator.converged
        assert_array_equal(calibrated(calibrator, logits)[labels != 2, 2], 0)


def test_matrix_defaults_hold_up_at_100_classes_and_still_learn_swapped_classes():
    logits, labels = reference.predictions(0, rows=15_000, classes=100)

    def held_out_nll(logits, method):
        calibrator = fit_calibrator(logits[:5000], labels[:5000], method=method)
        assert calibrator.converged
        return reference.nll(apply_calibrator(calibrator, logits[5000:]), labels[5000:])

    assert held_out_nll(logits, "matrix") < held_out_nll(logits, "temperature") + 0.02
    swapped = logits[:, [1, 0, *range(2, 100)]]
    assert held_out_nll(swapped, "matrix") < held_out_nll(swapped, "vector")


@every_method
def test_bad_values(method, tmp_path):
    logits, labels = biased(0)
    calibrator = fit_calibrator(logits, labels, method=method)
    logits[7, 1] = np.nan
    assert_array_equal(np.isnan(apply_calibrator(calibrator, logits)).all(1), np.arange(200) == 7)
    with pytest.raises(ValueError, match="3 classes, but the calibrator was fitted to 4"):
        apply_calibrator(calibrator, logits[:, :3])
    with pytest.raises(ValueError, match="NaN in row 7"):
        fit_calibrator(logits, labels, method=method)
    traced = jax.jit(fit_calibrator, static_argnames="method")(logits, labels, method=method)
    assert traced.status == FitStatus.INVALID
    assert np.isnan(apply_calibrator(traced, logits)).all()
    with pytest.raises(ValueError, match="bad values"):
        tsmix.save_calibrator(tmp_path / "c.json", traced)


@every_method
def test_a_saved_calibrator_comes_back_exactly(method, tmp_path):
    calibrator = fit_calibrator(*biased(0), method=method)
    tsmix.save_calibrator(tmp_path / "c.json", calibrator)
    chex.assert_trees_all_equal(tsmix.load_calibrator(tmp_path / "c.json"), calibrator)
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


@every_method
def test_format_1_opens_and_predicts_as_it_did(method):
    folder = FIXTURES / "calibrators-format-1"
    recorded = json.loads((folder / "expected.json").read_text())
    probs = calibrated(tsmix.load_calibrator(folder / f"{method}.json"), recorded["logits"])
    assert_allclose(probs, recorded[method], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2.*upgrade tsmix"),
        ({"format": None}, "no format version"),
        ({"method": "platt"}, "method must be one of"),
        ({"temperature": -1}, "temperature holds an impossible value"),
        ({"temperature": "1"}, "temperature must hold real numbers"),
        ({"temperature": [1, 2]}, "arrays must have the shapes"),
        ({"method": "vector"}, "unit is missing"),
        ({"classes": ["a"]}, "classes must name each class once"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, change, message):
    document = json.loads((FIXTURES / "calibrators-format-1" / "temperature.json").read_text())
    (tmp_path / "c.json").write_text(json.dumps(document | change))
    with pytest.raises(ValueError, match=rf"c\.json.*{message}"):
        tsmix.load_calibrator(tmp_path / "c.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "c.json").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*c\.json"):
        tsmix.save_calibrator(tmp_path / "c.json", fit_calibrator(*biased(0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
