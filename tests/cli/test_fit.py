import csv
from pathlib import Path

import numpy as np
import pytest

import tsmix
from tests.support import reference
from tests.support.files import per_class, read, write
from tests.support.named import LABELS, LOGITS, NAMED, NAMES

PLAIN = "--method", "temperature"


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
    assert run("fit", "x.csv", *PLAIN, "--out", "c.json", "--json")["status"] == status
    assert words in run("fit", "x.csv", *PLAIN, "--out", "c.json")


def test_a_clip_is_stored_and_applied_by_the_command_and_by_the_library(run):
    Path("x.csv").write_text("p_0,p_1,p_2,label\n" + "1,0,0,0\n0,.8,.2,1\n" * 9 + "1,0,0,2\n")
    fit = run("fit", "x.csv", *PLAIN, "--out", "c.json", "--clip", "0.01", "--json")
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
    fit = run("fit", "x.csv", "--out", "c.json", "--json")
    assert fit["before"]["nll"] is None and fit["nll"] < 1
    assert fit["blend"] == tsmix.load_calibrator("c.json").blend
    assert f"% {next(iter(fit['blend']))}" in run("fit", "x.csv", "--out", "c.json")
    found = run("diagnose", "x.csv", "--json", "--html", "r.html")
    assert found["verdict"] == "needs_richer_calibrator"


def test_a_weight_column_counts(run):
    Path("x.csv").write_text("logit,label,weight\n4,1,3\n4,0,1\n")
    assert run("fit", "x.csv", *PLAIN, "--out", "c.json", "--json")["temperature"] == pytest.approx(
        4 / np.log(3)
    )


def test_the_default_mends_a_model_of_downsampled_negatives_and_harm_is_said_first(run):
    random = np.random.default_rng(0)
    odds = random.normal(-2.7, 0.8, 4000)
    labels = random.logistic(size=4000) < odds
    write(Path("x.csv"), {"logit": odds + 2.2, "label": labels})
    fit = run("fit", "x.csv", "--out", "c.json", "--json")
    assert fit["method"] == "auto" and not fit["held_out"]["worse"]
    assert fit["event"]["mean_forecast"] == pytest.approx(labels.mean(), rel=0.02)

    write(Path("x.csv"), {"logit": odds[:300], "label": labels[:300]})
    text = run("fit", "x.csv", "--out", "c.json", "--method", "histogram", "--bins", 10_000)
    assert text.startswith("This calibrator makes held-out rows worse")


def test_a_class_without_a_row_is_named(run):
    write(Path("x.csv"), {name: np.asarray(x)[LABELS != 2] for name, x in NAMED.items()})
    assert run("fit", "x.csv", "--out", "c.json", "--json")["unseen"] == [NAMES[2]]
    assert NAMES[2] in run("fit", "x.csv", "--out", "c.json")


def test_a_true_class_masked_with_a_huge_logit_has_probability_0(run):
    logits = LOGITS.copy()
    logits[7, LABELS[7]] = -1e4
    write(Path("x.npz"), {"logits": logits, "labels": LABELS})
    for command in (["evaluate"], ["fit", *PLAIN, "--out", "c.json"]):
        assert "row 8 (index 7) gives its true class probability 0" in run(
            *command, "x.npz", code=2
        )
    assert run("fit", *PLAIN, "--out", "c.json", "x.npz", "--clip", "--json")["temperature"] < 3


def test_probabilities_under_the_name_of_logits_are_refused_unless_asked_for(run):
    write(Path("x.npz"), {"logits": reference.softmax(LOGITS), "labels": LABELS})
    run("fit", "named.csv", "--out", "c.json")
    for command in (
        ["evaluate"],
        ["diagnose"],
        ["compare", "x.npz"],
        ["fit", "--out", "d.json"],
        ["apply", "--out", "out.npz", "c.json"],
    ):
        assert "--kind probs" in run(*command, "x.npz", code=2)
        run(*command, "x.npz", "--kind", "logits")
