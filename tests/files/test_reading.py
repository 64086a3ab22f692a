"""Every way of writing the same predictions gives the same arrays, and every fault is named."""

import csv
import gzip
import io
import pickle
import re
import zipfile

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import reference
from tests.support.files import encode, load, per_class, read
from tsmix._src.files import table, text_formats

RANDOM = np.random.default_rng(0)
LOGITS, LABELS = RANDOM.normal(size=(250, 12)).round(4), RANDOM.integers(12, size=250)
PROBS = reference.softmax(LOGITS)
NAMES = ["cat", "red fox", "None", "<b>", "$x$", "[red]", "=1+1", "é", "a,b", 'q"', "#1", "yak"]
COLUMNS = per_class("logit_", LOGITS) | {"label": LABELS}
CLEAN = encode("csv", COLUMNS).decode()
FORMATS = ["npz", "csv", "tsv", "jsonl", "json", "parquet"]


def assert_clean(found):
    assert found.kind == "logits"
    assert_array_equal(found.scores, LOGITS)
    assert_array_equal(found.labels, LABELS)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "columns",
    [
        COLUMNS,
        {"id": np.arange(250), "y_true": LABELS * 1.0, "logits": LOGITS, "pred": LOGITS.argmax(1)},
        per_class("Logit ", LOGITS, NAMES) | {"Target": np.take(NAMES, LABELS)},
        per_class("logit", LOGITS) | per_class("label_", np.eye(12, dtype=int)[LABELS]),
        {"logits": LOGITS, "labels": np.eye(12)[LABELS], "probs": PROBS},
        per_class("", LOGITS) | {"label": LABELS},
        per_class("", LOGITS, NAMES) | {"true_label": np.take(NAMES, LABELS)},
        per_class("logit_", LOGITS, range(1, 13)) | {"label": LABELS + 1},
        per_class("logit_", LOGITS, range(1, 13)) | {"label": LABELS},
    ],
    ids=["wide", "lists", "names", "one-hot", "both", "bare", "bare names", "from 1", "columns 1"],
)
def test_formats_and_layouts(suffix, pack, columns, tmp_path):
    assert_clean(load(tmp_path, pack(encode(suffix, columns))))


ODD = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": encode("csv", COLUMNS, quoting=csv.QUOTE_ALL).replace(b".", b","),
    "a separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "numpy.savetxt": "# " + CLEAN.replace(",", " "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": ("Résumé\n" + CLEAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "titles": "Predictions\nModel,resnet 20\nEpoch,3\n\n" + CLEAN,
    "a padded title": "Scores" + "," * 12 + "\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n" + "," * 12 + "\n  \n"),
    "comments": CLEAN.replace("\n", "\n# note, 1st\n", 3),
    "upper case": CLEAN.upper(),
    "stray spaces": CLEAN.replace(",", " ,  ").replace("\n", " \n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "true minus signs": CLEAN.replace("-", "−"),
    "a pandas index": encode("csv", {"": range(250)} | COLUMNS),
    "an index beside bare columns": encode(
        "csv", {"Unnamed: 0": range(250)} | per_class("z", LOGITS) | {"y": LABELS}
    ),
    "sorted as text": encode("csv", dict(sorted(COLUMNS.items()))),
    "labels as 3.0": encode("csv", COLUMNS | {"label": LABELS * 1.0}),
    "the header again": CLEAN + CLEAN.partition("\n")[0],
}


@pytest.mark.parametrize("name", ODD)
def test_odd_text_reads_as_the_clean_file(name, tmp_path):
    assert_clean(load(tmp_path, ODD[name]))


