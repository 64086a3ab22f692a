import dataclasses
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import tsmix
from tests.analysis import monitor_simulation as simulation
from tests.analysis.monitor_simulation import draw, usual_rates
from tests.support import reference

MOVED = np.array([0.7, 0.3])
COSTS = [[0, 1], [5, 0]]


def rows(seed, count, rates=MOVED, **change):
    return draw(np.random.default_rng(seed), count, rates, **change)


@pytest.fixture(scope="module")
def calibrator():
    known = rows(0, 6000, usual_rates(2))
    return tsmix.fit_calibrator(*known, classes=["ok", "fraud"], costs=COSTS, max_error=0.05)


@pytest.mark.parametrize(("classes", "fit_rows"), [(2, 2000), (10, 2000), (100, 500)])
def test_the_promises_by_simulation(classes, fit_rows):
    found = simulation.means(20, classes, fit_rows, 1500, "vector")
    assert found["false alarm"] <= 0.15 and found["needless cost"] <= 0.002
    assert found["gain"] >= (0.9 if classes <= 10 else 0.75) * found["best gain"]
    assert min(found["covers still"], found["covers moved"]) >= 0.9
    assert found["rates: rates_moved"] >= 0.7 and found["rates: scores_moved"] <= 0.15
    assert found["noisier: scores_moved"] == found["rescaled: scores_moved"] == 1


def test_twelve_periods_share_their_false_alarms():
    assert simulation.false_alarms(40, 2, 500, 1200, 12, "temperature") <= 4


def test_a_fit_to_two_rows_a_class_raises_few_false_alarms():
    assert simulation.false_alarms(30, 100, 200, 3000, 1) <= 2


def test_two_rows_a_class_are_too_few_to_adapt_from():
    random = np.random.default_rng(0)
    calibrator = simulation.fitted(random, 100, 200, "temperature")
    logits, _ = simulation.draw(random, 1500, random.dirichlet([0.5] * 100))
    with pytest.raises(ValueError, match="at least 400"):
        tsmix.adapt(calibrator, logits)


def test_what_to_expect_is_what_the_labels_then_show(calibrator):
    logits, labels = rows(1, 20_000)
    found = tsmix.monitor(calibrator, logits, np.where(np.arange(20_000) % 2, labels, -1))
    assert found["verdict"] == "rates_moved" and "fraud went from" in found["summary"]
    low, high = found["intervals"]["fraud"]
    assert low < 0.3 < high and high - low < 0.1
    decided, actual = tsmix.decide(calibrator, logits[1::2]), found["actual"]
    assert actual["n"] == 10_000 and actual["rates"]["fraud"] == approx(labels[1::2].mean())
    assert actual["accuracy"] == approx(np.mean(decided.predicted == labels[1::2]))
    assert actual["cost"] == approx(np.array(COSTS)[labels[1::2], decided.action].mean())
    for key in ("accuracy", "answered", "error", "cost"):
        assert found["expected"][key] == approx(actual[key], rel=0.15)
    assert actual["error"] > 0.05  # the promise no longer holds, and it says so


def test_adapting_is_bayes_rule_and_keeps_only_the_costs(calibrator):
    logits, labels = rows(1, 20_000)
    with pytest.warns(UserWarning, match="abstention are dropped"):
        known = tsmix.adapt(calibrator, rates={"Fraud": 0.3})
        adapted = tsmix.adapt(calibrator, logits)
    before, after = (
        reference.softmax(tsmix.apply_calibrator(x, logits)) for x in (calibrator, known)
    )
    expected = before * MOVED / calibrator.summary.rates
    assert_allclose(after, expected / expected.sum(1, keepdims=True), atol=1e-5)
    assert adapted.rules == tsmix.Rules(actions=("0", "1"))
    decided, old = tsmix.decide(adapted, logits), tsmix.decide(calibrator, logits)
    paid = [np.array(COSTS)[labels, x.action].mean() for x in (decided, old)]
    assert decided.answered is None and paid[0] < 0.9 * paid[1]
    assert_allclose(jax.jit(tsmix.apply_calibrator)(known, logits), np.log(after), atol=1e-4)

    # An adapted calibrator expects its new rates, and can be adapted again.
    assert tsmix.monitor(adapted, rows(2, 5000)[0])["verdict"] == "unchanged"
    back = tsmix.adapt(adapted, rows(3, 20_000, usual_rates(2))[0])
    assert back.summary.current == approx(usual_rates(2), abs=0.03)


def test_a_temperature_is_given_its_level_before_the_rates_are_read():
    logits, labels = rows(0, 4000, usual_rates(2))
    calibrator = tsmix.fit_calibrator(logits + np.float32([0, 6]), labels, method="temperature")
    found = tsmix.monitor(calibrator, rows(1, 10_000)[0] + np.float32([0, 6]))
    assert found["rates"]["1"] == approx(0.3, abs=0.04)


