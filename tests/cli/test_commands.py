import base64
import csv
import gzip
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tests.support.files import per_class, read, write
from tests.support.models import simulate
from tsmix._src.calibrators.calibrator import METHODS
from tsmix._src.cli import main as cli
from tsmix._src.io.predictions.delimited import DelimitedSheet

LOGITS, LABELS = simulate(0, temperature=2, bias=1)
LOGITS = np.float64(LOGITS)
NAMES = ["<b>", "$x$", "[red]", "=1+1"]
IDS = [f"{row:05}" for row in range(len(LABELS))]
NAMED = {"id": IDS} | per_class("logit_", LOGITS, NAMES) | {"label": np.take(NAMES, LABELS)}
KEYS = {"n", "accuracy", "nll", "brier", "kl", "ece"}
KEYS |= {"adaptive_ce", "average_ce", "maximum_ce", "smooth_ce"}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "named.csv", NAMED)

    def call(*arguments, code=0):
        assert cli.main(list(map(str, arguments))) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        if code:
            assert out == "" and len(err.splitlines()) == 1
            return err
        if "--json" not in arguments:
            assert max(map(len, out.splitlines())) <= 100
            return " ".join(out.split())
        result = json.loads(out, parse_constant=pytest.fail)
        assert result.keys() >= KEYS
        return result

    return call


@pytest.mark.parametrize("soft", [False, True])
def test_merging_rows_into_cells_changes_no_metric(run, soft):
    logits, labels = simulate(1, temperature=2, rows=300_000)
    logits = np.float64(logits).round(1)  # ties
    labels = np.random.default_rng(0).dirichlet(np.ones(4), len(logits)) if soft else labels
    found = run("evaluate", write(Path("x.npz"), {"logits": logits, "labels": labels}), "--json")
    with jax.enable_x64():
        for key, metric in {
            "accuracy": tsmix.accuracy,
            "nll": tsmix.negative_log_likelihood,
            "brier": tsmix.brier_score,
            "kl": tsmix.kl_divergence,
            "ece": tsmix.expected_calibration_error,
            "adaptive_ce": tsmix.adaptive_calibration_error,
            "average_ce": tsmix.average_calibration_error,
            "maximum_ce": tsmix.maximum_calibration_error,
            "smooth_ce": tsmix.smooth_calibration_error,
        }.items():
            assert found[key] == pytest.approx(float(metric(logits, labels)), abs=2e-6), key


