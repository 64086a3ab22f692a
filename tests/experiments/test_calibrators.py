import json

import numpy as np
import pytest

from experiments import calibrators
from experiments._calibrators.own_models import intervals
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
    assert calibrators.main([*files, "--out", str(out), "--methods", *methods]) == 0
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
    assert "temperature refused zeros.npz" in capsys.readouterr().out
    assert (out / "figures" / "nll.png").exists()


def test_bad_input_stops_it_before_any_work(files, tmp_path, capsys):
    out = ["--out", str(tmp_path / "out")]
    assert calibrators.main([*files, "--methods", "platt", *out]) == 2
    assert calibrators.main([*files, "missing.csv", *out]) == 2
    errors = capsys.readouterr().err
    assert "not platt" in errors and "missing.csv" in errors and not (tmp_path / "out").exists()


def test_its_own_intervals_are_the_papers():
    data = intervals(4, seed=0)
    assert reference.accuracy(**data) == pytest.approx((1 + 0.25) / 2, abs=0.03)
