import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pytest import approx

import tsmix
from tests.support import reference
from tsmix._src.decisions.costs import cheapest_ranges

LOGITS, LABELS = reference.predictions(0, rows=900)
FRESH = reference.predictions(1)[0]
CLASSES = ["cat", "dog", "emu", "fox"]
COSTS = np.c_[(1 - np.eye(4)) * [[1], [2], [3], [4]], np.full(4, 0.5)]
ACTIONS = [*CLASSES, "ask a person"]
NAMED = {x: dict(zip(ACTIONS, row, strict=True)) for x, row in zip(CLASSES, COSTS, strict=True)}
STORED = Path(__file__).parents[1] / "fixtures" / "rules-format-3.json"


def fit(costs, **options):
    options = {"method": "temperature", "classes": CLASSES} | options
    return tsmix.fit_calibrator(LOGITS, LABELS, costs=costs, **options)


@pytest.fixture(scope="module")
def calibrator():
    return fit(NAMED, method="auto", coverage=0.9, per_class=True, max_error=0.2)


def by_formula(params, calibrated):
    probs = reference.softmax(calibrated)
    return tsmix.Decisions(
        probs.argmax(1),
        probs >= params["class_thresholds"],
        probs.max(1) >= params["min_confidence"],
        (probs @ COSTS).argmin(1),
    )


def same(found, expected):
    jax.tree.map(assert_array_equal, vars(found), vars(expected))


def test_decisions_follow_from_the_calibrated_probabilities(calibrator):
    found = tsmix.decide(calibrator, FRESH)
    same(found, by_formula(calibrator.params, tsmix.apply_calibrator(calibrator, FRESH)))
    assert set(found.action) == set(range(5)) and 0 < found.answered.mean() < 1
    same(tsmix.decide(calibrator, tsmix.Probabilities(reference.softmax(FRESH))), found)


def test_under_jit_and_vmap_and_with_more_axes(calibrator, strict):
    expected = tsmix.decide(calibrator, FRESH)
    same(jax.jit(tsmix.decide)(calibrator, FRESH), expected)
    same(jax.vmap(lambda row: tsmix.decide(calibrator, row))(FRESH), expected)
    found = tsmix.decide(calibrator, FRESH.reshape(10, 20, 4))
    assert found.sets.shape == (10, 20, 4) and found.action.shape == (10, 20)
    assert tsmix.decide(calibrator, FRESH[:0]).sets.shape == (0, 4)


def test_named_columns_keep_the_callers_order(calibrator):
    order, expected = np.array([2, 0, 3, 1]), tsmix.decide(calibrator, FRESH)
    for logits in (FRESH[:, order], jax.numpy.asarray(FRESH[:, order])):
        found = tsmix.decide(calibrator, logits, classes=np.take(CLASSES, order))
        assert_array_equal(found.sets, expected.sets[:, order])
        assert_array_equal(order[found.predicted], expected.predicted)
        assert_array_equal(found.action, expected.action)
    with pytest.raises(ValueError, match="would be a guess"):
        tsmix.decide(fit(COSTS, classes=None), FRESH, classes=CLASSES)


def test_a_bad_row_decides_nothing(calibrator):
    found = tsmix.decide(calibrator, [np.nan, 0, 1, 2])
    assert (found.predicted, found.sets.any(), found.answered, found.action) == (-1, 0, 0, -1)


def test_only_the_rules_that_were_asked_for():
    found = tsmix.decide(fit(COSTS), FRESH)
    assert found.sets is None and found.answered is None
    assert fit(COSTS).params["temperature"] == fit(None).params["temperature"]  # from all rows
    with pytest.raises(ValueError, match="has no rule"):
        tsmix.decide(fit(None), FRESH)
    with pytest.raises(TypeError, match="run on the host"):
        jax.jit(lambda x: tsmix.fit_calibrator(x, LABELS, method="curve", coverage=0.9))(LOGITS)