def test_columns_and_labels_by_flag(tmp_path):
    headless = CLEAN.partition("\n")[2]
    assert_clean(load(tmp_path, headless, label_columns=["column_13"]))
    odd = encode("csv", per_class("m", LOGITS) | {"height": LOGITS[:, 0], "answer": LABELS + 1})
    assert_clean(load(tmp_path, odd, score_columns=["m*"], label_columns=["Answer"], first_label=1))
    named = encode("csv", COLUMNS | {"label": np.take(NAMES, LABELS)})
    assert_clean(load(tmp_path, named, classes=NAMES))
    np.save(tmp_path / "x.npy", np.asfortranarray(LOGITS, ">f8"))
    np.save(tmp_path / "t.npy", LABELS[:, None])
    np.savetxt(tmp_path / "t.txt", LABELS, "%d")
    for name in ("t.npy", "t.txt"):
        assert_clean(read(tmp_path / "x.npy", labels=str(tmp_path / name)))
    np.save(tmp_path / "t.npy", LABELS[1:])
    with pytest.raises(ValueError, match=r"t\.npy: it has 249 labels for 250 rows"):
        read(tmp_path / "x.npy", labels=str(tmp_path / "t.npy"))


@pytest.mark.parametrize("probs", [PROBS.round(3), PROBS * 1.00002, PROBS * 0.999, PROBS.round(2)])
def test_rounded_probabilities_are_normalised(probs, tmp_path):
    found = load(tmp_path, encode("csv", per_class("p", probs) | {"y": probs.argmax(1)}))
    assert_allclose(found.scores, probs / probs.sum(1, keepdims=True), rtol=1e-12)


def test_votes_follow_their_columns_names(tmp_path):
    found = load(tmp_path, "prob_cat,prob_dog,votes_dog,votes_cat\n0.9,0.1,1,3\n0.5,0.5,2,0\n")
    assert found.labels.tolist() == [[0.75, 0.25], [0, 1]]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("y_true,y_pred,y_prob\n0,0,0.25\n1,1,0.75", {}),
        ("logit,label\n-1.0986123,False\n1.0986123,True", {}),
        ("score,label\n-1.0986123,no\n1.0986123,Yes", {}),
        ("prob_spam,label\n25%,ham\n75%,spam", {}),
        ("prob_0,label\n0.75,0\n0.25,1", {}),
        ("prob_no,label\n0.75,0\n0.25,1", {}),
        ("class_0_prob,label\n0.75,0\n0.25,1", {}),
        ("probNo,label\n0.75,no\n0.25,yes", {}),
        ("prob_not_fraud,label\n0.75,0\n0.25,1", {}),
        ("prob_yes,prob_no,label\n0.25,0.75,0\n0.75,0.25,1", {}),
        ("p_ham,label\n0.75,0\n0.25,1", {"classes": ["ham", "spam"]}),
        ("xgb_spam,label\n0.25,ham\n0.75,spam", {"kind": "probs"}),
        ("logit_false,label\n1.0986123,false\n-1.0986123,true", {}),
        ("logprob,label\n-1.3862944,0\n-0.2876821,1", {}),
        ("ll,label\n-1.3862944,0\n-0.2876821,1", {"kind": "log_probs"}),
        ("Probability (%),label\n25,0\n75,1", {}),
        ("score,label\n25,0\n75,1", {"kind": "percent"}),
        ("score,label\n25,0\n75,1", {"kind": "probs"}),
        ("prediction,probability,label\n0,0.25,0\n1,0.75,1", {}),
        ("prob_b,prob_a,label\n0.25,0.75,0\n0.75,0.25,1", {"classes": ["a", "b"]}),
        ("risk;label\n0,25;-1\n0,75;1", {"kind": "probs", "classes": ["-1", "1"]}),
        (
            '{"probs": {"a": 0.75, "b": 0.25}, "label": "a"}\n'
            '{"probs": {"b": 0.75, "a": 0.25}, "label": "b"}',
            {},
        ),
    ],
)
def test_binary_files(text, options, tmp_path):
    found = load(tmp_path, text, **options)
    assert_allclose(reference.softmax(found.logits(float)), [[0.75, 0.25], [0.25, 0.75]], 1e-6)
    assert found.labels.tolist() == [0, 1]


