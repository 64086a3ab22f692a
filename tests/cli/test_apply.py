import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import reference
from tests.support.files import per_class, read, write
from tests.support.named import IDS, LABELS, LOGITS
from tsmix._src.io.predictions.delimited import DelimitedSheet


@pytest.mark.parametrize("suffix", ["npz", "csv", "tsv", "jsonl", "parquet", "csv.gz", "npz.gz"])
@pytest.mark.parametrize("layout", ["wide logits", "listed probs"])
def test_apply_keeps_the_format_and_the_other_columns(run, suffix, layout):
    fit = run("fit", "named.csv", "--out", "c.json", "--json")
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
    Path("c.json").write_text(
        '{"format": 1, "method": "temperature", "num_classes": 2, "status": "converged", '
        '"dtype": "float32", "temperature": 2}'
    )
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

    monkeypatch.setattr(DelimitedSheet, "rewrite", fail)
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
