import csv
from pathlib import Path

import pytest

import tsmix
from tests.support import reference
from tests.support.files import read, write
from tests.support.named import NAMED, NAMES
from tsmix._src.calibrators.calibrator import METHODS
from tsmix._src.cli import main as cli


@pytest.mark.parametrize("method", cli.METHODS)
def test_apply_finds_the_classes_by_name_and_agrees_with_fit(run, method):
    assert cli.METHODS == METHODS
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