def test_costs_are_matched_by_name():
    pandas = pytest.importorskip("pandas")
    backwards = dict(reversed(NAMED.items()))
    by_action = {action: {x.upper(): NAMED[x][action] for x in backwards} for action in ACTIONS}
    for costs in (backwards, by_action, pandas.DataFrame(COSTS, CLASSES, ACTIONS)[::-1]):
        assert_array_equal(fit(costs).params["costs"], COSTS)
        assert fit(costs).rules.actions == tuple(ACTIONS)
    assert fit({x: list(NAMED[x].values()) for x in backwards}).params["costs"] == approx(COSTS)


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        (COSTS.T, "a row for each of the 4 classes"),
        (COSTS[:, :1], "two or more actions"),
        (COSTS * np.nan, "must be finite"),
        ({x: NAMED[x] for x in CLASSES[1:]}, "lacks the class 'cat'"),
        (NAMED | {"yak": NAMED["cat"]}, "has 'yak', which is no class"),
        (NAMED | {"cat": {"cat": 0}}, "the same actions"),
    ],
)
def test_bad_costs(costs, message):
    with pytest.raises(ValueError, match=message):
        fit(costs)


def test_the_thresholds_of_two_classes():
    assert cheapest_ranges(np.array([[0, 1], [19, 0.0]]), 1) == [(0, 0), (1, approx(1 / 20))]
    costs = np.array([[0, 4, 1.5, 9], [10, 0, 1.5, 9]])
    assert cheapest_ranges(costs, 1) == [(0, 0), (2, approx(0.15)), (1, approx(0.625))]
    assert cheapest_ranges(costs, 0) == [(1, 0), (2, approx(0.375)), (0, approx(0.85))]


def test_the_rules_are_saved_with_the_calibrator(calibrator, tmp_path):
    tsmix.save_calibrator(tmp_path / "c.json", calibrator)
    loaded = tsmix.load_calibrator(tmp_path / "c.json")
    chex.assert_trees_all_equal(loaded, calibrator)
    assert loaded.rules == tsmix.Rules(0.9, True, (), 0.2, tuple(ACTIONS))


def test_the_stored_example_decides_by_its_fields():
    document = json.loads(STORED.read_text())
    found = tsmix.decide(tsmix.load_calibrator(STORED), FRESH)
    same(found, by_formula(document, FRESH / document["temperature"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"class_thresholds": [2] * 4}, "impossible value"),
        ({"costs": [[0, 1]] * 4}, "costs must have the shape"),
        ({"rules": {"coverage": 0.9}}, "set_threshold is missing"),
        ({"rules": {"max_error": 2}}, "between 0 and 1"),
        ({"rules": {"actions": ["a", "a"]}}, "each action once"),
        ({"rules": []}, "is not a tsmix calibrator"),
    ],
)
def test_damaged_rules_are_refused(change, message, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        tsmix.load_calibrator(tmp_path / "c.json")


@pytest.mark.parametrize("multilabel", [False, True])
def test_serving_gives_the_same_decisions_on_tied_rows(multilabel, tmp_path):
    """Rounded logits put many rows exactly on a threshold."""
    torch, runtime, strict, _ = map(
        pytest.importorskip, ("torch", "onnxruntime", "array_api_strict", "ndonnx")
    )
    logits, path = np.round(LOGITS / 4) * 4, tmp_path / "c.json"
    options = {"costs": NAMED, "max_error": 0.3, "per_class": True, "labels": LABELS}
    options = {"multilabel": True, "labels": np.eye(4)[LABELS]} if multilabel else options
    calibrator = tsmix.fit_calibrator(logits, classes=CLASSES, coverage=0.8, **options)
    tsmix.save_calibrator(path, calibrator)
    logits = np.r_[logits, np.full((1, 4), np.nan, np.float32)]
    expected, served = tsmix.decide(calibrator, logits), tsmix.serve.load(path)
    for convert in (np.asarray, jax.numpy.asarray, torch.from_numpy, strict.asarray):
        same(served.decide(convert(logits)), expected)
    backwards = served.decide(torch.from_numpy(logits).flip(1), classes=CLASSES[::-1])
    assert_array_equal(backwards.sets.flip(1), expected.sets)

    class Deciding(torch.nn.Module):
        def forward(self, logits):
            return served.decide(logits).sets

    tensor = torch.from_numpy(logits)
    assert_array_equal(torch.export.export(Deciding(), (tensor,)).module()(tensor), expected.sets)

    tsmix.serve.export_onnx(path, tmp_path / "c.onnx")
    session = runtime.InferenceSession(tmp_path / "c.onnx")
    names = [output.name for output in session.get_outputs()[1:]]
    found = dict(zip(names, session.run(names, {"logits": logits}), strict=True))
    same(tsmix.Decisions(**found), expected)
    if not multilabel:
        assert json.loads(session.get_modelmeta().custom_metadata_map["actions"]) == ACTIONS
        assert served.actions == tuple(ACTIONS)
