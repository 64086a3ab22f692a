import csv
import dataclasses
import gzip
import json
import re
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.files import per_class, read, write
from tests.support.named import IDS, LABELS, LOGITS, NAMED
from tsmix._src.files.text_formats import DelimitedTable


def halving(num_classes=2, **more):
    """Saves a temperature of 2, which takes the probabilities 0.9 and 0.1 to 0.75 and 0.25."""
    saved = {"format": 1, "method": "temperature", "num_classes": num_classes, "temperature": 2}
    Path("c.json").write_text(
        json.dumps(saved | {"status": "converged", "dtype": "float32"} | more)
    )


@pytest.fixture
def applied(run):
    def call(text, *flags, **calibrator):
        halving(**calibrator)
        Path("in").write_bytes(text.encode())
        run("apply", "c.json", "in", "--out", "out", *flags)
        return Path("out").read_bytes().decode()

    return call


@pytest.mark.parametrize("suffix", ["npz", "csv", "tsv", "jsonl", "parquet", "csv.gz", "npz.gz"])
@pytest.mark.parametrize("layout", ["wide logits", "listed probs"])
def test_apply_keeps_the_format_and_the_other_columns(run, suffix, layout):
    fit = run("fit", "named.csv", "--method", "temperature", "--out", "c.json", "--json")
    assert fit["status"] == "converged"
    assert fit["temperature"] == pytest.approx(reference.temperature(LOGITS, LABELS), rel=1e-5)
    scores = (
        per_class("logit_", LOGITS) if "wide" in layout else {"probs": reference.softmax(LOGITS)}
    )
    source = write(Path(f"in.{suffix.removesuffix('.gz')}"), {"id": IDS} | scores)
    assert run("apply", "c.json", source, "--out", f"out.{suffix}", "--json")["n"] == len(IDS)

    np.save("labels.npy", LABELS)
    found, expected = read(f"out.{suffix}", labels="labels.npy"), LOGITS / fit["temperature"]
    assert_allclose(
        found.scores, expected if "wide" in layout else reference.softmax(expected), 1e-9
    )
    with (gzip.open if "gz" in suffix else open)(f"out.{suffix}", "rb") as file:
        if "npz" in suffix or "parquet" in suffix:
            ids = np.load(file)["id"] if "npz" in suffix else pq.read_table(file)["id"]
        else:
            ids = re.findall(r'(?m)^(?:{"id": ")?(\d{5})', file.read().decode())
    assert_array_equal(ids, IDS)


def test_apply_keeps_a_spreadsheets_dialect_and_one_score(run):
    halving()
    Path("in.csv").write_bytes(
        'Name;Logit;y\r\n"é;\r";-3,0;?\r\nx;;1\r\n@a;1,5;\r\n'.encode("utf-16")
    )
    assert "missing cell: 1 row" in run(
        "apply", "c.json", "in.csv", "--out", "out.csv", "--drop-missing"
    )
    assert (
        Path("out.csv").read_bytes().decode("utf-16")
        == 'Name;Logit;y\r\n"é;\r";-1,5;?\r\n@a;0,75;\r\n'
    )
    assert "4 classes, where 2" in run("apply", "c.json", "named.csv", "--out", "x.csv", code=2)


