import json

import numpy as np
import pytest
from scipy import special

import tsmix
from tests.analysis import diagnosis_simulation as simulation
from tests.support import reference
from tests.support.calibrators import intervals
from tests.support.models import ROWS, simulate
from tsmix._src.calibrators.folds import deal
from tsmix._src.core.predictions import Predictions


@pytest.mark.parametrize(
    ("options", "verdict", "method"),
    [
        ({}, "calibrated", None),
        ({"temperature": 2.5}, "temperature_suffices", "temperature"),
        ({"temperature": 0.4}, "temperature_suffices", "temperature"),
        ({"temperature": 2, "bias": 1}, "needs_richer_calibrator", "temperature_bias"),
        ({"signal": 0}, "uninformative", None),
        ({"signal": 1e4}, "too_few_rows", None),
        ({"rows": 99}, "too_few_rows", None),
    ],
)
def test_each_verdict(options, verdict, method):
    result = tsmix.diagnose(*simulate(0, **options))
    assert (result.verdict, result.method) == (verdict, method), result.reason


def test_it_seldom_asks_for_more_than_an_exact_temperature():
    verdicts = [tsmix.diagnose(*simulate(seed, temperature=2)).verdict for seed in range(10)]
    assert verdicts.count("temperature_suffices") == 10


def test_with_few_rows_a_class_it_raises_no_false_alarm_and_its_gains_are_those_of_fresh_rows():
    """A small part of `python -m tests.analysis.diagnosis_simulation`."""
    found = simulation.trials(classes=100, rows=500, count=4)
    assert found.false_alarms == 0
    assert max(found.optimism.values()) < 0.01


def test_it_names_the_overlapping_pairs_of_the_papers_intervals():
    logits, labels, _ = intervals(100, 2500)
    result = tsmix.diagnose(
        logits[:500], labels[:500], test_logits=logits[500:], test_labels=labels[500:]
    )
    assert (result.verdict, result.method) == ("needs_richer_calibrator", "overlap")
    assert set(result.overlaps) <= {(x, x + 1) for x in range(0, 100, 2)}
    assert len(result.overlaps) >= 48
    assert "{} and {};".format(*result.overlaps[0]) in result.reason


def test_a_class_bias_is_no_overlap():
    assert tsmix.diagnose(*simulate(0, temperature=2, bias=2)).overlaps == ()


def test_with_more_classes_than_rows_it_tries_the_methods_that_serve():
    logits, labels = reference.predictions(0, rows=300, classes=5000)
    result = tsmix.diagnose(logits, labels)
    assert (
        result.verdict in ("temperature_suffices", "too_few_rows") and "two rows" in result.reason
    )
    assert list(result.candidates) == ["raw", "temperature", "curve", "auto", "class_frequencies"]
    assert result.candidates["raw"].gain.high < -1


def test_a_mask_leaves_rows_out_and_weights_have_no_unit():
    logits, labels = simulate(0, temperature=2)
    padded = np.vstack([logits, np.full((9, 4), np.nan, np.float32)]), np.r_[labels, [-100] * 9]
    # Counting class 0 five times is a change of prior, which no temperature makes up for.
    weights = np.where(padded[1] == 0, 5, 1)
    masked = tsmix.diagnose(*padded, mask=padded[1] >= 0, weights=weights)
    scaled = tsmix.diagnose(logits, labels, weights=weights[:ROWS] / 1e6)
    assert (masked.n, masked.method) == (scaled.n, scaled.method) == (ROWS, "temperature_bias")
    raw = np.average(reference.losses(logits, labels), weights=weights[:ROWS])
    assert masked.candidates["raw"].nll == pytest.approx(raw, rel=1e-5)
    assert masked.candidates["vector"].nll == pytest.approx(scaled.candidates["vector"].nll, 1e-4)


def test_a_table_of_counts_is_the_rows_that_it_counts():
    logits, labels = np.float32(3 * np.eye(4).repeat(4, axis=0)), np.arange(16) % 4
    counts = np.ravel([[200, 165, 5, 5], [165, 200, 5, 5], [5, 5, 200, 165], [5, 5, 165, 200]])
    result = tsmix.diagnose(logits, labels, weights=counts)
    assert (result.n, result.verdict) == (ROWS, "needs_richer_calibrator")
    assert sorted(result.overlaps) == [(0, 1), (2, 3)]


