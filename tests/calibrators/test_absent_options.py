"""No calibrator gives mass to an option that a question does not have."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import tsmix
from tests.support import formulas

RANDOM = np.random.default_rng(0)
OFFERED = np.arange(5) < RANDOM.integers(2, 6, (600, 1))
TRUE = np.float32(np.where(OFFERED, RANDOM.normal(size=OFFERED.shape), -np.inf))
LABELS = (TRUE + RANDOM.gumbel(size=TRUE.shape)).argmax(1)
ROWS = tsmix.Predictions(3 * TRUE, LABELS, offered=OFFERED)


@pytest.mark.parametrize("method", tsmix.CALIBRATORS)
def test_they_stay_at_zero_in_every_form(method, tmp_path):
    calibrator = tsmix.fit_calibrator(ROWS, method=method)
    params = calibrator.params | {"clip": np.float32(1e-9)}
    tsmix.save_calibrator(
        path := tmp_path / "c.json", dataclasses.replace(calibrator, params=params)
    )
    served = tsmix.serve.load(path)(ROWS.scores)
    documented = formulas.calibrate(json.loads(path.read_text()), ROWS.scores)
    for found in (served, documented, tsmix.apply_calibrator(calibrator, ROWS).scores):
        assert_array_equal(np.isneginf(found), ~OFFERED)
    assert_allclose(softmax(served, 1), softmax(documented, 1), atol=1e-4)
    best = tsmix.negative_log_likelihood(TRUE, LABELS)
    assert tsmix.negative_log_likelihood(served, LABELS) < best + 0.04


def test_rows_that_say_so_need_no_such_fit():
    calibrator = tsmix.fit_calibrator(ROWS.scores, LABELS, method="overlap")
    assert np.isfinite(tsmix.apply_calibrator(calibrator, ROWS.scores)).all()
    found = jax.jit(tsmix.apply_calibrator)(calibrator, ROWS).scores
    assert_array_equal(np.isneginf(found), ~OFFERED)


@pytest.mark.parametrize("method", ["auto", "curve"])
def test_a_models_own_zero_is_still_smoothed(method):
    logits = ROWS.scores.copy()
    logits[:30, 0] = -np.inf
    rows = dataclasses.replace(ROWS, scores=logits)
    calibrator = tsmix.fit_calibrator(rows, method=method)
    found = tsmix.apply_calibrator(calibrator, rows).scores
    assert_array_equal(np.isneginf(found), ~OFFERED)
    adapted = tsmix.apply_calibrator(tsmix.adapt(calibrator, rates=[0.2] * 5), rows).scores
    assert_array_equal(np.isfinite(adapted), OFFERED)
    assert softmax(found, 1)[:30, 0].min() > 1e-3
    logits[:30, 0] = -1e4  # as serving tells the two apart
    assert_allclose(tsmix.apply_calibrator(calibrator, logits), found, atol=1e-5)


def test_no_set_holds_one():
    calibrator = tsmix.fit_calibrator(ROWS, method="curve", coverage=0.9)
    params = calibrator.params | {"set_threshold": np.float32(0)}
    found = tsmix.decide(dataclasses.replace(calibrator, params=params), ROWS.scores)
    assert_array_equal(found.sets, OFFERED)


def test_an_absent_option_with_a_score_is_refused():
    with pytest.raises(ValueError, match="not offered"):
        tsmix.fit_calibrator(dataclasses.replace(ROWS, scores=ROWS.scores.clip(-9)))
