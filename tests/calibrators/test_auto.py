import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import reference
from tests.support.calibrators import biased, calibrated, fresh_nll
from tests.support.models import rare_event
from tsmix import apply_calibrator, diagnose, fit_calibrator
from tsmix._src.calibrators.methods import spline


def test_a_spline_that_rises_keeps_its_values_at_knots_with_no_row_nearby():
    values, weights = np.array([-1.49, -1.3, -0.97, -0.67, -0.14]), np.r_[500, [1e-12] * 3, 900]
    least_rise = 1e-3 * np.arange(-2, 3)
    assert_allclose(spline._monotone(values, weights), values + least_rise)


def test_it_is_the_blend_that_it_says_it_is():
    logits, labels = biased(0)
    labels = np.where(np.arange(200) % 4, labels, labels ^ 1)
    calibrator, expected = fit_calibrator(logits, labels, method="auto"), 0
    assert sum(calibrator.blend.values()) == pytest.approx(1)
    assert list(calibrator.blend) != ["temperature"]
    for member, share in calibrator.blend.items():
        stage = logits
        for method in member.split("+"):
            stage = np.float32(
                np.log(calibrated(fit_calibrator(stage, labels, method=method), stage))
            )
        expected += share * reference.softmax(stage)
    assert_allclose(calibrated(calibrator, logits), expected, atol=1e-3)


def test_it_costs_little_where_a_temperature_is_exact():
    excess = [
        fresh_nll("auto", *rows, 200) - fresh_nll("temperature", *rows, 200)
        for rows in (reference.predictions(seed, rows=3200) for seed in range(6))
    ]
    assert np.mean(excess) < 0.005


def test_it_is_the_default_and_names_the_methods_that_can_be_traced():
    assert fit_calibrator(*biased(0)).method == "auto"
    with pytest.raises(TypeError, match=r"on the host.*'temperature', 'temperature_bias', 'curve'"):
        jax.jit(fit_calibrator)(*biased(0))


@pytest.mark.parametrize("rows", [500, 5000])
@pytest.mark.parametrize("shift", [0, 2.5])
def test_the_mean_forecast_of_a_rare_event_is_its_rate(rows, shift):
    logits, labels = rare_event(0, shift=shift, rows=rows)
    forecast = calibrated(fit_calibrator(logits, labels), logits)[:, 1].mean()
    assert forecast == pytest.approx(labels.mean(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "gain"),
    [("logits_agnews_gpt2", 0.3), ("logits_cifar100_wide_resnet_test", 0.04)],
)
def test_real_models(name, gain, shared_data):
    with np.load(shared_data / "predictions" / f"{name}.npz") as arrays:
        logits, labels = np.float32(arrays["logits"]), np.int32(arrays["label"])
    order = np.random.default_rng(0).permutation(len(labels))
    rows = logits[order], labels[order], 500 if logits.shape[1] == 100 else 200
    assert fresh_nll("auto", *rows) < fresh_nll("temperature", *rows) - gain


@pytest.mark.parametrize("seed", [70, 72, 142])
def test_one_score_for_all_rows_is_taken_to_their_rate(seed):
    random = np.random.default_rng(seed)
    logits = np.tile(random.normal(size=2).astype(np.float32), (300, 1))
    labels = random.integers(2, size=300)
    no, yes = apply_calibrator(fit_calibrator(logits, labels), logits[0])
    assert 1 / (1 + np.exp(no - yes)) == pytest.approx(labels.mean(), abs=0.02)


def test_a_fold_that_holds_every_possible_label_leaves_the_others_a_temperature():
    logits, labels = [[0, 1, -np.inf], [0, 1, -np.inf]], [1, 2]
    found = diagnose(logits, labels, weights=[1, 2000], counts=True)
    assert found.candidates["temperature"].nll == np.inf
    assert found.candidates["temperature"].ece == pytest.approx(0.73, abs=0.01)
