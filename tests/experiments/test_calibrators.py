import json
import sys
import types

import numpy as np
import pytest

from experiments import calibrators
from experiments._calibrators import contestants, floored, intervals
from tests.support import reference


@pytest.fixture
def files(tmp_path):
    logits, labels = reference.predictions(0, rows=400)
    np.savez(tmp_path / "plain.npz", logits=logits, labels=labels)
    logits[np.arange(40), labels[:40]] = -np.inf
    np.savez(tmp_path / "zeros.npz", logits=logits, labels=labels)
    return [str(tmp_path / name) for name in ("plain.npz", "zeros.npz")]


def test_every_method_is_scored_on_rows_that_no_fit_saw(files, tmp_path, capsys):
    out, methods = tmp_path / "out", ["curve", "sklearn-sigmoid"]
    assert calibrators.main([*files, "--out", str(out), "--splits=0", "--methods", *methods]) == 0
    rows = json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)["rows"]
    found = {(row["file"], row["fit_rows"], row["method"]): row for row in rows}
    assert len(found) == 6 and all({"seconds", "nll", "brier", "ece"} <= set(x) for x in rows)

    logits, labels = reference.predictions(0, rows=400)
    fitted, fresh = np.split(np.random.default_rng(0).permutation(400), 2)
    best = reference.temperature(logits[fitted], labels[fitted])
    expected = reference.nll(logits[fresh] / best, labels[fresh])
    assert found["plain.npz", 200, "temperature"]["nll"] == pytest.approx(expected, rel=1e-5)
    assert found["plain.npz", 200, "sklearn-sigmoid"]["nll"] == pytest.approx(expected, abs=0.1)
    assert found["zeros.npz", 200, "temperature"]["nll"] is None
    assert found["zeros.npz", 200, "curve"]["nll"] < 2
    assert found["zeros.npz", 200, "sklearn-sigmoid"]["nll"] < 3
    assert "temperature refused zeros.npz" in capsys.readouterr().out
    assert (out / "figures" / "nll.png").exists()


def test_sets_are_compared_over_splits_of_the_same_rows(files, tmp_path, call):
    run = call(calibrators, files[0], "--methods", "temperature", "--splits", 8, "--out", tmp_path)
    ours, *peers = json.loads((tmp_path / "results.json").read_text())["sets"]
    assert (ours["method"], ours["fit_rows"], ours["splits"]) == ("tsmix", 200, 8)
    for row in (ours, *peers[:1]):
        assert row["coverage"] == pytest.approx(0.95, abs=0.025) and 1.5 < row["size"] < 3
    assert "Sets at 95%" in run.stdout


def test_two_classes_have_their_own_sizes(tmp_path, call):
    logits, labels = reference.predictions(0, rows=2400, classes=2)
    np.savez(tmp_path / "two.npz", logits=logits, labels=labels)
    run = call(calibrators, tmp_path / "two.npz", "--methods", "temperature", "--out", tmp_path)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(x["fit_rows"], x["n"]) for x in rows] == [(300, 1200), (1000, 1200), (1200, 1200)]
    assert "Brier score on fresh rows" in run.stdout


@pytest.mark.parametrize(("classes", "advised"), [(2, "quadratic-scaling"), (3, "sms")])
def test_probmetrics_gets_its_advised_method_and_no_zeros(classes, advised, monkeypatch):
    seen = {}

    class Peer:
        def __init__(self, method):
            seen["method"] = method

        def fit(self, probs, labels):
            seen["least"] = probs.min()

        def predict_proba(self, probs):
            return probs.round()

    module = types.SimpleNamespace(get_calibrator=Peer, __spec__="installed")
    for name in ("probmetrics", "probmetrics.calibrators"):
        monkeypatch.setitem(sys.modules, name, module)
    logits = np.where(np.eye(classes), 0, -np.inf)
    calibrated = contestants()["probmetrics-sms"](logits, np.arange(classes))(logits)
    assert seen == {"method": advised, "least": pytest.approx(1e-6, rel=1e-4)}
    assert np.isfinite(calibrated).all()


def test_the_floor_leaves_the_tails_of_other_rows():
    probs = np.array([[1, 1e-9, 0], [1, 1e-9, 1e-20]])
    np.testing.assert_allclose(floored(probs), [[1, 1e-6, 1e-6], probs[1]], rtol=1e-5)


def test_bad_input_stops_it_before_any_work(files, tmp_path, capsys):
    out = ["--out", str(tmp_path / "out")]
    assert calibrators.main([*files, "--methods", "platt", *out]) == 2
    assert calibrators.main([*files, "missing.csv", *out]) == 2
    errors = capsys.readouterr().err
    assert "not platt" in errors and "missing.csv" in errors and not (tmp_path / "out").exists()


def test_its_own_intervals_are_the_papers():
    data = intervals(4, seed=0)
    assert reference.accuracy(**data) == pytest.approx((1 + 0.25) / 2, abs=0.03)
