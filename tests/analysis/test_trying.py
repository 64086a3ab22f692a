import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import tsmix
from tests.support import reference
from tests.support.models import simulate, tags
from tsmix._src.report.fitting import fit_report


def downsampled():
    """A model that was trained on far fewer negatives than there are."""
    random = np.random.default_rng(0)
    truth = random.normal(-2.8, 1.0, 4000)
    return np.c_[0 * truth, truth + 2.2], np.int32(random.random(4000) < special.expit(truth))


@pytest.mark.parametrize("rows", [300, 6000])
def test_its_calibrator_is_that_of_fit_calibrator(rows):
    logits, labels = simulate(0, temperature=2, bias=1, rows=rows)
    found = tsmix.try_calibrator(logits, labels)
    expected = tsmix.apply_calibrator(tsmix.fit_calibrator(logits, labels), logits)
    assert_array_equal(tsmix.apply_calibrator(found["calibrator"], logits), expected)
    assert found["after"]["nll"] == pytest.approx(reference.nll(expected, labels))
    assert found["held_out"]["worse"] == []


def test_the_default_mends_downsampled_negatives():
    logits, labels = downsampled()
    event = tsmix.try_calibrator(logits, labels)["after"]["event"]
    assert event["mean_forecast"] == pytest.approx(labels.mean(), rel=0.02)


def test_a_fit_that_harms_held_out_rows_says_so_first():
    found = tsmix.try_calibrator(*simulate(0, rows=120), method="matrix", regularization=0)
    assert "nll" in found["held_out"]["worse"] and found["after"]["nll"] < found["before"]["nll"]
    first = fit_report(found, "Read.", "top_label", 15, "c.json")[0]
    assert first.startswith("This calibrator makes held-out rows worse: the NLL rises")


def test_a_temperature_that_moves_the_mean_forecast_away_from_the_rate_is_harm():
    random = np.random.default_rng(0)
    truth = random.normal(-2.6, 0.6, 4000)
    labels = np.int32(random.random(4000) < special.expit(truth))
    logits = np.c_[0 * truth, truth + 1.8 + 2 * random.normal(size=4000)]
    found = tsmix.try_calibrator(logits, labels, method="temperature")
    assert found["after"]["event"]["mean_forecast"] > found["before"]["event"]["mean_forecast"]
    assert found["after"]["nll"] < found["before"]["nll"] and found["held_out"]["worse"] == ["ece"]


def test_several_labels_and_a_single_row():
    log_odds, outcomes, _ = tags(0, biases=1.0)
    held_out = tsmix.try_calibrator(log_odds, outcomes, multilabel=True, method="vector")[
        "held_out"
    ]
    assert held_out["after"]["nll"] < held_out["before"]["nll"]
    assert tsmix.try_calibrator([[2.0, 0.0]], [0])["held_out"] is None