def test_intervals_are_the_row_bootstraps(run):
    found, key = run("evaluate", "named.csv", "--json", "--bins", 10), jax.random.key(0)

    def ece(logits, labels):
        return tsmix.expected_calibration_error(logits, labels, num_bins=10)

    assert found["ece"] == pytest.approx(
        reference.binned("expected", LOGITS, LABELS, "top_label", 10)
    )
    for name, metric in (("ece", ece), ("nll", tsmix.negative_log_likelihood)):
        rows = tsmix.bootstrap_interval(key, metric, LOGITS, LABELS)
        assert_allclose(
            found["intervals"][name], [rows.low, rows.high], atol=(rows.high - rows.low) / 6
        )
    chance = tsmix.calibrated_baseline(key, ece, LOGITS, level=0.9)
    assert found["ece_if_calibrated"] == pytest.approx(float(chance.high), rel=0.15)
    text = run("evaluate", "named.csv", "--bins", 10)
    assert all(x in text for x in ("as logits", "NLL", "Brier", "top-label, 10 equal-width bins"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_typed_probability_is_binned_as_typed(run, dtype):
    write(Path("x.npz"), {"probs": np.array([0.6, 0.4, 0.55, 0.65], dtype), "y": [1, 0, 0, 1]})
    found = run("evaluate", "x.npz", "--bins", 10, "--json")
    assert found["ece"] == pytest.approx((abs(0.6 + 0.6 + 0.55 - 2) + 0.35) / 4)


def test_top_label_rows_give_the_ece_and_say_what_they_cannot(run):
    Path("top.csv").write_text("true_label,pred_label,confidence\ncat,Cat,0.9\n3,4.0,0.9\n,1,1\n")
    found = run("evaluate", "top.csv", "--drop-missing", "--json")
    assert [found[key] for key in ("n", "dropped", "nll", "ece")] == [
        2,
        1,
        None,
        pytest.approx(0.4),
    ]
    text = run("evaluate", "top.csv", "--drop-missing")
    assert "cannot give the NLL" in text and "missing cell: 1 row" in text
    for command in (["diagnose"], ["fit", "--out", "c.json"]):
        assert "every class's logit" in run(*command, "top.csv", "--drop-missing", code=2)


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
        assert {row["label"] for row in csv.DictReader(file)} == {*NAMES[:3], "'=1+1"}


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
        == 'Name;Logit;y\r\n"é;\r";-1,5;?\r\n\'@a;0,75;\r\n'
    )
    assert "4 classes, where 2" in run("apply", "c.json", "named.csv", "--out", "x.csv", code=2)


@pytest.mark.parametrize(
    ("rows", "status", "words"),
    [("2,1\n-2,0", "at_zero", "Every calibration row"), ("2,0\n-2,1", "at_infinity", "uniform")],
)
def test_a_limit_case_is_explained(run, rows, status, words):
    Path("x.csv").write_text("logit,label\n" + rows)
    assert run("fit", "x.csv", "--out", "c.json", "--json")["status"] == status
    assert words in run("fit", "x.csv", "--out", "c.json")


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


def test_diagnose_and_its_page_keep_class_names_as_text(run):
    logits, labels = simulate(1, temperature=2, bias=1)
    columns = per_class("logit_", logits[:, ::-1], NAMES[::-1]) | {"label": np.take(NAMES, labels)}
    write(Path("reversed.csv"), columns)
    found = run("diagnose", "named.csv", "--test", "reversed.csv", "--json", "--html", "r.html")
    assert (found["verdict"], found["method"]) == ("needs_richer_calibrator", "temperature_bias")
    assert found["candidates"]["raw"]["nll"] == pytest.approx(found["nll"], rel=1e-5)
    text = run("diagnose", "named.csv")
    assert "=1+1 <b>" in text and "[red]" in text and text.endswith("--method temperature_bias.")

    page = Path("r.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "&lt;b&gt;" in page and not re.search("http[s:]|<script", page)
    drawn = base64.b64decode(re.findall('base64,([^"]+)', page)[1])
    texts = "".join(ElementTree.fromstring(drawn).itertext())
    assert all(name in texts for name in NAMES)


def test_control_characters_do_not_reach_the_terminal(run):
    Path("x.csv").write_text("prob_a\x1b[2J,prob_b,label\n0.5,0.5,c\n")
    assert "\x1b" not in run("evaluate", "x.csv", code=2)


def test_standard_streams_and_a_light_help(python, run):
    run("fit", "named.csv", "--out", "c.json")
    piped = python(
        "-m", "tsmix", "apply", "c.json", "-", "--out", "-", input=Path("named.csv").read_text()
    )
    run("apply", "c.json", "named.csv", "--out", "out.csv")
    assert piped.stdout == Path("out.csv").read_text() and "standard input" in piped.stderr
    helped = python("-X", "importtime", "-m", "tsmix", "--help")
    assert "diagnose" in helped.stdout and not re.search(r"\| +(jax|numpy)\n", helped.stderr)


PROBS = "--kind probs --mode positive_class"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("logits_cifar100_resnet20.npz", {"nll": 1.2253, "ece": 0.10339}),
        ("logits_pneumoniamnist_resnet50.npz", {"nll": 0.5303, "ece": 0.07667}),
        ("probs_cifar10_wrn16_4.npz", {"nll": 0.3782, "ece": 0.05372}),
        ("probs_imdb.npz", {"nll": 0.3006, "ece": 0.04038}),
        ("top_label_cifar100_resnet110.csv", {"accuracy": 0.7148, "ece": 0.184805}),
        ("snacks.csv --bins 10", {"ece": 0.024427}),
        (
            "probs_cifar10_wrn16_4.npz --labels cifar10h_counts.npz --label-column counts",
            {"n": 10_000},
        ),
        (f"precip_Niamey_2016.csv --score-columns ENS --clip {PROBS}", {"n": 92}),
        (f"SF.FC.C1.csv --score-columns NOAA --label-column rlz.C1 --clip {PROBS}", {"n": 731}),
    ],
)
def test_real_files(run, shared_data, monkeypatch, arguments, expected):
    monkeypatch.chdir(shared_data / "predictions")
    found = run("evaluate", *arguments.split(), "--json")
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=6e-5)
