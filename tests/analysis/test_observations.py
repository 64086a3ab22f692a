"""Cases and counts in every interval and test."""

import numpy as np
import pytest
from pytest import approx

import tsmix
from tests.support import reference
from tests.support.models import near_copies, tree_table


def width(ends):
    return ends[1] - ends[0]


@pytest.mark.parametrize("key", ["accuracy", "nll", "brier", "ece", "smooth_ce"])
def test_copies_of_a_case_give_the_cases_intervals(key):
    logits, labels, cases = near_copies(0, cases=1000)
    once = tsmix.audit(logits[::5], labels[::5])
    found = tsmix.audit(logits, labels, cases=cases)
    assert found["intervals"][key] == approx(
        once["intervals"][key], abs=0.1 * width(once["intervals"][key])
    )
    assert found["ece_if_calibrated"] == approx(once["ece_if_calibrated"], rel=0.1)


@pytest.mark.parametrize(("cases", "copies", "classes"), [(15, 20, 2), (40, 5, 100), (200, 5, 10)])
def test_intervals_cover_when_the_rows_of_a_case_are_partly_alike(cases, copies, classes):
    def draw(random, count):
        ids = np.repeat(np.arange(count), copies)
        own = random.normal(size=(len(ids), classes))
        logits = np.log(classes + 2) * (random.normal(size=(count, classes))[ids] + own)
        is_shared = random.random((len(ids), 1)) < 0.7
        luck = np.where(
            is_shared, random.gumbel(size=(count, classes))[ids], random.gumbel(size=own.shape)
        )
        return logits, np.argmax(logits + luck, axis=1), ids

    random = np.random.default_rng(0)
    truth = reference.nll(*draw(random, 100_000 // copies)[:2])
    covered = []
    for _ in range(100):
        logits, labels, ids = draw(random, cases)
        ends = tsmix.audit(logits, labels, cases=ids)["intervals"]
        covered.append((ends["nll"][0] <= truth <= ends["nll"][1], ends["ece"][0] == 0))
    assert np.mean(covered, axis=0).min() >= (
        0.85 if cases < 20 else 0.9
    )  # a mean of 15 losses is skewed


def test_calibrated_groups_of_copied_cases_are_not_called_out():
    logits, labels, cases = near_copies(0, cases=4400, copies=10)
    options = {"logits": logits / 2, "labels": labels, "groups": cases // 110}

    def called_out(**more):
        return sum(x["miscalibrated"] for x in tsmix.audit(**options, **more)["groups"].values())

    assert called_out(cases=cases) == 0 and called_out() > 10


def test_copies_give_no_false_verdict_and_no_invented_overlap():
    logits, labels, cases = near_copies(0, cases=300)
    found = tsmix.diagnose(logits, labels, cases=cases)
    assert (found.verdict, found.overlaps) == ("temperature_suffices", ())
    assert tsmix.diagnose(logits, labels).verdict == "needs_richer_calibrator"


@pytest.mark.parametrize("key", ["nll", "ece"])
def test_a_comparison_of_copies_is_as_wide_as_that_of_the_cases(key):
    logits, labels, cases = near_copies(0, cases=1000)
    other = 0.6 * logits + np.random.default_rng(1).normal(size=(1000, 10))[cases]
    options = {"method": "temperature"}
    once = tsmix.compare(logits[::5], other[::5], labels[::5], **options)["raw"][key]
    found = tsmix.compare(logits, other, labels, cases=cases, **options)["raw"][key]
    assert found["high"] - found["low"] == approx(once["high"] - once["low"], rel=0.25)


def test_a_table_of_counts_is_the_rows_that_it_counts():
    logits, labels, counts, _ = tree_table()
    rows = np.repeat(np.arange(len(counts)), counts)
    table, each = (
        tsmix.audit(logits, labels, weights=counts),
        tsmix.audit(logits[rows], labels[rows]),
    )
    for key, ends in each["intervals"].items():
        assert table["intervals"][key] == approx(ends, abs=1e-9)
    found = tsmix.diagnose(logits, labels, weights=counts)
    assert (found.verdict, found.n) == ("needs_richer_calibrator", counts.sum())
    table = tsmix.compare(logits, 2 * logits, labels, weights=counts, method="temperature")["raw"]
    each = tsmix.compare(logits[rows], 2 * logits[rows], labels[rows], method="temperature")["raw"]
    assert table["nll"] == approx(each["nll"]) and table["ece"] == approx(each["ece"], abs=0.003)
