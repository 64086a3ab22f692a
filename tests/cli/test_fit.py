import csv
from pathlib import Path

import numpy as np
import pytest

import tsmix
from tests.support import reference
from tests.support.files import per_class, read, write
from tests.support.named import LOGITS, NAMED, NAMES


@pytest.mark.parametrize("method", tsmix.CALIBRATORS)
def test_apply_finds_the_classes_by_name_and_agrees_with_fit(run, method):
    fit = run("fit", "named.csv", "--out", "c.json", "--method", method, "--json")
    write(Path("reversed.csv"), dict(reversed(NAMED.items())))
    applied = run("apply", "c.json", "reversed.csv", "--out", "out.csv", "--json")
    assert (
        applied["nll"] == pytest.approx(fit["nll"], rel=1e-5) and fit["nll"] < fit["before"]["nll"]
    )
    out = read("out.csv")
    assert reference.nll(out.scores, out.labels) == pytest.approx(fit["nll"], rel=1e-5)
    assert tsmix.load_calibrator("c.json").method == method
    with Path("out.csv").open() as file:
        assert {row["label"] for row in csv.DictReader(file)} == set(NAMES)


@pytest.mark.parametrize(
    ("rows", "status", "words"),
    [("2,1\n-2,0", "at_zero", "Every calibration row"), ("2,0\n-2,1", "at_infinity", "uniform")],
)
def test_a_limit_case_is_explained(run, rows, status, words):
    Path("x.csv").write_text("logit,label\n" + rows)
    assert run("fit", "x.csv", "--out", "c.json", "--json")["status"] == status
    assert words in run("fit", "x.csv", "--out", "c.json")


def test_a_clip_is_stored_and_applied_by_the_command_and_by_the_library(run):
    Path("x.csv").write_text("p_0,p_1,p_2,label\n" + "1,0,0,0\n0,.8,.2,1\n" * 9 + "1,0,0,2\n")
    fit = run("fit", "x.csv", "--out", "c.json", "--clip", "0.01", "--json")
    for again in ([], ["--clip", "0.01"]):
        applied = run("apply", "c.json", "x.csv", "--out", "out.csv", "--json", *again)
        assert applied["nll"] == pytest.approx(fit["nll"], rel=1e-5)
    logits = tsmix.apply_calibrator(tsmix.load_calibrator("c.json"), [0, -np.inf, -np.inf])
    expected = reference.softmax(np.log([1, 0.01, 0.01]) / fit["temperature"])
    np.testing.assert_allclose(
        [reference.softmax(logits), read("out.csv").scores[0]], [expected] * 2, 1e-5
    )


def test_zeros_need_no_clip_with_a_richer_method_and_auto_says_what_it_chose(run):
    logits = np.where(np.arange(len(LOGITS))[:, None] + [0, 99, 99, 99] < 40, -np.inf, LOGITS)
    write(Path("x.csv"), NAMED | per_class("logit_", logits, NAMES))
    fit = run("fit", "x.csv", "--out", "c.json", "--method", "auto", "--json")
    assert fit["before"]["nll"] is None and fit["nll"] < 1
    assert fit["blend"] == tsmix.load_calibrator("c.json").blend
    assert f"% {next(iter(fit['blend']))}" in run(
        "fit", "x.csv", "--out", "c.json", "--method", "auto"
    )
    found = run("diagnose", "x.csv", "--json", "--html", "r.html")
    assert found["verdict"] == "needs_richer_calibrator"


def test_a_weight_column_counts(run):
    Path("x.csv").write_text("logit,label,weight\n4,1,3\n4,0,1\n")
    assert run("fit", "x.csv", "--out", "c.json", "--json")["temperature"] == pytest.approx(
        4 / np.log(3)
    )
