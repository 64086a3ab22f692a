"""What every calibrator must do. A new one is tested here as soon as it is on the list."""

import functools

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.calibrators import biased, calibrated, every_method, fitted, fresh_nll
from tsmix import FitStatus, apply_calibrator, fit_calibrator

RICHER = pytest.mark.parametrize("method", tsmix.CALIBRATORS[1:])
TRACEABLE = pytest.mark.parametrize("method", [x for x in tsmix.CALIBRATORS if x != "auto"])


@every_method
def test_weights_masks_order_and_shifts(method):
    logits, labels = biased(0)
    logits = np.round(logits * 256) / 256
    random = np.random.default_rng(0)
    counts, mask = random.integers(0, 3, 200), random.random(200) < 0.8
    rows = random.permutation(np.repeat(np.arange(200), counts * mask))
    shifted = logits + np.float32(random.integers(-99, 99, (200, 1)))
    filled, used = np.resize(rows, 200), np.arange(200) < len(rows)
    assert len(rows) < 200
    repeated = fit_calibrator(shifted[filled], labels[filled], method=method, mask=used)
    padded = np.where(mask[:, None], logits, np.nan)
    weighted = fit_calibrator(padded, labels, method=method, mask=mask, weights=counts, counts=True)
    if method == "auto":  # counts are dealt into other folds than their rows are
        weighted = fit_calibrator(logits[np.sort(rows)], labels[np.sort(rows)])
    assert_allclose(calibrated(weighted, logits), calibrated(repeated, shifted), atol=5e-4)


@every_method
def test_soft_labels_teach_the_posterior(method):
    logits, _ = biased(0)
    posterior = reference.softmax(logits / 3)
    calibrator = fit_calibrator(logits, np.float32(posterior), method=method)
    new, _ = biased(1)
    assert reference.kl(tsmix.apply_calibrator(calibrator, new), reference.softmax(new / 3)) < 0.01


@TRACEABLE
def test_fitting_inside_vmap_and_shard_map(method):
    def fit_and_apply(logits, labels):
        calibrator = fit_calibrator(logits, labels, method=method)
        return apply_calibrator(calibrator, logits), calibrator.status

    logits, labels = map(np.stack, zip(*map(biased, range(4)), strict=True))
    logits[3, 7, 1] = np.nan
    mesh, spec = Mesh(np.array(jax.devices()[:2]), ("d",)), PartitionSpec("d")
    mapped = jax.shard_map(jax.vmap(fit_and_apply), mesh=mesh, in_specs=spec, out_specs=spec)
    found, statuses = jax.jit(mapped)(logits, labels)
    expected = [
        tsmix.apply_calibrator(fit_calibrator(z, y, method=method), z)
        for z, y in zip(logits[:3], labels, strict=False)
    ]
    assert_allclose(reference.softmax(found[:3]), reference.softmax(expected), atol=5e-4)
    assert np.isnan(found[3]).all() and statuses[3] == FitStatus.INVALID


@every_method
def test_applying_under_jit_and_vmap(method):
    calibrator, (new, _) = fitted(method), biased(1)
    mapped = jax.jit(jax.vmap(apply_calibrator, (None, 0)))(calibrator, new)
    assert_allclose(reference.softmax(mapped), calibrated(calibrator, new), atol=1e-6)


@every_method
def test_new_rows_gain_and_cost_no_infinite_loss(method):
    logits, labels = reference.predictions(0, rows=3200, temperature=3)
    assert fresh_nll(method, logits, labels, 200) < 0.8 * reference.nll(logits[200:], labels[200:])


@RICHER
@pytest.mark.parametrize("seen", [0, 5])
def test_a_true_class_of_probability_zero_gets_some_mass(method, seen):
    logits, labels = biased(0)
    logits[range(seen), labels[:seen]] = -np.inf
    calibrator = fit_calibrator(logits, labels, method=method)
    new, truth = biased(1)
    clean = reference.losses(tsmix.apply_calibrator(calibrator, new), truth)
    new[range(5), truth[:5]] = -np.inf
    losses = reference.losses(tsmix.apply_calibrator(calibrator, new), truth)
    assert calibrator.converged and losses[:5].max() < 15
    assert_allclose(losses[5:], clean[5:], atol=1e-6)


