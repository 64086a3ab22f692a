import numpy as np
import pytest
from scipy import special

import tsmix
from tests.support import reference
from tests.support.models import ROWS, simulate


@pytest.mark.parametrize(
    ("options", "verdict", "method"),
    [
        ({}, "calibrated", None),
        ({"temperature": 2.5}, "temperature_suffices", "temperature"),
        ({"temperature": 0.4}, "temperature_suffices", "temperature"),
        ({"temperature": 2, "bias": 1}, "needs_richer_calibrator", "temperature_bias"),
        ({"signal": 0}, "uninformative", None),
        ({"signal": 1e4}, "too_few_rows", None),
        ({"rows": 99}, "too_few_rows", None),
    ],
)
def test_each_verdict(options, verdict, method):
    result = tsmix.diagnose(*simulate(0, **options))
    assert (result.verdict, result.method) == (verdict, method), result.reason


@pytest.mark.parametrize("rows", [150, ROWS])
def test_it_seldom_asks_for_more_than_an_exact_temperature(rows):
    verdicts = [
        tsmix.diagnose(*simulate(seed, temperature=2, rows=rows)).verdict for seed in range(40)
    ]
    assert verdicts.count("needs_richer_calibrator") <= 2
    assert verdicts.count("temperature_suffices") >= (39 if rows == ROWS else 15)


def test_scores_and_confusions_are_those_of_the_test_rows():
    fitted, (logits, labels) = (simulate(seed, temperature=2, bias=1) for seed in (0, 1))
    result = tsmix.diagnose(*fitted, test_logits=logits, test_labels=labels)
    tempered = logits / reference.temperature(*fitted)
    raw, scaled = (
        -special.log_softmax(np.float64(z), 1)[range(ROWS), labels] for z in (logits, tempered)
    )
    assert result.candidates["temperature"].nll == pytest.approx(scaled.mean(), rel=1e-5)
    gain = scaled - raw
    high = gain.mean() + 1.96 * gain.std(ddof=1) / ROWS**0.5
    assert result.candidates["raw"].gain.high == pytest.approx(high, rel=1e-4)

    worst, chosen = result.confusions[0], logits.argmax(1) == 3
    assert (worst.predicted, worst.actual, worst.count) == (3, 0, np.sum(labels[chosen] == 0))
    assert worst.forecast == pytest.approx(reference.softmax(tempered)[chosen, 0].mean(), rel=1e-4)
    assert worst.gap.low > 0


def test_cross_validation_does_not_reward_memorising():
    result = tsmix.diagnose(*simulate(0, signal=0))
    assert result.candidates["isotonic"].nll > result.candidates["class_frequencies"].nll


def test_bad_test_rows_are_named():
    logits, labels = simulate(0)
    with pytest.raises(ValueError, match="in the test rows, labels has label 4"):
        tsmix.diagnose(logits, labels, test_logits=logits, test_labels=labels + 1)
    with pytest.raises(ValueError, match="together"):
        tsmix.diagnose(logits, labels, test_logits=logits)


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("logits_cifar10_resnet20", "temperature_suffices"),
        ("logits_sst2_gpt2", "needs_richer_calibrator"),
        ("logits_agnews_gpt2", "needs_richer_calibrator"),
    ],
)
def test_real_models(name, verdict, shared_data):
    arrays = np.load(shared_data / "predictions" / f"{name}.npz")
    assert tsmix.diagnose(arrays["logits"], arrays["label"]).verdict == verdict
