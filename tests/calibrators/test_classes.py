"""A calibrator knows its classes, and leaves alone those that it has not seen."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.calibrators import biased, calibrated, fitted
from tsmix import apply_calibrator, fit_calibrator

NAMES = "cat", "dog", "emu", "fox"
ORDER = [2, 0, 3, 1]
PER_CLASS = [x for x in tsmix.CALIBRATORS if x not in ("temperature", "curve")]


@pytest.fixture(scope="module")
def named():
    return fit_calibrator(*biased(0), method="vector", classes=NAMES, positive_class=2)


def test_names_and_the_event_outlast_loading_and_saving(named, tmp_path):
    for _ in range(2):
        tsmix.save_calibrator(tmp_path / "c.json", named)
        named = tsmix.load_calibrator(tmp_path / "c.json")
    assert (named.classes, named.positive_class) == (NAMES, 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_columns_are_matched_by_name_and_come_back_in_the_callers_order(named, wrap):
    logits, _ = biased(1)
    names = [NAMES[x].upper() for x in ORDER]
    found = wrap(lambda x: apply_calibrator(named, x, classes=names))(logits[:, ORDER])
    assert_allclose(found, apply_calibrator(named, logits)[:, ORDER], atol=1e-5)


def test_predictions_bring_their_own_names(named):
    logits, labels = biased(1)
    rows = tsmix.Predictions(logits[:, ORDER], labels, classes=tuple(NAMES[x] for x in ORDER))
    found = apply_calibrator(named, rows)
    assert_array_equal(found.scores, apply_calibrator(named, logits)[:, ORDER])
    assert found.classes == rows.classes and found.labels is labels


def test_a_match_that_would_be_a_guess_is_refused(named):
    logits, _ = biased(1)
    with pytest.raises(ValueError, match="lack the class 'fox'"):
        apply_calibrator(named, logits, classes=["cat", "dog", "emu", "wolf"])
    with pytest.raises(ValueError, match="has no names"):
        apply_calibrator(fitted("vector"), logits, classes=NAMES)
    numbered = apply_calibrator(fitted("vector"), logits[:, ORDER], classes=ORDER)
    assert_array_equal(numbered, apply_calibrator(fitted("vector"), logits)[:, ORDER])
    alike = fitted("curve")  # it treats every class alike, so any order is right
    assert_array_equal(
        apply_calibrator(alike, logits, classes=NAMES), apply_calibrator(alike, logits)
    )


@pytest.mark.parametrize("method", PER_CLASS)
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_a_class_with_no_row_keeps_its_level_and_is_named(method, place):
    logits, labels = reference.predictions(0, rows=14_000, classes=4, temperature=1)
    kept = labels[:4000] != 2
    with pytest.warns(UserWarning, match="no row.*'emu'"):
        calibrator = fit_calibrator(
            place(logits[:4000]), labels[:4000], mask=kept, method=method, classes=NAMES
        )
    assert calibrator.unseen == (2,)
    own = logits[4000:][labels[4000:] == 2]
    recall = np.mean(calibrated(calibrator, own).argmax(1) == 2)
    assert recall == pytest.approx(np.mean(own.argmax(1) == 2), abs=0.03)


def test_with_one_class_seen_the_model_stays_as_it_is():
    logits, labels = biased(0)
    with pytest.warns(UserWarning, match="1, 2, 3"):
        calibrator = fit_calibrator(logits, 0 * labels)
    assert_allclose(calibrated(calibrator, logits), reference.softmax(logits), atol=1e-6)