@RICHER
def test_with_100_classes_and_500_rows_it_is_about_a_temperature(method):
    logits, labels = reference.predictions(0, rows=10_500, classes=100)
    best = reference.nll(
        logits[500:] / reference.temperature(logits[:500], labels[:500]), labels[500:]
    )
    assert fresh_nll(method, logits, labels, 500) < best + 0.01


@RICHER
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_a_mask_of_minus_ten_thousand_is_minus_infinity(method, place):
    def probs(mask):
        logits, labels = biased(0)
        logits[0, labels[0]] = logits[1, labels[1] - 1] = mask
        return calibrated(fit_calibrator(place(logits), labels, method=method), logits)

    assert_allclose(probs(-1e4), probs(-np.inf), atol=1e-6)


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
@pytest.mark.parametrize("mask", [-np.inf, -1e4, np.finfo(np.float32).min])
def test_a_masked_true_class_decides_no_temperature(mask, place):
    logits, labels = biased(0)
    logits[7, labels[7]] = mask
    for fit in (
        tsmix.fit_temperature,
        functools.partial(fit_calibrator, method="temperature"),
        lambda *rows: tsmix.fit_temperature_from_batches([rows]),
    ):
        with pytest.raises(ValueError, match=r"true class of row 7.* probability 0"):
            fit(place(logits), labels)


@every_method
def test_bad_values(method):
    logits, labels = biased(0)
    calibrator = fitted(method)
    with pytest.raises(ValueError, match="label 4 in row"):
        fit_calibrator(logits, labels + 1, method=method)
    with pytest.raises(ValueError, match="no example is left"):
        fit_calibrator(logits, labels, method=method, mask=np.zeros(200, bool))
    logits[7, 1] = np.nan
    assert_array_equal(np.isnan(apply_calibrator(calibrator, logits)).all(1), np.arange(200) == 7)
    with pytest.raises(ValueError, match="3 classes, but the calibrator was fitted to 4"):
        apply_calibrator(calibrator, logits[:, :3])
    with pytest.raises(ValueError, match="NaN in row 7"):
        fit_calibrator(logits, labels, method=method)


def test_a_traced_fit_to_bad_values_is_not_saved(tmp_path):
    (logits, labels), fit = biased(0), functools.partial(fit_calibrator, method="temperature")
    with pytest.raises(ValueError, match="bad values"):
        tsmix.save_calibrator(tmp_path / "c.json", jax.jit(fit)(logits, labels + 1))


@every_method
@pytest.mark.filterwarnings("ignore:These classes have no row", "error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["one row", "all right", "all wrong", "flat", "one class", "huge"])
def test_degenerate_rows_give_finite_probabilities(method, kind):
    logits, labels = biased(0)
    logits = logits * np.float32({"flat": 0, "huge": 1e12}.get(kind, 1))
    labels = {
        "all right": logits.argmax(1),
        "all wrong": logits.argmin(1),
        "one class": 0 * labels,
    }.get(kind, labels)
    mask = np.arange(200) < (1 if kind == "one row" else 200)
    probs = calibrated(fit_calibrator(logits, labels, method=method, mask=mask), logits)
    assert np.isfinite(probs).all()
    # Of one class alone, a fit learns too little to move the others.
    limit = reference.nll(logits[mask], labels[mask]) if kind.startswith("one") else 0
    assert -np.log(probs[range(200), labels])[mask].mean() < max(np.log(4), limit) + 0.1


@every_method
def test_a_saved_calibrator_comes_back_exactly(method, tmp_path):
    calibrator = fitted(method)
    tsmix.save_calibrator(tmp_path / "c.json", calibrator)
    chex.assert_trees_all_equal(tsmix.load_calibrator(tmp_path / "c.json"), calibrator)
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]
