"""A row is one observation whatever its weight, a case is one, and a table of counts is many."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference
from tests.support.calibrators import biased, calibrated, every_method
from tests.support.models import near_copies, tree_table
from tsmix import Predictions, fit_calibrator
from tsmix._src.calibrators import fitting, folds
from tsmix._src.calibrators.sample import Settings
from tsmix._src.core.intake import admit

FRESH = reference.predictions(99, rows=20_000, classes=10)


def fresh_nll(calibrator):
    return reference.nll(tsmix.apply_calibrator(calibrator, FRESH[0]), FRESH[1])


@pytest.mark.parametrize("method", ["auto", "overlap", "isotonic", "matrix"])
def test_copies_of_a_case_teach_what_the_case_does(method):
    logits, labels, cases = near_copies(0)
    once = fresh_nll(fit_calibrator(logits[::5], labels[::5], method=method))
    ids = [f"patient {case}" for case in cases]
    assert fresh_nll(fit_calibrator(logits, labels, method=method, cases=ids)) < once + 0.01
    if method == "auto":  # which copies in two folds would teach to memorise
        assert fresh_nll(fit_calibrator(logits, labels)) > once + 0.05


def test_cases_whose_rows_are_independent_lose_little():
    logits, labels = reference.predictions(0, rows=2000, classes=10)
    sample, _ = fitting.sample_of(admit(logits, labels, cases=np.arange(2000) // 10), Settings())
    assert 1500 < sample.total <= 2000


def test_cases_may_name_whole_sequences():
    logits, labels, cases = near_copies(0)
    flat = fit_calibrator(logits, labels, cases=cases)
    shaped = fit_calibrator(logits.reshape(200, 5, 10), labels.reshape(200, 5), cases=range(200))
    assert_allclose(calibrated(shaped, logits), calibrated(flat, logits), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cases": [1, 2]}, "cases must have shape"),
        ({"cases": [None] * 200}, "missing id"),
        ({"counts": True}, "no weights"),
        ({"counts": True, "weights": np.full(200, 0.5)}, "whole numbers"),
    ],
)
def test_what_cannot_be_cases_or_counts(options, cause):
    with pytest.raises(ValueError, match=cause):
        fit_calibrator(*biased(0), **options)


@every_method
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_the_scale_of_the_weights_changes_nothing(method, place):
    (logits, labels), weights = biased(0), np.random.default_rng(0).integers(500, 5000, 200)
    whole, tiny = (
        calibrated(fit_calibrator(place(logits), labels, method=method, weights=x), logits)
        for x in (weights, weights * 1e-7)
    )
    assert_allclose(whole, tiny, atol=1e-3)


def test_large_whole_weights_cost_auto_little():
    logits, labels = reference.predictions(0, rows=1000, classes=10)
    weights = np.random.default_rng(0).integers(500, 5000, 1000)
    weighted = fresh_nll(fit_calibrator(logits, labels, weights=weights))
    assert weighted < fresh_nll(fit_calibrator(logits, labels)) + 0.01


@pytest.mark.parametrize("form", ["rows", "table", "shares"])
def test_a_trees_few_scores_are_mended_as_rows_and_as_counts(form):
    logits, labels, counts, truth = tree_table()
    if form == "rows":
        rows = np.repeat(np.arange(len(counts)), counts)
        calibrator = fit_calibrator(logits[rows], labels[rows])
    elif form == "table":  # which shows what it is
        calibrator = fit_calibrator(logits, labels, weights=counts)
    else:
        by_leaf = counts.reshape(-1, 2)
        shares = by_leaf / by_leaf.sum(1, keepdims=True)
        calibrator = fit_calibrator(logits[::2], shares, weights=by_leaf.sum(1), counts=True)
    posterior = np.c_[1 - truth, truth]
    left = reference.kl(tsmix.apply_calibrator(calibrator, logits[::2]), posterior)
    assert left < 0.003 < reference.kl(logits[::2], posterior) / 5


@pytest.mark.parametrize("kind", ["rows", "cases", "counts"])
def test_folds_share_out_all_the_weight_and_keep_observations_whole(kind):
    cases = np.arange(200) // 4 if kind == "cases" else None
    rows = Predictions(*biased(0), weights=np.full(200, 1e6), cases=cases, counts=kind == "counts")
    held = np.array(folds.deal(rows), float)
    assert_allclose(held.sum(0), 1)
    assert set(np.count_nonzero(held, axis=0)) == {5 if kind == "counts" else 1}
    assert (np.ptp(held.reshape(5, 50, 4), axis=2).max() == 0) == (kind == "cases")


def test_folds_are_not_stratified_even_among_equal_rows():
    labels = np.arange(5000) % 100
    held = folds.deal(Predictions(np.zeros((5000, 100), np.float32), labels))
    counts = [np.bincount(labels, fold) for fold in held]
    assert np.var(counts) == pytest.approx(50 * 0.2 * 0.8, rel=0.2)


@pytest.mark.parametrize(
    ("rows", "classes", "signal", "methods"),
    [
        (2000, 10, 1, tsmix.CALIBRATORS[:-1]),
        (2000, 1000, 1, ("curve", "vector", "overlap")),  # two rows a class
        (2000, 50, 1, ("matrix",)),  # more parameters than rows
        (2000, 4, 40, ("curve", "vector", "matrix")),  # nearly separable
    ],
)
def test_a_quick_refit_scores_as_a_fit_from_the_start_does(
    rows, classes, signal, methods, monkeypatch
):
    random = np.random.default_rng(0)
    truth = signal * np.log(classes + 2) * random.normal(size=(rows, classes))
    labels = np.argmax(truth + random.gumbel(size=truth.shape), axis=1)
    admitted = admit(np.float32(2 * truth + random.normal(size=classes)), labels)

    def held_out_nlls():
        with np.errstate(all="ignore"):
            sample, _ = fitting.sample_of(admitted, Settings())
            found = folds.CrossValidation(sample, folds.deal(admitted))
            logits = [np.concatenate([found.held_out((x,), k) for k in range(5)]) for x in methods]
        held = np.concatenate([part.rows.labels for part in found.held])
        return [reference.nll(x, held) for x in logits]

    quick = held_out_nlls()
    monkeypatch.setattr(folds, "_ENOUGH_TO_REFIT", np.inf)
    assert_allclose(quick, held_out_nlls(), atol=0.005)