COUNTS = ("dropped_missing", "dropped_ignored", "clipped")
HEAD = "prob_0,prob_1,prob_2,label\n0.5,0.25,0.25,1\n\n"


@pytest.mark.parametrize(
    ("row", "message", "remedy", "counted"),
    [
        ("0.5,,0.5,2", "missing.*`drop_missing`", {"drop_missing": True}, "dropped_missing"),
        ("0.5,0.2,0.3,NA", "no label; `drop_missing`", {"drop_missing": True}, "dropped_missing"),
        ("0.5,0.2", "no label; `drop_missing`", {"drop_missing": True}, "dropped_missing"),
        ("0.5,0.2,0.3,3", "count from 1: give `first_label=1`", {"first_label": 1}, None),
        (",,,-100", "`ignore_label=-100`", {"ignore_label": ["-100"]}, "dropped_ignored"),
        ("0.5,0.2,0.3,4294967297", "`ignore_label=", None, None),
        ("0.5,0.2,0.3,1.5", "label '1.5'", None, None),
        ("0.5,0.2,0.3,cat", "`classes`", None, None),
        ("1,0,0,2", "probability 0.*`clip`", {"clip": 1e-6}, "clipped"),
        (
            "-1,-1,-1,2",
            "`missing_value=-1`",
            {"missing_value": [-1], "drop_missing": True},
            "dropped_missing",
        ),
        ("0.5,0.4,0.3,2", "sum to 1.2", None, None),
        ("0.5,0_2,0.3,2", "'prob_1': '0_2' is not a number", None, None),
        ('0.5,"1,234",0.3,2', "decimal or thousands", None, None),
    ],
)
def test_a_bad_row_is_named_with_its_remedy(row, message, remedy, counted, tmp_path):
    with pytest.raises(ValueError, match=rf"file: .*row 2 \(line 4\).*{message}"):
        load(tmp_path, HEAD + row)
    if remedy:
        found = load(tmp_path, HEAD + row, **remedy)
        assert {key: getattr(found.source, key) for key in COUNTS} == {
            x: x == counted for x in COUNTS
        }
        assert np.isfinite(found.logits(float)).all()


def test_rows_keep_their_numbers_across_blocks_and_drops(tmp_path):
    rows = ["0.5,0.25,0.25,1"] * 5000
    rows[10], rows[4500] = ",,,1", "1,0,0,1"
    with pytest.raises(ValueError, match=r"row 4502 \(line 4504\)"):
        load(tmp_path, HEAD + "\n".join(rows), drop_missing=True)


def test_progress_is_told_to_whoever_asks(tmp_path):
    shares = []
    load(tmp_path, '{"logit": -1, "label": 0}\n' * 9000, on_progress=shares.append)
    assert 0 < shares[0] < shares[-1] <= 1


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


