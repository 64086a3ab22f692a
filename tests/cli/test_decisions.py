import csv
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pytest import approx

import tsmix
from tests.support import reference
from tests.support.files import per_class, write
from tests.support.named import LABELS, LOGITS, NAMED, NAMES

ACTIONS = ["=call", "ask, a person"]
COSTS = f'truth,{ACTIONS[0]},"{ACTIONS[1]}"\n' + "".join(
    f"{x},{i},1.2\n" for i, x in enumerate(NAMES)
)
FIT = "fit", "named.csv", "--method", "temperature", "--out", "c.json"
RULES = "--coverage", 0.8, "--max-error", 0.3, "--costs", "costs.csv"


@pytest.fixture
def fitted(run):
    Path("costs.csv").write_text(COSTS)
    facts = run(*FIT, *RULES, "--json")
    return facts, tsmix.decide(tsmix.load_calibrator("c.json"), LOGITS)


def test_fit_says_what_each_rule_buys(run, fitted):
    rules, decided = fitted[0]["rules"], fitted[1]
    assert rules["sets"]["mean_size"] == approx(decided.sets.sum(1).mean(), abs=0.05)
    assert rules["sets"]["worst_coverage"] < 0.8 < rules["sets"]["coverage"] < 0.81
    assert rules["answers"]["share"] == approx(decided.answered.mean(), abs=0.03)
    paid = np.where(decided.action == 0, LABELS, 1.2)
    assert rules["costs"]["after"] == approx(paid.mean(), abs=0.04)
    text = run(*FIT, *RULES)
    for words in ("mean size", "worst class", "An empty set", "abstains", "cost a row", "assumes"):
        assert words in text


