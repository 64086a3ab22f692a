import re

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import tsmix
from tests.decisions import simulation
from tests.support import reference
from tsmix._src.decisions import abstention, sets

QUICK = {"method": "temperature"}


@pytest.mark.parametrize(
    ("kind", "classes", "rows", "excess"),
    [
        ("plain", 2, 15, 0),
        ("plain", 100, 60, 0),
        ("votes", 10, 300, 0.005),
        ("weighted", 10, 300, 0.01),
        ("copies", 10, 150, 0),
        ("tied", 10, 300, 0.05),
    ],
)
def test_sets_cover_on_average_and_no_more_than_they_must(kind, classes, rows, excess):
    mean, error = simulation.coverage(kind, classes, rows, 200, coverage=0.9, **QUICK)
    assert 0.9 - 3 * error <= mean <= 0.9 + excess + 3 * error


def test_one_hot_rows_are_covered_after_the_default_method():
    mean, error = simulation.coverage("one-hot", 4, 60, 40, coverage=0.8)
    assert mean >= 0.8 - 2 * error


def test_each_class_is_covered_where_one_threshold_would_miss_one():
    options = {"coverage": 0.9, "per_class": True, **QUICK}
    means, errors = simulation.coverage("plain", 3, 300, 150, **options)
    assert means == approx(0.905, abs=3 * errors.max() + 0.005)
    decisions, posterior, _ = simulation.decided("plain", 3, 3000, 0, coverage=0.9, **QUICK)
    assert (decisions.sets[:, 0] @ posterior[:, 0]) / posterior[:, 0].sum() < 0.87


def test_the_threshold_is_the_order_statistic_of_the_textbook():
    probs = np.random.default_rng(0).random((99, 2))
    truths = sets.Truths.of(tsmix.Predictions(probs, np.zeros(99, int)), probs)
    assert sets.set_threshold(truths, 0.9) == approx(np.sort(probs[:, 0])[9], rel=2e-4)
    assert sets.set_threshold(truths.take(np.arange(9)), 0.9) == approx(probs[:9, 0].min(), 2e-4)
    assert sets.set_threshold(truths.take(np.arange(8)), 0.9) is None


def test_the_rows_that_set_the_threshold_did_not_fit_the_calibrator():
    """Unregularised isotonic regression learns its rows by heart, so they would under-cover."""
    options = {"method": "isotonic", "regularization": 0}
    mean, error = simulation.coverage("plain", 10, 150, 30, coverage=0.8, **options)
    assert mean >= 0.8 - 2 * error


def test_a_table_of_counts_is_as_its_rows():
    logits, labels = np.log([[0.7, 0.2, 0.1]] * 3 + [[0.1, 0.1, 0.8]] * 3), [0, 1, 2] * 2
    counts = 100 * np.array([70, 25, 5, 2, 3, 95])
    calibrator = tsmix.fit_calibrator(logits, labels, weights=counts, coverage=0.9, max_error=0.1)
    found = tsmix.decide(calibrator, logits[[0, 3]])
    assert found.sets.tolist() == [[True, True, False], [False, False, True]]
    assert found.answered.tolist() == [False, True]


def test_rare_classes_share_a_threshold_and_are_named():
    logits, labels = reference.predictions(0, rows=600, classes=5)
    kept = (labels < 3) | (np.cumsum(labels >= 3) <= 16)
    with pytest.warns(UserWarning, match="share a threshold: 'd', 'e'"):
        calibrator = tsmix.fit_calibrator(
            logits, labels, mask=kept, classes=list("abcde"), coverage=0.9, per_class=True, **QUICK
        )
    thresholds = calibrator.params["class_thresholds"]
    assert calibrator.rules.pooled == (3, 4) and len(set(thresholds)) == 4


@pytest.mark.parametrize("per_class", [False, True])
def test_sets_of_labels_hold_that_share_of_the_labels_that_apply(per_class):
    recalls = []
    for seed in range(30):
        random = np.random.default_rng(seed)
        log_odds = random.normal(-1, 2, (2300, 4))
        probs = 1 / (1 + np.exp(-log_odds))
        labels = random.random((300, 4)) < probs[:300]
        options = {"multilabel": True, "coverage": 0.8, "per_class": per_class, **QUICK}
        found = tsmix.decide(
            tsmix.fit_calibrator(log_odds[:300], labels, **options), log_odds[300:]
        )
        recalls.append((found.sets * probs[300:]).sum() / probs[300:].sum())
    assert found.predicted is None and np.mean(recalls) == approx(0.81, abs=0.02)


