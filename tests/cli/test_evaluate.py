from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference
from tests.support.files import write
from tests.support.models import simulate
from tests.support.named import LABELS, LOGITS
from tsmix._src.metrics.table import METRICS


@pytest.mark.parametrize("soft", [False, True])
def test_going_in_blocks_changes_no_metric(run, soft):
    logits, labels = simulate(1, temperature=2, rows=300_000)
    logits = np.float64(logits).round(1)  # ties
    labels = np.random.default_rng(0).dirichlet(np.ones(4), len(logits)) if soft else labels
    found = run("evaluate", write(Path("x.npz"), {"logits": logits, "labels": labels}), "--json")
    with jax.enable_x64():
        expected = tsmix.evaluate(logits, labels)
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-10)


def test_intervals_against_the_bootstrap_and_the_baseline(run):
    found, key = run("evaluate", "named.csv", "--json", "--bins", 10), jax.random.key(0)

    def ece(logits, labels):
        return tsmix.expected_calibration_error(logits, labels, num_bins=10)

    assert found["ece"] == pytest.approx(
        reference.binned("expected", LOGITS, LABELS, "top_label", 10)
    )
    assert found["intervals"].keys() == METRICS.keys()
    rows = tsmix.bootstrap_interval(key, tsmix.negative_log_likelihood, LOGITS, LABELS)
    assert_allclose(
        found["intervals"]["nll"], [rows.low, rows.high], atol=(rows.high - rows.low) / 6
    )
    # The bootstrap's ends both carry the estimate's bias, and ours only the upper one.
    rows = tsmix.bootstrap_interval(key, ece, LOGITS, LABELS)
    low, high = found["intervals"]["ece"]
    assert low < rows.low and high == pytest.approx(float(rows.high), abs=(high - low) / 6)
    chance = tsmix.calibrated_baseline(key, ece, LOGITS, level=0.9)
    assert found["ece_if_calibrated"] == pytest.approx(float(chance.high), rel=0.05)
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
