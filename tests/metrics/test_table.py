"""What must hold of every member of the table, by every road that leads to it."""

import functools
import json

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pytest import approx

import tsmix
from tests.support import reference
from tests.support.models import measure
from tsmix import Predictions
from tsmix._src.metrics.table import ERRORS, KEYS, METRICS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
every_interval = pytest.mark.parametrize("key", [key for key, x in METRICS.items() if x.interval])

LOGITS, LABELS = reference.predictions(0, temperature=1.3)
PROBS = reference.softmax(LOGITS)
SOFT = reference.softmax(LOGITS / 2 + np.eye(4)[LABELS])
COUNTS = np.random.default_rng(0).integers(0, 4, 200).astype(float)
MASK = np.arange(200) % 5 > 0
REPEATED, KEPT = (np.repeat(np.arange(200), np.int32(x)) for x in (COUNTS, COUNTS * MASK))
BINARY = LOGITS[:, :2], (LABELS == 1).astype(np.int32)


def evaluate(predictions, labels, mask=MASK, weights=COUNTS, **options):
    return tsmix.evaluate(predictions, labels, mask=mask, weights=weights, **options)


def sharded(*arrays):
    mesh = Mesh(np.array(jax.devices()[:2]), ("d",))
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("d")))


def streamed(logits, labels):
    state = tsmix.init_metrics()
    for part in (MASK, ~MASK):
        state = tsmix.update_metrics(state, logits, labels, mask=part)
    return tsmix.compute_metrics(state)


def measured(kind, scores, labels, weights=None, mode="top_label"):
    return measure(Predictions(scores, labels, weights=weights, kind=kind), 15, mode=mode, seed=0)


def spoiled(values):
    return np.where(MASK[:, None], values, np.nan)


# A road, and the logits, labels, rows and mode that its result must be the formula of.
ROADS = {
    "evaluate": (lambda: evaluate(spoiled(LOGITS), LABELS), LOGITS, LABELS, KEPT, "top_label"),
    "evaluate, sharded soft labels": (
        lambda: tsmix.evaluate(*sharded(LOGITS, SOFT)),
        *(LOGITS, SOFT, slice(None), "top_label"),
    ),
    "evaluate, classwise probabilities": (
        lambda: evaluate(tsmix.Probabilities(spoiled(PROBS)), LABELS, mode="classwise"),
        *(LOGITS, LABELS, KEPT, "classwise"),
    ),
    "stream": (lambda: streamed(LOGITS, LABELS), LOGITS, LABELS, slice(None), "top_label"),
    "file": (
        lambda: measured("logits", LOGITS, LABELS, COUNTS).metrics,
        *(LOGITS, LABELS, REPEATED, "top_label"),
    ),
    "file, soft labels": (
        lambda: measured("probs", PROBS, SOFT).metrics,
        *(LOGITS, SOFT, slice(None), "top_label"),
    ),
    "file, positive class": (
        lambda: measured("logits", *BINARY, COUNTS / COUNTS.sum(), "positive_class").metrics,
        *(*BINARY, REPEATED, "positive_class"),
    ),
}


@functools.cache
def result(road):
    return ROADS[road][0]()


@pytest.mark.parametrize("key", METRICS)
@pytest.mark.parametrize("road", ROADS)
def test_every_road_gives_the_formula(road, key):
    _, logits, labels, rows, mode = ROADS[road]
    options = {"mode": mode} if key in ERRORS else {}
    expected = reference.FORMULAS[key](logits[rows], labels[rows], **options)
    exact = road.startswith("file") and key != "smooth_ce"
    assert float(result(road)[key]) == approx(expected, abs=1e-12 if exact else 3e-6)


def test_evaluate_gives_python_numbers_and_counts_rows():
    metrics = result("evaluate")
    assert tuple(metrics) == KEYS and json.loads(json.dumps(metrics)) == metrics
    assert [type(value) for value in metrics.values()] == [int] + [float] * len(METRICS)
    assert (metrics["n"], result("file")["n"]) == (160, np.count_nonzero(COUNTS))


def test_top_label_rows_give_all_but_the_losses():
    ((confidence, right),) = reference.forecasts(LOGITS, LABELS)
    losses = dict.fromkeys(("nll", "brier", "kl"))
    found = evaluate(tsmix.Confidences(confidence), right)
    assert found == approx(result("evaluate") | losses, abs=1e-6)
    found = measured("confidences", confidence, np.int32(right), COUNTS).metrics
    assert found == approx(result("file") | losses, abs=1e-12)


def test_an_events_outcomes_give_no_accuracy():
    found = tsmix.evaluate(tsmix.Confidences([0.25] * 4), [0, 0, 1, 1], mode="positive_class")
    assert (found["accuracy"], found["ece"]) == (None, 0.25)


def test_evaluate_refuses_bad_input_and_tracers():
    with pytest.raises(ValueError, match="NaN in row 0"):
        evaluate(spoiled(LOGITS), LABELS, mask=np.ones(200, bool))
    with pytest.raises(ValueError, match="no example is left: weights"):
        evaluate(LOGITS, LABELS, weights=0 * COUNTS)
    with pytest.raises(ValueError, match="num_bins"):
        evaluate(LOGITS, LABELS, num_bins=0)
    with pytest.raises(TypeError, match="update_metrics"):
        jax.eval_shape(evaluate, LOGITS, LABELS)


@every_interval
def test_an_interval_holds_its_estimate_whatever_the_weights_scale(key):
    found = measured("logits", LOGITS, LABELS, COUNTS)
    low, high = found.intervals[key]
    assert 0 <= low < found.metrics[key] <= high
    for scale in (1e-250, 1 / COUNTS.sum(), 1e250):
        scaled = measured("logits", LOGITS, LABELS, scale * COUNTS)
        assert scaled.intervals[key] == approx([low, high], abs=1e-9)


@every_interval
def test_equal_weights_are_no_weights(key):
    plain, weighted = (measured("logits", LOGITS, LABELS, x) for x in (None, np.full(200, 0.1)))
    assert weighted.intervals[key] == approx(plain.intervals[key], abs=1e-12)


def test_an_impossible_true_class_makes_only_the_losses_infinite():
    logits = np.where(np.eye(4)[LABELS] * (np.arange(200) == 1)[:, None], -np.inf, LOGITS)
    assert COUNTS[1] > 0 and MASK[1]
    found = measured("logits", logits, LABELS, COUNTS)
    for metrics in (found.metrics, evaluate(logits, LABELS)):
        assert {key for key in METRICS if not np.isfinite(metrics[key])} == {"nll", "kl"}
    assert found.metrics["nll"] == np.inf and found.intervals["nll"] == [np.inf, np.inf]
    weights = np.where(np.arange(200) == 1, 0, COUNTS)
    assert measured("logits", logits, LABELS, weights) == measured(
        "logits", LOGITS, LABELS, weights
    )
