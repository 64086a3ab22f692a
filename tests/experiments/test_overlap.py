import itertools
import json

import numpy as np
import pytest
from scipy import stats

from experiments import overlap
from experiments._study.problems import paired_problem
from experiments._study.retrain_or_recalibrate import answer, choice
from tests.support import reference

SIZES = {"dim": 32, "train_size": 100, "calibration_size": 100, "test_size": 100_000}


@pytest.mark.parametrize("classes", [2, 20])
@pytest.mark.parametrize("shared", [0.2, 0.62])
def test_the_posterior_is_the_labels_and_errs_by_half_the_overlap(classes, shared):
    problem = paired_problem(SIZES | {"spread": 2}, (classes, shared), 0)
    logits, labels = problem.posterior_logits, problem.test[1]
    assert np.mean(logits.argmax(1) != labels) == pytest.approx(shared / 2, abs=0.005)
    half = stats.norm.isf(shared / 2)
    entropy = stats.norm(half).expect(lambda x: np.logaddexp(0, -2 * half * x))
    assert reference.nll(logits, labels) == pytest.approx(entropy, abs=0.006)
    assert set(logits.argmax(1) ^ labels) == {0, 1}


def test_crowded_classes_of_an_odd_number_have_their_true_posterior_too():
    problem = paired_problem(SIZES | {"spread": 0.3}, (7, 0.62), 1)
    logits, labels = problem.posterior_logits, problem.test[1]
    assert reference.temperature(logits, labels) == pytest.approx(1, abs=0.015)
    assert len(set(logits.argmax(1) ^ labels)) > 2


def test_the_command_crosses_methods_with_calibrators(call, tmp_path):
    flags = "--classes 4 --overlap 0.62 --train-size 600 --seeds 2 --methods erm 4-nn-mixup"
    run = call(overlap, *flags.split(), "--calibrators", "overlap", "--out", tmp_path, renders=True)
    assert run.returncode == 0, run.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    nll = {(x["method"], x["calibrator"], x["seed"]): x["nll"] for x in rows}
    crossed = itertools.product(("erm", "4-nn-mixup"), ("none", "temperature", "overlap"), (0, 1))
    assert {key for key in nll if key[0] not in ("bayes", "uniform")} == set(crossed)
    assert len(nll) == len(rows) and {(x["k"], x["overlap"]) for x in rows} == {(4, 0.62)}
    for seed in (0, 1):
        assert (
            nll["bayes", "none", seed] < nll["erm", "temperature", seed] < nll["erm", "none", seed]
        )
    assert all(x["train_accuracy"] >= 0.99 for x in rows if x["method"] == "erm")
    assert "Retrain or recalibrate?" in run.stdout and max(map(len, run.stdout.splitlines())) <= 100
    assert len(list(tmp_path.glob("figures/*"))) == 1


def rows_with(recalibrated, retrained):
    nll = {
        ("bayes", "none"): [0.1, 0.1],
        ("erm", "temperature"): [1.0, 2.0],
        ("erm", "auto"): recalibrated,
        ("mixup", "temperature"): [3.0, 3.0],
        ("mixup", "auto"): [0.4, 0.4],
        ("focal", "temperature"): retrained,
    }
    return [
        {"method": method, "calibrator": calibrator, "scaled": True, "protocol": "standard"}
        | {"seed": seed, "nll": value}
        for (method, calibrator), values in nll.items()
        for seed, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    ("recalibrated", "retrained", "verdict"),
    [
        ([0.9, 1.9], [0.8, 1.8], "retrain"),
        ([0.8, 1.8], [0.9, 1.9], "recalibrate"),
        ([0.9, 1.7], [0.8, 1.9], "either"),  # the seeds disagree
        ([0.9, 1.9], [0.895, 1.895], "either"),  # too small a lead
        ([0.995, 1.995], [0.1, 2.1], "neither"),
        ([0.9, 1.9], [0.1, 2.1], "recalibrate"),
        ([None, 1.9], [0.8], "retrain"),  # an infinite NLL, and an unfinished seed
    ],
)
def test_the_answer_follows_from_the_figures(recalibrated, retrained, verdict):
    assert choice(rows_with(recalibrated, retrained)).verdict == verdict


def test_the_answer_in_words():
    first, second = answer({"k = 2": choice(rows_with([0.9, 1.9], [0.7, 1.7]))})
    assert (
        "Retrain in this setting" in first and "gains 0.300 nats, and recalibrating 0.100" in first
    )
    assert "Focal loss" in first and "0.800 nats" in second and "0.300 above" in second
    assert choice([x for x in rows_with([1, 1], [1, 1]) if x["method"] != "erm"]) is None
    assert "needs finished runs" in answer({})[0]


def test_a_model_for_images_is_refused(call, tmp_path):
    run = call(overlap, "--model", "resnext14", "--out", tmp_path / "out")
    assert run.returncode == 2 and "takes images" in run.stderr
