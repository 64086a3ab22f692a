import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import special
from sklearn.linear_model import LogisticRegression

import tsmix
from tests.support import reference
from tests.support.models import ROWS, tags
from tsmix._src.calibrators.multilabel import pooled_cells

FIXTURE = Path(__file__).parents[1] / "fixtures" / "multilabel-format-2.json"


def fit(log_odds, outcomes, method="vector", **options):
    return tsmix.fit_calibrator(log_odds, outcomes, method=method, multilabel=True, **options)


def kl_by_label(log_odds, truth):
    probs = special.expit(np.float64(log_odds))
    return np.mean(special.rel_entr(truth, probs) + special.rel_entr(1 - truth, 1 - probs), axis=0)


def test_a_temperature_is_that_of_all_the_cells():
    log_odds, outcomes, _ = tags(0, slopes=1 / 0.82)
    calibrator = fit(log_odds, outcomes, "temperature")
    expected = reference.temperature(
        np.c_[0 * log_odds.ravel(), log_odds.ravel()], outcomes.ravel()
    )
    assert float(calibrator.params["temperature"]) == approx(expected, rel=1e-4)
    assert_allclose(tsmix.apply_calibrator(calibrator, log_odds), log_odds / expected, rtol=2e-4)


def test_a_common_label_gets_its_own_fit_and_a_rare_one_borrows():
    distortion = {"slopes": 0.5, "biases": np.array([-2, -2, -2, -2, -2.5, -1.2])}
    (log_odds, outcomes, _), (fresh, _, truth) = tags(0, **distortion), tags(1, **distortion)
    assert outcomes[:, 0].sum() < 4
    ours = kl_by_label(tsmix.apply_calibrator(fit(log_odds, outcomes), fresh), truth)
    assert np.all(ours < kl_by_label(fresh, truth) / 5)
    alone = LogisticRegression(C=1e6).fit(log_odds[:, 5:], outcomes[:, 5])
    assert ours[5] == approx(
        kl_by_label(alone.decision_function(fresh[:, 5:]), truth[:, 5]), abs=1e-3
    )


@pytest.mark.parametrize("method", ["vector", "auto"])
def test_a_label_that_never_applies_keeps_its_level_and_is_named(method):
    log_odds, outcomes, _ = tags(0)
    outcomes[:, 5] = 0
    with pytest.warns(UserWarning, match="never apply.*'f'"):
        calibrator = fit(log_odds, outcomes, method, classes=list("abcdef"))
    before, after = special.expit([log_odds, tsmix.apply_calibrator(calibrator, log_odds)])
    assert calibrator.unseen == (5,)
    assert after[:, 5].mean() == approx(before[:, 5].mean(), abs=0.03)


def test_counts_are_repeats_and_masked_rows_hold_anything():
    log_odds, outcomes, _ = tags(0, biases=np.arange(6) / 3, rows=1000)
    repeats = np.r_[np.arange(1000), np.arange(500)]
    expected = fit(log_odds[repeats], outcomes[repeats]).params["label_biases"]
    found = fit(
        np.r_[log_odds, np.full((1, 6), np.nan, "f4")],
        np.r_[outcomes, np.full((1, 6), 7)],
        weights=np.r_[np.bincount(repeats), 1],
        counts=True,
        mask=np.arange(1001) < 1000,
    )
    assert_allclose(found.params["label_biases"], expected, atol=0.01)


def test_certain_forecasts_that_are_wrong_get_some_mass_or_a_clear_error():
    log_odds, outcomes, _ = tags(0)
    log_odds[:30, 5], log_odds[30:60, 5] = np.inf, -np.inf
    assert np.isfinite(tsmix.apply_calibrator(fit(log_odds, outcomes), log_odds)).all()
    with pytest.raises(ValueError, match="label 5's outcome probability 0"):
        fit(log_odds, outcomes, "temperature")


def test_a_sample_of_many_cells_keeps_their_sums():
    log_odds, outcomes, _ = tags(0, rows=40_000)
    cells = pooled_cells(
        tsmix.Predictions(log_odds, outcomes, weights=np.ones(40_000)), sampled=True
    )
    labels, weights = cells.labels, cells.weights
    assert len(labels) < outcomes.size / 3
    assert (weights.sum(), weights @ labels) == approx((outcomes.size, outcomes.sum()), rel=0.02)


def test_it_is_saved_served_and_jitted(tmp_path):
    log_odds, outcomes, _ = tags(0, biases=np.arange(6) / 3)
    tsmix.save_calibrator(tmp_path / "c.json", calibrator := fit(log_odds, outcomes))
    expected, loaded = (
        tsmix.apply_calibrator(calibrator, log_odds),
        tsmix.load_calibrator(tmp_path / "c.json"),
    )
    assert loaded.multilabel and loaded.num_classes == 6
    assert_allclose(jax.jit(tsmix.apply_calibrator)(loaded, log_odds), expected, atol=1e-5)
    assert_allclose(tsmix.serve.load(tmp_path / "c.json")(log_odds), expected, atol=1e-5)


def test_a_stored_file_gives_its_formula():
    stored, log_odds = json.loads(FIXTURE.read_text()), np.float32([[1, -2, np.inf], [0, 30, -4]])
    limit = special.logit(1 - stored["clip"])
    moved = log_odds.clip(-limit, limit) * stored["label_slopes"] + stored["label_biases"]
    found = tsmix.apply_calibrator(tsmix.load_calibrator(FIXTURE), log_odds)
    assert_allclose(found, moved / stored["temperature"], rtol=1e-5)


def test_bad_values_are_named_and_probabilities_are_refused():
    log_odds, outcomes, truth = tags(0)
    with pytest.raises(ValueError, match="outside 0 to 1 in row 3"):
        fit(log_odds, outcomes + 2 * (np.arange(ROWS) == 3)[:, None])
    with pytest.raises(ValueError, match="log-odds"):
        fit(np.float32(truth), outcomes, "temperature")
