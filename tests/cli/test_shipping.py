"""Events, several labels, groups and limits, on the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scipy import special

import tsmix
from tests.support.files import per_class, write
from tests.support.models import ROWS, rare_event, tags
from tests.support.named import LABELS, LOGITS, NAMED, NAMES
from tsmix._src.cli.main import main


def test_two_classes_always_show_the_event(run):
    logits, labels = rare_event(0)
    probs = special.softmax(np.float64(logits), axis=1)
    names = np.take(["ok", "fraud"], labels)
    write(Path("x.csv"), {"prob_fraud": probs[:, 1], "prob_ok": probs[:, 0], "label": names})
    assert run("evaluate", "x.csv", "--json")["event"]["class"] == "ok"
    found = run("evaluate", "x.csv", "--positive-class", "fraud", "--json")
    assert found["event"]["rate"] == approx(labels.mean()) and found["ece"] != found["event"]["ece"]
    assert f"{probs[:, 1].mean():.4f}" in run("evaluate", "x.csv", "--positive-class", "fraud")
    flags = "--positive-class", "fraud", "--mode", "positive_class", "--out", "c.json", "--json"
    assert run("fit", "x.csv", *flags)["before"]["ece"] == approx(found["event"]["ece"])
    assert "'theft'" in run("evaluate", "x.csv", "--positive-class", "theft", code=2)


def test_several_labels_go_through_every_command(run):
    log_odds, outcomes, _ = tags(0, slopes=0.4)
    probs, names = special.expit(np.float64(log_odds)), list("uvwxyz")
    write(Path("x.csv"), per_class("prob_", probs, names) | per_class("label_", outcomes, names))
    assert "--multilabel" in run("evaluate", "x.csv", code=2)
    expected = tsmix.audit(log_odds, outcomes, multilabel=True)
    found = run("evaluate", "x.csv", "--multilabel", "--json")
    assert list(found["labels"]) == names and found["nll"] == approx(expected["nll"], rel=1e-5)
    verdict = run("diagnose", "x.csv", "--multilabel", "--html", "r.html", "--json")["verdict"]
    assert verdict == "temperature_suffices"

    fitted = run(
        "fit", "x.csv", "--multilabel", "--method", "temperature", "--out", "c.json", "--json"
    )
    assert fitted["temperature"] == approx(2.5, rel=0.1)
    write(Path("new.csv"), per_class("prob_", probs[:, ::-1], names[::-1]))
    run("apply", "c.json", "new.csv", "--out", "out.csv")
    written = np.loadtxt("out.csv", delimiter=",", skiprows=1)[:, ::-1]
    assert written == approx(special.expit(log_odds / fitted["temperature"]), abs=1e-5)

    run("fit", "named.csv", "--out", "classes.json")
    refusal = run("apply", "classes.json", "x.csv", "--multilabel", "--out", "o.csv", code=2)
    assert "without --multilabel" in refusal


def test_a_limit_exits_1_and_names_the_figure_and_the_group(run, capsys):
    groups = np.take(["007", "[red]=1+1"], np.arange(ROWS) % 2)
    logits = np.where(groups[:, None] == "007", LOGITS / 2, LOGITS * 2)
    write(Path("x.csv"), NAMED | per_class("logit_", logits, NAMES) | {"site": groups})
    assert "Every limit is met" in run("evaluate", "x.csv", "--fail-above", "ece=0.25", "nll=9")
    assert main(["evaluate", "x.csv", "--by", "site", "--fail-above", "ece=0.25", "--json"]) == 1
    out, err = capsys.readouterr()
    found = json.loads(out)["groups"]
    assert list(found) == ["[red]=1+1", "007"] and err.count("\n") == 1
    assert "ece is" in err and "'[red]=1+1'" in err
    assert found["007"]["accuracy"] == approx(np.mean((logits.argmax(1) == LABELS)[::2]))
    assert "[red]=1+1 750" in run("evaluate", "x.csv", "--by", "site")


def test_a_bad_limit_or_column_is_exit_2(run):
    assert "--fail-above takes" in run("evaluate", "named.csv", "--fail-above", "eec=1", code=2)
    assert "'place'" in run("evaluate", "named.csv", "--by", "place", code=2)
    with pytest.raises(SystemExit, match="2"):
        main(["evaluate", "named.csv", "--fail-above", "ece"])


def test_no_limit_is_met_by_the_few_rows_that_are_left(run):
    def gate(left, gap, *flags):
        labels = [*LABELS[:left], *[gap] * (ROWS - left)]
        write(Path("x.csv"), {"logits": LOGITS, "label": labels})
        return "evaluate", "x.csv", "--fail-above", "nll=9", *flags

    assert "the 5 rows that are left of 1,500" in run(*gate(5, "", "--drop-missing"), code=2)
    assert "700 rows" in run(*gate(700, "", "--drop-missing"), code=2)
    assert "5 rows" in run(*gate(5, -100, "--ignore-label=-100"), code=2)
    assert "Every limit is met" in run(*gate(800, "", "--drop-missing"))
    assert "Every limit is met" in run(*gate(200, -100, "--ignore-label=-100"))


def test_copies_of_a_case_add_no_certainty_and_counts_do(run, capsys):
    def width(columns, *flags):
        write(Path("x.csv"), columns)
        write(Path("y.csv"), columns | {"logits": columns["logits"] / 2})
        assert main(["compare", "x.csv", "y.csv", "--method", "temperature", "--json", *flags]) == 0
        gap = json.loads(capsys.readouterr().out)["raw"]["nll"]
        gain = run("diagnose", "x.csv", "--json", *flags)["candidates"]["raw"]["gain"]
        low, high = run("evaluate", "x.csv", "--json", *flags)["intervals"]["nll"]
        return np.array([high - low, gap["high"] - gap["low"], gain["high"] - gain["low"]])

    once = {"logits": LOGITS[:400], "label": LABELS[:400], "patient_id": np.arange(400)}
    copies, alone = {name: x.repeat(4, axis=0) for name, x in once.items()}, width(once)
    assert width(copies) == approx(alone, rel=0.15)
    assert width(copies, "--case-column", "none") == approx(alone / 2, rel=0.15)
    assert width(once | {"weight": [4] * 400}) == approx(alone, rel=0.15)
    assert width(once | {"weight": [4] * 400}, "--counts") == approx(alone / 2, rel=0.15)
