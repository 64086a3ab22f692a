"""What a diagnosis says that a model is good for."""

import numpy as np
import pytest
from pytest import approx
from sklearn import metrics

import tsmix
from tests.support import reference


def test_two_classes_have_scikit_learns_auc_and_average_precision():
    logits, labels = reference.predictions(0, rows=300, classes=2)
    logits, weights = np.round(logits), np.random.default_rng(0).random(300)
    found = tsmix.diagnose(logits, labels, weights=weights).uses["raw"]
    scores = labels, logits[:, 1] - logits[:, 0]
    assert found["auc"] == approx(metrics.roc_auc_score(*scores, sample_weight=weights))
    expected = metrics.average_precision_score(*scores, sample_weight=weights)
    assert found["average_precision"] == approx(expected)


def test_the_curve_the_sets_and_the_classes():
    logits, labels = reference.predictions(0, rows=500, temperature=1)
    result = tsmix.diagnose(logits, labels, classes=list("abcd"))
    assert result.verdict == "calibrated"
    probs, found = reference.softmax(logits), result.uses["raw"]
    wrong = (probs.argmax(1) != labels)[np.argsort(-probs.max(1))]
    curve = dict(zip(*found["risk_coverage"].values(), strict=True))
    assert [curve[0.5], curve[1]] == approx([wrong[:250].mean(), wrong.mean()])
    threshold = np.sort(probs[np.arange(500), labels])[49]
    assert found["set_sizes"]["0.9"] == approx((probs >= threshold).sum(1).mean(), abs=0.005)
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, probs.argmax(1))
    figures = np.mean(labels == 1), probs[:, 1].mean(), recall[1], precision[1]
    assert list(result.by_class["b"].values()) == approx(figures, rel=1e-5)


@pytest.mark.parametrize("cause", ["forecast too often", "classes that overlap"])
def test_the_verdict_names_the_cause_with_the_largest_gain(cause):
    """Both faults are there, and one of them is the larger."""
    logits, labels = reference.predictions(0, rows=1500, classes=10, temperature=1)
    swapped, bias = (0.3, 0.3) if "overlap" in cause else (0.03, 2.0)
    labels ^= np.random.default_rng(0).random(1500) < swapped
    reason = tsmix.diagnose(logits + bias * (np.arange(10) % 3), labels).reason
    assert cause in reason and ("overlap" in reason) == ("overlap" in cause)


def test_a_threshold_is_advised_from_costs_and_the_scores_come_before_the_commands():
    logits, labels = reference.predictions(0, rows=400, classes=2, temperature=4)
    text = " ".join(tsmix.format_report(tsmix.diagnose(logits, labels, threshold=0.2)).split())
    assert "a missed event costs 4 times a false alarm" in text and "as many as before" not in text
    assert text.index("Scores on") < text.index("fit_calibrator") < text.index("AUC")
