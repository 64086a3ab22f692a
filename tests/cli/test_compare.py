import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import reference
from tests.support.files import per_class, write
from tests.support.named import IDS, LABELS, LOGITS, NAMED, NAMES
from tsmix._src.cli.main import main

ORDER = np.random.default_rng(0).permutation(len(IDS))
OTHER = (
    {"id": IDS} | per_class("logit_", LOGITS[:, ::-1] / 2, NAMES[::-1]) | {"label": NAMED["label"]}
)


def other(rows=ORDER, without=(), **changes):
    columns = {x: np.asarray(v)[rows] for x, v in (OTHER | changes).items() if x not in without}
    write(Path("other.csv"), columns)
    return ["compare", "named.csv", "other.csv", "--method", "temperature"]


def test_rows_are_matched_by_id_and_classes_by_name(run, capsys):
    assert main([*other(), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    gap = reference.nll(LOGITS / 2, LABELS) - reference.nll(LOGITS, LABELS)
    assert found["raw"]["nll"]["estimate"] == pytest.approx(gap) and found["matched_by"] == "id"
    assert found["calibrated"]["nll"]["estimate"] == pytest.approx(0, abs=1e-5)
    assert run(*other()).startswith("As they are, other.csv is better")
    assert "1,400 rows by id" in run(*other(ORDER[:1400]), "--drop-missing")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"label": np.where(np.arange(len(IDS)) == 7, NAMES[LABELS[7] - 1], NAMED["label"])},
            "'00007'",
        ),
        ({"without": ["id"]}, "disagree on the labels"),
        ({"without": ["id"], "rows": np.arange(1400)}, "has 1,400"),
        ({"rows": ORDER[:1400]}, "--drop-missing"),
        ({"rows": np.r_[ORDER, 5]}, "'00005' is repeated"),
        ({"weight": 1 + LABELS}, "disagree on the weights"),
    ],
)
def test_files_that_are_not_of_the_same_examples_are_refused(run, change, cause):
    assert cause in run(*other(**change), code=2)


def test_top_label_rows_are_compared_as_they_are(run):
    guesses = LOGITS.argmax(1)
    for name, guess in (("a.csv", guesses), ("b.csv", np.where(LABELS == 0, 0, guesses))):
        write(Path(name), {"confidence": np.full(len(guess), 0.7), "pred": guess, "label": LABELS})
    assert "b.csv is better" in run("compare", "a.csv", "b.csv")