def test_adapt_leaves_unmoved_rows_alone_and_refuses_moved_scores(calibrator):
    assert tsmix.adapt(calibrator, rows(1, 500, usual_rates(2))[0]) is calibrator
    rescaled, _ = rows(1, 5000, usual_rates(2), scale=0.5)
    with pytest.raises(ValueError, match=r"no class rates explain; label about \d+"):
        tsmix.adapt(calibrator, rescaled)


def test_a_difference_that_is_too_small_to_matter():
    calibrator = tsmix.fit_calibrator(*rows(0, 150_000, MOVED), method="temperature_bias")
    found = tsmix.monitor(calibrator, rows(1, 300_000, np.array([0.685, 0.315]))[0])
    assert found["verdict"] == "unchanged" and found["intervals"]["1"][0] > 0.305


def test_copies_of_a_case_raise_no_alarm(calibrator):
    logits = np.repeat(rows(4, 30, usual_rates(2))[0], 100, axis=0)
    assert tsmix.monitor(calibrator, logits)["verdict"] != "unchanged"
    assert tsmix.monitor(calibrator, logits, cases=np.arange(3000) // 100)["verdict"] == "unchanged"


def test_periods_and_named_columns(calibrator):
    parts = [rows(5, 2000, usual_rates(2))[0], rows(6, 2000)[0]]
    logits = np.concatenate(parts)[:, ::-1]
    for names, order in (["Mar", "Apr"], ["Mar", "Apr"]), ([10, 9], ["9", "10"]):
        found = tsmix.monitor(
            calibrator, logits, classes=["fraud", "ok"], by=np.repeat(names, 2000)
        )
        assert list(found["groups"]) == order and found["verdict"] == "rates_moved"
        assert [found["groups"][str(x)]["verdict"] for x in names] == ["unchanged", "rates_moved"]


def test_the_summary_names_the_period_whose_rate_it_gives(calibrator):
    logits = [rows(7, 2000, np.array([1 - rate, rate]))[0] for rate in (0.3, 0.6)]
    found = tsmix.monitor(calibrator, np.concatenate(logits), by=np.repeat(["May", "June"], 2000))
    assert f"about {found['groups']['June']['rates']['fraud']:.0%} in June" in found["summary"]


def test_downsampled_rows_with_known_rates_keep_their_promises():
    real = np.array([0.98, 0.02])
    options = {"rates": {1: 0.02}, "coverage": 0.99, "max_error": 0.015}
    found = tsmix.try_calibrator(*rows(0, 12_000, np.full(2, 0.5)), **options)
    assert found["held_out"]["worse"] == [] and found["after"]["event"]["rate"] == approx(0.02)
    logits, labels = rows(1, 100_000, real)
    probs = reference.softmax(tsmix.apply_calibrator(found["calibrator"], logits))
    decided = tsmix.decide(found["calibrator"], logits)
    assert probs[:, 1].mean() == approx(0.02, rel=0.1)
    assert decided.sets[np.arange(100_000), labels].mean() == approx(0.99, abs=0.002)
    assert 0.005 < (decided.predicted != labels)[decided.answered].mean() <= 0.016
    assert tsmix.monitor(found["calibrator"], logits)["verdict"] == "unchanged"


def test_the_summary_is_saved_whole_and_does_not_grow_with_the_rows(calibrator, tmp_path):
    tsmix.save_calibrator(tmp_path / "c.json", calibrator)
    logits, loaded = rows(1, 500)[0], tsmix.load_calibrator(tmp_path / "c.json")
    assert tsmix.monitor(loaded, logits) == tsmix.monitor(calibrator, logits)
    document = json.loads((tmp_path / "c.json").read_text())
    assert sum(map(np.size, document["summary"].values())) == 50
    document["summary"]["rates"] = [0, 1]
    (tmp_path / "c.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="rates holds an impossible value"):
        tsmix.load_calibrator(tmp_path / "c.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "or else their known"),
        ({"rates": [0.5, 0.6]}, "sum to 1"),
        ({"rates": {"spam": 0.1}}, "names 'spam'"),
        ({"rates": {"ok": 0.1, "fraud": 0.1}}, "sum to 1"),
        ({"logits": [[np.nan, 0]]}, "NaN in row 0"),
    ],
)
def test_bad_input(calibrator, options, message):
    with pytest.raises(ValueError, match=message):
        tsmix.adapt(calibrator, **options)


def test_a_calibrator_without_a_summary_is_to_be_fitted_again(calibrator):
    for bare in (dataclasses.replace(calibrator, summary=None), jax.device_put(calibrator)):
        with pytest.raises(ValueError, match="fit it again"):
            tsmix.monitor(bare, rows(1, 10)[0])
