import numpy as np
import pytest
from pytest import approx
from scipy import stats

import tsmix
from tests.analysis import audit_simulation as simulation
from tests.support import reference
from tests.support.models import simulate

LOGITS, LABELS = simulate(0)
NOISY = LOGITS + np.float32(np.random.default_rng(1).normal(size=LOGITS.shape))


@pytest.mark.parametrize(
    ("a", "b", "raw", "calibrated", "said"),
    [
        (3 * LOGITS, LOGITS, "b", None, "closes the gap"),
        (LOGITS, NOISY, "a", "a", "does not close the gap"),
        (5 * LOGITS, NOISY, "b", "a", "reverses"),
        (LOGITS, LOGITS, None, None, "neither"),
    ],
)
def test_it_says_which_is_better_and_what_calibrating_changes(a, b, raw, calibrated, said):
    found = tsmix.compare(a, b, LABELS, method="temperature")
    assert found["better"] == {"raw": raw, "calibrated": calibrated} and said in found["summary"]


def test_the_differences_are_b_minus_a_and_paired():
    found = tsmix.compare(LOGITS, NOISY, LABELS, method="temperature")["raw"]
    gaps = reference.losses(NOISY, LABELS) - reference.losses(LOGITS, LABELS)
    ends = stats.norm(gaps.mean(), stats.sem(gaps)).interval(0.95)
    assert [found["nll"][x] for x in ("estimate", "low", "high")] == approx([gaps.mean(), *ends])
    a, b = (reference.binned("ece", x, LABELS) for x in (LOGITS, NOISY))
    assert found["ece"]["low"] < found["ece"]["estimate"] == approx(b - a)

    same = tsmix.compare(LOGITS, LOGITS, LABELS, method="temperature")
    for gap in (*same["raw"].values(), *same["calibrated"].values()):
        assert gap["low"] == gap["estimate"] == gap["high"] == 0


def test_the_intervals_cover_where_noise_lifts_only_one_error():
    assert min(simulation.difference_coverage(4, 2, 0, 200, 100).values()) >= 0.9


def test_the_intervals_cover_where_a_nearly_empty_bin_decides():
    found = simulation.difference_coverage(4, 1.1, 0.5, 200, 40, ("average_ce", "maximum_ce"))
    assert min(found.values()) >= 0.9


def test_bad_input_names_the_model():
    with pytest.raises(ValueError, match="logits_b"):
        tsmix.compare(LOGITS, LOGITS * np.nan, LABELS)