def test_a_true_class_of_probability_zero_needs_more_than_a_temperature():
    logits, labels = simulate(0)
    logits[range(5), labels[:5]] = -np.inf
    result = tsmix.diagnose(logits, labels)
    assert result.verdict == "needs_richer_calibrator" and "probability 0" in result.reason
    assert (
        np.isinf(result.candidates["temperature"].nll) and result.candidates[result.method].nll < 1
    )


def test_scores_and_confusions_are_those_of_the_test_rows():
    fitted, (logits, labels) = (simulate(seed, temperature=2, bias=1) for seed in (0, 1))
    result = tsmix.diagnose(*fitted, test_logits=logits, test_labels=labels)
    tempered = logits / reference.temperature(*fitted)
    raw, scaled = (
        -special.log_softmax(np.float64(z), 1)[range(ROWS), labels] for z in (logits, tempered)
    )
    assert result.candidates["temperature"].nll == pytest.approx(scaled.mean(), rel=1e-5)
    gain = scaled - raw
    high = gain.mean() + 1.96 * gain.std(ddof=1) / ROWS**0.5
    assert result.candidates["raw"].gain.high == pytest.approx(high, rel=1e-4)

    worst, chosen = result.confusions[0], logits.argmax(1) == 3
    assert (worst.predicted, worst.actual, worst.count) == (3, 0, np.sum(labels[chosen] == 0))
    assert worst.forecast == pytest.approx(reference.softmax(tempered)[chosen, 0].mean(), rel=1e-4)
    assert worst.gap.low > 0


def test_cross_validation_does_not_reward_memorising():
    nlls = {x: y.nll for x, y in tsmix.diagnose(*simulate(0, signal=0)).candidates.items()}
    assert min(nlls.values()) > np.log(4) - 0.002


def test_bad_test_rows_are_named():
    logits, labels = simulate(0)
    with pytest.raises(ValueError, match="in the test rows, labels has label 4"):
        tsmix.diagnose(logits, labels, test_logits=logits, test_labels=labels + 1)
    with pytest.raises(ValueError, match="together"):
        tsmix.diagnose(logits, labels, test_logits=logits)


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("logits_cifar10_resnet20", "temperature_suffices"),
        ("logits_sst2_gpt2", "needs_richer_calibrator"),
        ("logits_agnews_gpt2", "needs_richer_calibrator"),
    ],
)
def test_real_models(name, verdict, shared_data):
    arrays = np.load(shared_data / "predictions" / f"{name}.npz")
    some = np.random.default_rng(0).permutation(len(arrays["label"]))[:ROWS]
    logits, labels = np.float32(arrays["logits"][some]), np.int32(arrays["label"][some])
    assert tsmix.diagnose(logits, labels).verdict == verdict


def test_a_large_input_is_scored_on_two_folds_that_it_is_not_fitted_to(monkeypatch):
    monkeypatch.setattr("tsmix._src.analysis.held_out._COSTLY", 0)
    monkeypatch.setattr("tsmix._src.analysis.held_out._AMPLE_ROWS", 100)
    logits, labels = simulate(0, temperature=2, bias=1)
    first = np.arange(ROWS) < 500
    result = tsmix.diagnose(logits, labels, groups=first)
    folds = deal(Predictions(logits, labels))[:2]
    assert result.n == np.sum(folds) == 2 * ROWS / 5
    nlls = [
        reference.nll(logits[x] / reference.temperature(logits[~x], labels[~x]), labels[x])
        for x in folds
    ]
    assert result.candidates["temperature"].nll == pytest.approx(np.mean(nlls), rel=1e-5)
    assert result.before["groups"]["True"]["n"] == np.sum(folds & first)


def test_a_diagnosis_as_text_and_as_json():
    result = tsmix.diagnose(*simulate(0, temperature=2))
    assert f"Verdict: {result.verdict}." in tsmix.format_report(result)
    assert "| Raw model |" in tsmix.format_report(result, "markdown")
    facts = json.loads(tsmix.format_report(result, "json"))
    assert facts["candidates"]["raw"]["nll"] == pytest.approx(facts["nll"], rel=1e-5)