def test_no_output_replaces_an_input_and_a_failed_write_keeps_the_old_file(run, monkeypatch):
    run("fit", "named.csv", "--out", "c.json")
    Path("link.csv").symlink_to("named.csv")
    Path("old.csv").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}

    def fail(self, file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(DelimitedTable, "rewrite", fail)
    apply = "apply", "c.json", "named.csv", "--out"
    for arguments, message in [
        (("fit", "named.csv", "--out", "./named.csv"), "also an input"),
        (("diagnose", "named.csv", "--html", "link.csv"), "also an input"),
        ((*apply, "c.json"), "also an input"),
        ((*apply, "."), "ordinary file"),
        ((*apply, "no/x.csv"), "does not exist"),
        ((*apply, "x.npz"), "the output is CSV"),
        ((*apply, "old.csv"), "old.csv: No space left"),
        (("evaluate", "absent.csv"), "absent.csv: No such file"),
    ]:
        assert message in run(*arguments, code=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_output_replaces_only_its_own_kind(run):
    for name in ("b.csv", "b.json", "b.html", "b.onnx"):
        Path(name).write_text('{"logit": 1.5, "label": 0, "method": "a"}\n')
    Path("empty").touch()
    for _ in range(2):
        run("fit", "named.csv", "--method", "temperature", "--out", "empty")
        run("diagnose", "named.csv", "--html", "r.html")
        run("apply", "empty", "named.csv", "--out", "out.csv")
    shutil.copy("empty", "c.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, message in [
        (("fit", "named.csv", "--out", "b.csv"), "is not a calibrator"),
        (("fit", "named.csv", "--out", "b.json"), "is not a calibrator"),
        (("fit", "named.csv", "--out", "r.html"), "is an HTML page"),
        (("diagnose", "named.csv", "--html", "b.html"), "is not an HTML page"),
        (("diagnose", "named.csv", "--html", "c.json"), "is a calibrator"),
        (("export", "c.json", "--out", "b.onnx"), "is not a calibrator in ONNX"),
        (("apply", "c.json", "named.csv", "--out", "empty"), "is a calibrator"),
    ]:
        assert message in run(*arguments, code=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_calibrator_from_python_is_matched_by_name_or_refused(run):
    rows = tsmix.load_predictions("named.csv")
    write(Path("reversed.csv"), dict(reversed(NAMED.items())))
    apply = "apply", "c.json", "reversed.csv", "--out", "out.csv"
    calibrator = tsmix.fit_calibrator(
        rows["logits"], rows["labels"], method="vector", classes=rows["classes"]
    )
    tsmix.save_calibrator("c.json", calibrator)
    run(*apply)
    expected = tsmix.apply_calibrator(calibrator, LOGITS)
    assert_allclose(read("out.csv").scores[:, ::-1], expected, atol=1e-4)
    tsmix.save_calibrator("c.json", dataclasses.replace(calibrator, classes=None))
    assert "would be a guess" in run(*apply, code=2)
    run(*apply, "--classes", "3", "2", "1", "0")
    assert_allclose(read("out.csv").scores[:, ::-1], expected, atol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        'Run 7\n\n"id","logit","note"\n"007",<3.0|1.5>,"=1+1"\n# done\n\n8,"<-1|-0.5>",-x\n',
        'text\tlogit\n"open\t<3|1.5>\n#tag\t<1|0.5>\n"so" she said\t<5|2.5>\n@a"\t<0|0.0>',
        'logit,text,x\r\n<3|1.5>,"a,\n""b""",1.10\r\n<1|0.5>, padded ,1E5\r\n<5|2.5>\r\n',
        'text,logits\n#a,"<[4, 2]|[2.0, 1.0]>"\n+b,"<[np.float32(1.0), 0]|[0.5, 0.0]>"\n',
        "# logit n\n  <3|1.5>   1\n <-1|-0.5>  22\n",
        '{"x": 0.10000000000000000001, "logit": <3|1.5>, "y": {"z": [1.10, 1e400]}, "t": "é"}\n'
        '{"id": 123456789012345678901234567890, "logit": <1|0.5>, "t": "\\ud83d", "n": null}\n',
    ],
)
def test_apply_changes_the_scores_and_no_other_character(applied, text):
    before, after = (re.sub(r"<(.*?)\|(.*?)>", side, text) for side in (r"\1", r"\2"))
    assert applied(before) == after


def test_apply_keeps_a_json_array(applied):
    text = '[\n {"logit": 3, "price": 1.10},\n {"logit": -1, "price": 1e-400}\n]'
    assert json.loads(applied(text), parse_float=Decimal) == [
        {"logit": 1.5, "price": Decimal("1.10")},
        {"logit": -0.5, "price": Decimal("1e-400")},
    ]


@pytest.mark.parametrize(
    ("name", "old", "new", "flags"),
    [
        ("prob", 0.9, 0.75, []),
        (".pred_no", 0.9, 0.75, []),
        ("log_prob", np.log(0.1), np.log(0.25), []),
        ("score", 90, 75, ["--kind", "percent"]),
        ("prob", 0, 0, []),
    ],
)
def test_apply_writes_the_kind_that_it_read(applied, name, old, new, flags):
    out = applied(f"{name},truth\n{old},yes\n{old},no\n", *flags, classes=["no", "yes"])
    assert [float(row[name]) for row in csv.DictReader(out.split())] == pytest.approx([new] * 2)


def test_apply_leaves_each_score_beside_its_ranked_class(applied):
    def ranked(high, low):
        return [
            {"out": [{"label": a, "score": high}, {"label": b, "score": low}]}
            for a, b in ("ab", "ba")
        ]

    out = applied(json.dumps(ranked(0.9, 0.1)), classes=["b", "a"])
    assert json.loads(out) == ranked(pytest.approx(0.75), pytest.approx(0.25))


def test_ranks_that_a_calibrator_overturns_are_sorted_again(run):
    ranks, falling = np.argsort(-LOGITS), -np.sort(-LOGITS)
    columns = per_class("index_", ranks) | per_class("logit_", falling) | {"label": LABELS}
    write(Path("in.csv"), columns)
    fit = run("fit", "in.csv", "--method", "vector", "--out", "c.json", "--json")
    printed = run("apply", "c.json", "in.csv", "--out", "out.csv")
    out = read("out.csv")
    assert reference.nll(out.scores, LABELS) == pytest.approx(fit["nll"], rel=1e-5)
    tops = np.loadtxt("out.csv", int, delimiter=",", skiprows=1, usecols=0)
    assert (tops == out.scores.argmax(1)).all() and (tops != ranks[:, 0]).any()
    assert "new values in 'index_0' to 'logit_3'" in printed


def test_apply_keeps_parquet_types_and_array_shapes(run):
    halving()
    table = pa.table(
        {
            "at": pa.array([1, 2, 3], pa.timestamp("ns", "UTC")),
            "text": pa.array(["=a", None, "c"], pa.string_view()),
            "price": [Decimal("1.10")] * 3,
            "probability": [{"type": 1, "values": x} for x in ([0.9, 0.1], None, [0.5, 0.5])],
        },
        metadata={"origin": "test"},
    )
    pq.write_table(table, "in.parquet")
    result = run(
        "apply", "c.json", "in.parquet", "--out", "out.parquet", "--drop-missing", "--json"
    )
    old, new = pq.read_table("in.parquet"), pq.read_table("out.parquet")
    assert result["dropped"] == 1 and new.schema.equals(old.schema, check_metadata=True)
    assert new.select(range(3)).equals(pa.concat_tables([old[:1], old[2:]]).select(range(3)))
    assert_allclose([x["values"] for x in new[3].to_pylist()], [[0.75, 0.25], [0.5, 0.5]])

    logits, labels = np.arange(24, dtype=np.float32).reshape(3, 4, 2), np.full((3, 4), -100)
    np.savez("in.npz", logits=logits, labels=labels)
    run("apply", "c.json", "in.npz", "--out", "out.npz", "--ignore-label=-100")
    assert_array_equal(np.load("out.npz")["logits"], logits / 2, strict=True)
    assert_array_equal(np.load("out.npz")["labels"], labels, strict=True)
