"""The findings in the manual follow from the rows. If one fails, rewrite it there."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from docs._manual import claims
from docs._manual.build import read_all_results
from docs._manual.scores import Measured
from experiments._study.protocols import calibrator_of

DOCS = Path(__file__).parents[2] / "docs"
MUS = 0.25, 0.05, 0.01
DATASETS = "cifar10", "cifar100", "svhn", "fashion_mnist"
IMAGES = list(itertools.product(DATASETS, (0.0, 0.25, 0.5)))
COIN_FLIP = np.log(2)


@functools.cache
def rows_of(study):
    return json.loads((DOCS / "results" / study / "results.json").read_text())["rows"]


def mean(setting, model, key="nll", *, protocol="standard", labels=None, study="gaussian", **keys):
    method, _, suffix = model.partition("+")
    tested_on = keys.pop("tested_on", None)
    calibrator = {"": "none", "ts": "temperature"}.get(suffix, suffix)
    wanted = {"method": method, "protocol": protocol, **keys}
    if isinstance(setting, tuple):
        study, wanted["noise"] = setting
    else:
        wanted["k" if study.startswith("overlap") else "mu"] = setting
    rows = [row for row in rows_of(study) if wanted.items() <= row.items()]
    rows = [row for row in rows if calibrator_of(row) == calibrator]
    assert rows
    if tested_on:
        rows = [row["by_test_labels"][tested_on] for row in rows]
    return np.mean([(row["by_calibration_labels"][labels] if labels else row)[key] for row in rows])


def wins(model, rival, settings, key="nll"):
    return [x for x in settings if mean(x, model, key) < mean(x, rival, key)]


def test_unscaled_mixup_against_scaled_erm():
    lost = set(IMAGES) - set(wins("mixup", "erm+ts", IMAGES))
    assert lost - {("svhn", 0.5)} == {("cifar10", 0.5), ("cifar100", 0.5)}
    assert mean(("svhn", 0.5), "mixup") == pytest.approx(mean(("svhn", 0.5), "erm+ts"), abs=0.02)
    assert wins("mixup", "erm+ts", MUS) == [0.25]
    assert all(mean(mu, "erm+ts") < mean(mu, "mixup") > COIN_FLIP for mu in MUS[1:])
    assert len(wins("erm+ts", "mixup", IMAGES, "ece")) == 10
    assert wins("erm+ts", "mixup", MUS, "ece") == list(MUS)


def test_table_3_is_a_tie_under_the_standard_protocol():
    leads = [mean(x, "erm+ts") - mean(x, "mixup") for x in IMAGES if x[0] != "fashion_mnist"]
    assert abs(np.mean(leads)) < 0.01


def test_scaled_mixup_against_scaled_erm():
    settings = [*IMAGES, 0.25, 0.05]
    assert wins("mixup+ts", "erm+ts", settings) == settings
    assert [mean(0.01, x) for x in ("erm+ts", "mixup+ts")] == pytest.approx([COIN_FLIP] * 2, 0.01)
    for setting in (("cifar10", 0.5), ("svhn", 0.5)):
        assert mean(setting, "erm+ts") - mean(setting, "mixup+ts") < 0.03
    assert len(wins("mixup+ts", "erm+ts", IMAGES, "ece")) == 2


def test_where_a_temperature_harms_mixup():
    harmed = wins("mixup", "mixup+ts", IMAGES)
    assert len(harmed) == 2
    for setting in harmed:
        assert setting[1] == 0.25
        assert mean(setting, "mixup+ts", labels="clean") < mean(setting, "mixup")


def test_mixup_is_the_more_accurate_on_images():
    assert wins("erm", "mixup", IMAGES, "accuracy") == IMAGES


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("model", ["erm+ts", "mixup+ts"])
def test_what_clean_calibration_labels_gain(dataset, model):
    def gain(noise, key):
        noisy, clean = (mean((dataset, noise), model, key, labels=x) for x in ("noisy", "clean"))
        return noisy - clean

    assert max(gain(0.25, "nll"), gain(0.5, "nll")) <= 0.05
    assert gain(0.25, "ece") > 0


def test_the_codes_temperature_and_batch_norm():
    for setting in (*MUS, *IMAGES):
        assert 1.05 < mean(setting, "erm+ts", "temperature", protocol="paper") < 1.15
    assert all(mean(mu, "erm", protocol="paper") > mean(mu, "erm") for mu in MUS[1:])


def test_what_the_short_runs_have_fitted():
    assert all(mean(mu, "erm", "train_accuracy") > 0.99 for mu in MUS)
    for mu, published in ((0.05, 3.733), (0.01, 4.298)):
        assert mean(mu, "4-mixup", "train_accuracy") < 0.8
        assert mean(mu, "erm+ts", protocol="paper") < published


def test_what_the_full_training_changes():
    short = functools.partial(mean, 0.01, seed=0)
    long = functools.partial(short, study="gaussian-200-epochs")
    assert long("erm+ts", protocol="paper") == pytest.approx(4.298, abs=0.564)
    assert long("4-mixup", protocol="paper") == pytest.approx(0.744, abs=0.025)
    assert long("erm+ts", protocol="paper") > short("erm+ts", protocol="paper")
    for run in (short, long):
        assert run("4-mixup", protocol="paper") < run("erm+ts", protocol="paper")
        assert run("4-mixup") > run("erm+ts") == pytest.approx(COIN_FLIP, abs=0.002)

    before, after = (run("4-mixup", "ece", protocol="paper") for run in (short, long))
    assert before < after == pytest.approx(0.102, abs=0.030)
    assert long("4-mixup", "train_accuracy") > 0.8


def test_only_the_claim_about_accuracy_fails_under_the_papers_protocol():
    scores = Measured(read_all_results(DOCS.parent), "paper")
    every = claims.GAUSSIAN_CLAIMS + claims.IMAGE_CLAIMS
    failed = [claim.text for claim in every if not claims.holds(claim.pairs(scores))]
    assert failed == ["On SVHN, Mixup's accuracy is below ERM's"]


def test_mixup_does_not_win_with_an_mlp():
    for mu in (0.25, 0.1):
        erm, mixup = (mean(mu, x, study="gaussian-mlp") for x in ("erm+ts", "mixup+ts"))
        assert erm < mixup
    erm, mixup = (mean(("cifar10-mlp", 0.0), x) for x in ("erm+ts", "mixup+ts"))
    assert erm < mixup + 0.01


@pytest.mark.parametrize("k", [20, 100])
def test_when_mixup_wins_on_overlapping_pairs(k):
    apart = functools.partial(mean, k, study="overlap", overlap=0.62)
    crowded = functools.partial(mean, k, study="overlap-crowded")
    mixups = ["4-nn-mixup+ts", "nn-mixup+ts", "mixup+ts"]
    order = ["erm+auto", *mixups, "erm+ts"]
    assert sorted(order, key=apart) == order
    assert apart("early-stopping+ts") < apart("nn-mixup+ts")
    lead = apart(mixups[0]) - apart("early-stopping+ts")
    assert lead > 0 if k == 20 else abs(lead) < 0.02
    assert min(map(crowded, mixups)) > crowded("erm+ts")


def test_the_resnext50_that_fits_its_noisy_labels():
    score = functools.partial(mean, ("svhn-resnext50", 0.25))
    clean, noisy = (functools.partial(score, tested_on=x) for x in ("clean", "noisy"))
    assert score("erm", "train_accuracy") >= 0.99
    for on in (clean, noisy):
        assert max(map(on, ["mixup", "mixup+ts", "mixup+auto"])) < on("erm+auto") < on("erm+ts")
        assert on("mixup", "accuracy") > on("erm+auto", "accuracy") + 0.05
    assert 0.7 < (clean("erm") - clean("erm+ts")) / (clean("erm") - clean("mixup")) < 0.8
    assert clean("erm+ts") - clean("erm+auto") < noisy("erm+ts") - noisy("erm+auto")
    assert noisy("mixup+auto") < noisy("mixup+ts") and clean("mixup+auto") > clean("mixup+ts")
    assert all(clean(f"{x}+auto", "ece") > clean(f"{x}+ts", "ece") for x in ("erm", "mixup"))