REFUSED = {
    "`kind=probs` or `kind=logits`": encode("npz", {"scores": PROBS, "label": LABELS}),
    "could be either": "score,label\n" + "0.5,1\n" * 9 + "-0.01,0\n",
    "is a pickle": pickle.dumps(LOGITS),
    "holds a pickle": zipped("archive/data.pkl", b"."),
    "object array": encode("npz", {"logits": LOGITS, "label": LABELS.astype(object)}),
    "249 labels for 250 rows": encode("npz", {"logits": LOGITS, "label": LABELS[1:]}),
    "too short for an array": npy(LOGITS).replace(b"(250, 12)", b"(9999,12)"),
    "gzip stream is truncated": gzip.compress(CLEAN.encode())[:-9],
    "Parquet is truncated or damaged": encode("parquet", COLUMNS)[:-9],
    "line 2 is not a whole JSON": '{"logits": [1, 2], "label": 0}\n{"logits": ' + "[" * 10**5,
    "line 3 is not a whole JSON": '{"logits": [1, 2], "label": 0}\n\n[1, 2]',
    "row 2 (line 2) has a missing": '{"logits": [1, 2], "label": 0}\n{"logits": [1], "label": 0}',
    "two columns are for class '1'": "logit_0,logit_1,logit_1,label\n1,2,3,0",
    "could each be the labels": "logit,label,target\n1,0,1",
    "line 3 has 4 cells": "logit_0,logit_1,label\n1,2,0\n1,2,5,0",
    "it has no rows": "logit_0,logit_1,label\n",
    "100,000 columns": "a," * 100_001,
    "characters, the limit": "1" * text_formats.MAX_LINE,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused(message, tmp_path):
    with pytest.raises(ValueError, match=f"file: .*{re.escape(message)}"):
        load(tmp_path, REFUSED[message])


def test_a_bomb_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_FREE_BYTES", 2**20)
    for bomb in (gzip.compress(bytes(2**24)) * 5000, zipped("logits.npy", bytes(2**24))):
        with pytest.raises(ValueError, match="500 times its size"):
            load(tmp_path, bomb)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", FORMATS)
def test_fuzzed_files_are_read_or_refused(suffix, tmp_path):
    random = np.random.default_rng(0)
    pieces = [
        b'"',
        b",",
        b"\n",
        b"\0",
        b"\xff",
        b"[",
        b"{",
        b"-",
        b"e999",
        b"9" * 400,
        b"null",
        b"\t",
    ]
    layouts = [
        per_class("prob_", PROBS[:6, :2] / PROBS[:6, :2].sum(1, keepdims=True), ["a", "b"])
        | {"label": list("abbaab")},
        {"logits": LOGITS[:6, :3], "votes": np.ones((6, 3), int)},
        {"true_label": LABELS[:6], "pred_label": LABELS[1:7], "confidence": PROBS[:6, 0]},
    ]
    files = [encode(suffix, layout) for layout in layouts]
    outcomes = set()
    for trial in range(300):
        content = bytearray(files[trial % 3])
        for _ in range(random.integers(1, 4)):
            at, piece = random.integers(len(content)), pieces[random.integers(len(pieces))]
            if suffix in ("npz", "parquet"):
                content[at] = random.integers(256)
            else:
                content[at : at + random.integers(4)] = piece
        try:
            found = load(tmp_path, bytes(content), drop_missing=bool(trial % 2))
            assert np.isfinite(found.scores.reshape(len(found.scores), -1).max(1)).all()
            outcomes.add("read")
        except ValueError as error:
            assert str(error).startswith(f"{tmp_path}/file: ")
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", ["parquet", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_arrows_threads_get_no_python_file(form, pack, monkeypatch, tmp_path):
    """One that they let go of while Python ends would abort the process."""
    sources = []

    def watched(reader):
        def call(source, *arguments, **options):
            result = reader(source, *arguments, **options)
            sources.append(type(source))
            return result

        return call

    columns = COLUMNS | {"note": ["café"] * 250}
    text = encode("csv", columns).decode()
    content = encode(form, columns) if form == "parquet" else text.encode(form)
    monkeypatch.setattr(pyarrow.csv, "read_csv", watched(pyarrow.csv.read_csv))
    monkeypatch.setattr(pyarrow.parquet, "ParquetFile", watched(pyarrow.parquet.ParquetFile))
    assert_clean(load(tmp_path, pack(content)))
    assert sources and set(sources) <= {pyarrow.OSFile, pyarrow.BufferReader}


def test_a_file_that_is_replaced_meanwhile_is_read_as_it_was(monkeypatch, tmp_path):
    def replacing(file):
        (tmp_path / "new").write_bytes(encode("csv", COLUMNS | {"label": LABELS[::-1]}))
        (tmp_path / "new").replace(tmp_path / "file")
        return "utf-8"

    monkeypatch.setattr(text_formats, "_encoding", replacing)
    assert_clean(load(tmp_path, CLEAN))