def read_csv(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert not any(x[key].startswith("=") for x in rows for key in ("tsmix_answer", "tsmix_action"))
    return [
        (
            json.loads(x["tsmix_set"]),
            x["tsmix_answer"].lstrip("'") or None,
            x["tsmix_action"].lstrip("'"),
        )
        for x in rows
    ]


def read_records(records):
    return [(x["tsmix_set"], x["tsmix_answer"], x["tsmix_action"]) for x in records]


def read_npz(path):
    with np.load(path) as file:
        sets = [np.compress(flags, NAMES).tolist() for flags in file["tsmix_set"]]
        answers = [answer or None for answer in file["tsmix_answer"]]
        return list(zip(sets, answers, file["tsmix_action"], strict=True))


READERS = {
    "csv": read_csv,
    "jsonl": lambda path: read_records(map(json.loads, path.read_text().splitlines())),
    "parquet": lambda path: read_records(pq.read_table(path).to_pylist()),
    "npz": read_npz,
}


@pytest.mark.parametrize("suffix", READERS)
def test_apply_adds_a_column_for_each_rule_and_its_output_can_be_read(run, fitted, suffix):
    path, out, (facts, decided) = Path(f"in.{suffix}"), Path(f"out.{suffix}"), fitted
    write(path, NAMED)
    assert "It added tsmix_set, tsmix_answer" in run("apply", "c.json", path, "--out", out)
    assert READERS[suffix](out) == [
        (np.compress(flags, NAMES).tolist(), NAMES[top] if answered else None, ACTIONS[action])
        for top, flags, answered, action in zip(*vars(decided).values(), strict=True)
    ]
    assert run("evaluate", out, "--json")["nll"] == approx(facts["nll"], rel=1e-5)
    assert "calibrated already" in run("apply", "c.json", out, "--out", path, code=2)


def test_a_csv_keeps_its_titles_its_line_ends_and_its_order_of_classes(run, fitted):
    header = ";".join(f"logit_{name}" for name in NAMES[::-1])
    Path("x.csv").write_bytes(
        f"# Run 3\r\n{header};note\r\n0,5;0;0;30\r\n{header};note\r\n".encode()
    )
    run("apply", "c.json", "x.csv", "--out", "y.csv")
    title, first, row, again, end = Path("y.csv").read_bytes().decode().split("\r\n")
    assert (title, end) == ("# Run 3", "")
    assert first == again == f"{header};note;tsmix_set;tsmix_answer;tsmix_action"
    assert row.split(";")[4:] == ["", '"[""<b>""]"', "<b>", "'=call"]


def test_a_file_with_no_room_for_decisions_is_refused(run, fitted):
    np.save("logits.npy", LOGITS)
    assert "need named columns" in run("apply", "c.json", "logits.npy", "--out", "o.npy", code=2)


def test_two_classes_get_their_threshold_from_the_costs(run):
    logits, labels = reference.predictions(0, rows=600, classes=2)
    names = ["ok", "fraud"]
    write(Path("x.csv"), per_class("logit_", logits, names) | {"label": np.take(names, labels)})
    Path("costs.csv").write_text(",pay,block\nfraud,19,0\nok,0,1\n")
    command = "fit", "x.csv", "--costs", "costs.csv", "--out", "c.json"
    assert "class fraud: 'pay' up to 0.05, and 'block' above that" in run(*command)
    costs = run(*command, "--json")["rules"]["costs"]
    assert costs["thresholds"] == {"pay": 0, "block": approx(0.05)}
    blocked = reference.softmax(logits)[:, 1] > 0.05
    assert costs["before"] == approx(np.mean(np.where(blocked, 1 - labels, 19 * labels)))
    assert costs["after"] < costs["before"]


def test_refusals_name_the_flag(run):
    assert "--coverage 0.9999 needs at least 14,999 rows" in run(*FIT, "--coverage", 0.9999, code=2)
    assert "--per-class needs --coverage" in run(*FIT, "--per-class", code=2)
    Path("costs.csv").write_text("truth,a,b\ncat,0,1\ndog,1,0\n")
    assert "--costs lacks the class '<b>'" in run(*FIT, "--costs", "costs.csv", code=2)
    assert not Path("c.json").exists()


@pytest.mark.parametrize(
    "content",
    [
        b",pay,ask me\nok,0,0.5\nfraud,20,0.5\n",
        "\ufefftruth;pay;ask me;\r\nok;0;0,5;\r\n\r\nfraud; 20 ;0,5;\r\n;;;\r\n".encode(),
        "truth\tpay\task me\nok\t0\t0.5\nfraud\t20\t0.5".encode("utf-16"),
        b"sep=,\nOur costs,,\n,,\ntruth,pay,ask me\nok,0,0.5\nfraud,20,0.5\n",
        b"pay,ask me,True class,Notes\n0,0.5,ok,\n20,0.5,fraud,12 cases\n",
        b"action,truth,cost\npay,ok,0\nask me,ok,0.5\npay,fraud,20\nask me,fraud,0.5\n",
        b"# in euros\naction,ok,fraud\npay,0,20\nask me,.5,.5\n",
        b"truth,action,cost\nok,pay,0\nok,ask me,0.5\nfraud,pay,20\nfraud,ask me,0.5\n",
    ],
)
def test_costs_as_people_save_them(content, tmp_path):
    (tmp_path / "costs.csv").write_bytes(content)
    expected = {"ok": {"pay": 0, "ask me": 0.5}, "fraud": {"pay": 20, "ask me": 0.5}}
    assert tsmix.read_costs(tmp_path / "costs.csv") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs a header"),
        ("t,a,b\nx,0,\ny,1,0\n", "'b' for 'x' must be a plain number"),
        ("t,a,b\nx,0,$5\ny,1,0\n", "must be a plain number"),
        ('t,a,b\nx,0,"1,000"\ny,1,0\n', "decimal or thousands"),
        ("t,a,b\nx,0,1\nx,1,0\n", "two costs of 'a' for 'x'"),
        ("t,a,b\nx,0,1\ny,1\n", "has 2 cells"),
        ("t,a,b,c\n0,0,$5,1\n1,1,$5,0\n", "'b' for '0' must be a plain number"),
    ],
)
def test_bad_costs(content, message, tmp_path):
    (tmp_path / "costs.csv").write_text(content)
    with pytest.raises(ValueError, match=f"costs.csv: .*{message}"):
        tsmix.read_costs(tmp_path / "costs.csv")