@pytest.mark.parametrize(("kind", "rows"), [("plain", 600), ("votes", 600), ("copies", 2000)])
def test_at_most_a_tenth_of_the_fits_break_the_limit_on_errors(kind, rows):
    refused, broken, share = simulation.abstention(kind, 2, rows, 150, max_error=0.08, **QUICK)
    assert refused < 30 and broken <= stats.binom.ppf(0.99, 150, 0.1) and share > 0.5


def test_the_binomial_tail_is_scipys():
    for wrong, count, rate in (0, 114, 0.02), (3, 500, 0.02), (19_800, 10**6, 0.02), (2.2, 90, 0.1):
        expected = stats.binom.cdf(np.ceil(wrong), count, rate)
        assert abstention.binomial_tail(wrong, count, rate) == approx(expected, rel=1e-6)
    assert abstention.fewest_answers(0.02) == 114


@pytest.mark.parametrize("rule", [{"coverage": 0.99}, {"coverage": 0.9}, {"max_error": 0.02}])
def test_a_refusal_gives_exactly_the_rows_that_are_needed(rule):
    def fit(rows):
        return tsmix.fit_calibrator([[9.0, 0]] * rows, [0] * rows, **rule, **QUICK)

    with pytest.raises(ValueError, match=r"needs at least \d+ rows, and there are 10") as refusal:
        fit(10)
    needed = int(re.search(r"least (\d+)", str(refusal.value))[1])
    assert fit(needed).rules.has_promise
    with pytest.raises(ValueError, match="needs at least"):
        fit(needed - 1)


def test_refusals_that_depend_on_the_rows():
    logits, labels = reference.predictions(0, rows=1000)
    with pytest.raises(ValueError, match=r"needs at least 29 cases, and there are 10"):
        tsmix.fit_calibrator(logits, labels, cases=np.arange(1000) % 10, coverage=0.95, **QUICK)
    with pytest.raises(ValueError, match=r"weigh so unequally.* needs at least [\d,]+ rows"):
        weights = np.where(np.arange(1000) % 100, 1, 1000.5)
        tsmix.fit_calibrator(logits, labels, weights=weights, coverage=0.95, **QUICK)
    with pytest.raises(ValueError, match=r"at least \d\d\.\d% of the answers are wrong"):
        tsmix.fit_calibrator([[1.0, 0]] * 1000, [0, 0, 0, 1] * 250, max_error=0.1)
    with pytest.raises(ValueError, match=r"probably needs at least [\d,]+ rows"):
        tsmix.fit_calibrator([[1.0, 0]] * 150, [0] * 140 + [1] * 10, max_error=0.085, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coverage": 90}, "between 0 and 1"),
        ({"max_error": 0}, "between 0 and 1"),
        ({"coverage": np.nan}, "between 0 and 1"),
        ({"per_class": True}, "needs `coverage`"),
        ({"multilabel": True, "max_error": 0.1}, "one answer a row"),
        ({"multilabel": True, "costs": [[0, 1], [1, 0]]}, "one answer a row"),
    ],
)
def test_a_bad_rule_is_refused(options, message):
    logits, labels = reference.predictions(0)
    with pytest.raises(ValueError, match=message):
        tsmix.fit_calibrator(logits, np.eye(4)[labels], **options)


def test_real_rows_are_covered_by_smaller_sets_than_a_temperatures(shared_data):
    data = tsmix.load_predictions(shared_data / "predictions/logits_cifar100_wide_resnet_test.npz")
    order = np.random.default_rng(0).permutation(10_000).reshape(2, -1)
    (logits, fresh), (labels, truth) = data["logits"][order], data["labels"][order]
    found = {}
    for method in ("temperature", "auto"):
        calibrator = tsmix.fit_calibrator(
            logits, labels, method=method, coverage=0.95, max_error=0.1
        )
        decided = tsmix.decide(calibrator, fresh)
        assert decided.sets[np.arange(5000), truth].mean() == approx(0.95, abs=0.015)
        assert 0.07 < (decided.predicted != truth)[decided.answered].mean() < 0.11
        found[method] = decided.sets.sum(1).mean()
    assert found["auto"] < 0.95 * found["temperature"]
