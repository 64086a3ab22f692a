import json

import jax
import numpy as np
import pytest
from pytest import approx
from scipy import special

import tsmix
from tests.analysis import audit_simulation as simulation
from tests.support import reference
from tests.support.models import ROWS, rare_event, simulate, tags


def test_a_rare_events_figures_show_what_the_top_labels_hide():
    logits, labels = rare_event(0)
    found, probs = tsmix.audit(logits, labels), special.expit(np.float64(logits[:, 1]))
    event = found["event"]
    assert (event["rate"], event["mean_forecast"]) == approx((labels.mean(), probs.mean()))
    assert event["ece"] == approx(reference.binned("ece", logits, labels, "positive_class"))
    assert found["ece"] == approx(reference.binned("ece", logits, labels)) and event["ece"] > 0.1
    shares = np.argsort(probs).reshape(15, -1)
    assert [x["rate"] for x in event["bins"]] == approx(labels[shares].mean(1))
    assert [x["mean_forecast"] for x in event["bins"]] == approx(probs[shares].mean(1))
    assert json.loads(json.dumps(found)) == found

    other = tsmix.audit(logits, labels, positive_class=0, classes=["no", "yes"])["event"]
    assert other["class"] == "no" and other["rate"] == approx(1 - event["rate"])


def test_one_class_of_many_can_be_the_event():
    logits, labels = simulate(0, bias=1)
    found = tsmix.audit(logits, labels, positive_class=3, mode="positive_class")
    forecasts = tsmix.Confidences(reference.softmax(logits)[:, 3])
    expected = float(tsmix.expected_calibration_error(forecasts, labels == 3))
    assert found["ece"] == found["event"]["ece"] == approx(expected, abs=1e-6)
    assert "event" not in tsmix.audit(logits, labels)


def test_each_label_is_its_own_forecast_and_their_errors_do_not_cancel():
    log_odds, outcomes, _ = tags(0, biases=np.array([0, 0, 0, 0, 1, -1]))
    found = tsmix.audit(log_odds, outcomes, multilabel=True, classes=list("abcdef"))
    for name, z, y in zip("abcdef", log_odds.T, outcomes.T, strict=True):
        pair = np.c_[0 * z, z]
        assert found["labels"][name]["nll"] == approx(reference.nll(pair, y))
        assert found["labels"][name]["ece"] == approx(
            reference.binned("ece", pair, y, "positive_class")
        )
    assert found["n"] == ROWS
    for key in ("nll", "ece"):
        assert found[key] == approx(np.mean([x[key] for x in found["labels"].values()]))


def test_a_group_has_the_figures_of_its_rows_alone_and_the_worst_comes_first():
    logits, labels = simulate(0)
    groups = np.repeat(["fine", "tiny", "sharp", "also fine"], [600, 20, 500, 380])
    logits[groups == "sharp"] *= 4
    weights, mask = 1.0 + np.arange(ROWS) % 2, np.arange(ROWS) % 10 > 0
    logits[~mask] = np.nan
    found = tsmix.audit(logits, labels, groups=groups, weights=weights, mask=mask)["groups"]
    assert [(x["miscalibrated"], x["too_small"]) for x in found.values()] == [
        (True, False),
        *[(False, False)] * 2,
        (False, True),
    ]
    assert next(iter(found)) == "sharp"
    for name, figures in found.items():
        alone = tsmix.evaluate(logits, labels, weights=weights, mask=mask & (groups == name))
        assert {key: figures[key] for key in alone} == approx(alone, abs=1e-4)


def test_a_rare_event_that_is_forecast_thrice_too_often_is_called_out():
    probs, labels = np.full(ROWS, 0.024), np.arange(ROWS) % 250 == 0
    found = tsmix.audit(tsmix.Probabilities(np.c_[1 - probs, probs]), labels, groups=probs)
    assert found["groups"]["0.024"]["miscalibrated"]


def test_calibrated_groups_are_seldom_called_out_and_a_bad_one_is():
    found, false_alarms = simulation.called_out(2, False, 10, 150, trials=20, sharper=-1)
    assert found == 1 and false_alarms <= 0.05


def test_limits_name_what_fails_and_hold_small_groups_to_their_intervals():
    logits, labels = simulate(0)
    groups = np.repeat(["fine", "tiny", "sharp"], [1200, 20, 280])
    logits[groups != "fine"] *= 4
    found = tsmix.audit(logits, labels, groups=groups, fail_above={"ece": 0.12, "nll": 0.1})
    failed = [(x["key"], x["group"]) for x in found["failures"]]
    assert failed == [
        ("ece", "sharp"),
        ("nll", None),
        ("nll", "sharp"),
        ("nll", "fine"),
        ("nll", "tiny"),
    ]
    assert found["groups"]["tiny"]["ece"] > 0.12


def test_a_small_group_that_is_far_off_fails():
    logits, labels = simulate(0, rows=20_000)
    small = np.arange(20_000) < 99
    logits[small], labels[small] = 9 * logits[small], logits[small].argmin(1)
    found = tsmix.audit(logits, labels, groups=small, fail_above={"ece": 0.03})
    assert [x["group"] for x in found["failures"]] == ["True"]


@pytest.mark.parametrize("key", ["ece", "adaptive_ce", "smooth_ce"])
def test_with_two_classes_a_limit_holds_for_the_event_too(key):
    # Its top label is right 60% of the time, as it says, but it forecasts 50% for a rate of 60%.
    forecasts = tsmix.Probabilities([[0.4, 0.6]] * 500 + [[0.6, 0.4]] * 500)
    labels = np.repeat([1, 0, 1, 0], [350, 150, 250, 250])
    found = tsmix.audit(forecasts, labels, fail_above={key: 0.03})
    assert found[key] < 0.001 and [x["key"] for x in found["failures"]] == [f"event.{key}"]


def test_classwise_errors_are_those_of_evaluate():
    logits, labels = simulate(0, bias=1)
    found, expected = (f(logits, labels, mode="classwise") for f in (tsmix.audit, tsmix.evaluate))
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert 0 < found["intervals"]["ece"][0] < found["ece"] < found["intervals"]["ece"][1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": [0, 1]}, "groups must have shape"),
        ({"groups": np.arange(ROWS)}, "1,500 groups"),
        ({"fail_above": {"accuracy": 0.9}}, "not 'accuracy'"),
        ({"fail_above": {"ece": np.nan}}, "from 0 up"),
        ({"fail_above": {"event.ece": 0.1}}, "cannot give"),
        ({"positive_class": 4}, "below 4"),
        ({"mode": "positive_class"}, "exactly two classes"),
        ({"classes": "aabc"}, "4 different names"),
        ({"multilabel": True}, "a 0 or a 1 for each"),
        ({"mask": np.zeros(ROWS, bool)}, "no example"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        tsmix.audit(*simulate(0), **options)


def test_it_cannot_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(tsmix.audit)(*simulate(0))
