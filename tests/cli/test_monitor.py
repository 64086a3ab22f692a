import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import tsmix
from tests.analysis.monitor_simulation import draw
from tests.support import reference
from tests.support.files import write
from tsmix._src.cli.main import main

FIXTURES = Path(__file__).parents[1] / "fixtures"


def save(name, seed, rate, labelled=1, **change):
    logits, labels = draw(np.random.default_rng(seed), 3000, np.array([1 - rate, rate]), **change)
    names = np.where(np.arange(3000) < 3000 * labelled, np.take(["ok", "<b>"], labels), "")
    columns = {"prob": reference.softmax(logits)[:, 1], "month": np.repeat(["$a", "$b$"], 1500)}
    write(Path(name), columns | ({"label": names} if labelled else {}))
    return labels


@pytest.fixture
def monitor(run, capsys):
    save("fit.csv", 0, 0.1)
    run("fit", "fit.csv", "--positive-class", "<b>", "--coverage", 0.9, "--out", "c.json")

    def call(*arguments, code, calibrator="c.json"):
        assert main(["monitor", calibrator, *arguments]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else " ".join((out + err).split())

    return call


def test_each_verdict_has_its_exit_code_and_only_moved_rates_are_adapted_to(monitor):
    save("same.csv", 1, 0.1, labelled=0)
    text = monitor("same.csv", "--out", "new.json", code=0)
    assert "Verdict: unchanged" in text and "no method can see a change in the truth" in text
    save("flat.csv", 1, 0.1, labelled=0, scale=0.5)
    assert "Label about" in monitor("flat.csv", "--out", "new.json", code=1)
    assert not Path("new.json").exists()
    save("more.csv", 1, 0.35, labelled=0)
    text = monitor("more.csv", "--out", "new.json", code=1)
    assert "Verdict: rates_moved" in text and "sets and the abstention are dropped" in text
    assert "unchanged" in monitor("more.csv", code=0, calibrator="new.json")


def test_periods_with_some_labels_and_the_page(monitor):
    labels = save("new.csv", 1, 0.35, labelled=0.1)
    found = monitor("new.csv", "--by", "month", "--html", "page.html", "--json", code=1)
    first, second = found["groups"].values()
    assert first["actual"]["rates"]["<b>"] == approx(labels[:300].mean()) and not second["actual"]
    assert (found["n"], second["n"], found["actual"]["n"]) == (3000, 1500, 300)
    page = Path("page.html").read_text("utf-8")
    assert "data:image/svg+xml" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert "Real rate" in monitor("new.csv", "--by", "month", code=1)
    assert "one period" in monitor("new.csv", "--by", "month", "--out", "new.json", code=2)


def test_an_older_calibrator_still_applies_but_is_to_be_fitted_again(run):
    shutil.copy(FIXTURES / "calibrators-format-2" / "curve.json", "old.json")
    write(Path("x.npz"), {"logits": reference.predictions(0)[0]})
    run("apply", "old.json", "x.npz", "--out", "y.npz")
    assert "fit it again" in run("monitor", "old.json", "x.npz", code=2)


def test_fit_takes_the_real_rates(run):
    save("half.csv", 0, 0.5)
    facts = run(
        "fit", "half.csv", "--positive-class=<b>", "--rates=<b>=0.01", "--out=c.json", "--json"
    )
    assert facts["event"]["mean_forecast"] == approx(0.01, rel=0.1)
    assert tsmix.load_calibrator("c.json").summary.current == approx([0.99, 0.01])
