import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import reference
from tests.support.calibrators import biased, calibrated, fresh_nll
from tsmix import fit_calibrator
from tsmix._src.calibrators.folds import deal
from tsmix._src.core.predictions import Predictions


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


def test_it_says_that_it_cannot_be_traced():
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda *rows: fit_calibrator(*rows, method="auto"))(*biased(0))


@pytest.mark.parametrize("weights", [np.full(200, 1e6), np.linspace(0, 3, 200)])
def test_folds_share_out_all_the_weight_and_split_only_counts(weights):
    held = deal(Predictions(*biased(0), None, weights, "logits"))
    assert_allclose(held.sum(0), weights)
    assert set(np.count_nonzero(held[:, 1:], axis=0)) == {5 if weights[0] else 1}


def test_folds_are_not_stratified_even_among_equal_rows():
    logits, labels = np.zeros((5000, 100), np.float32), np.arange(5000) % 100
    held = deal(Predictions(logits, labels, None, np.ones(5000), "logits"))
    counts = [np.bincount(labels, fold) for fold in held]
    assert np.var(counts) == pytest.approx(50 * 0.2 * 0.8, rel=0.2)


@pytest.mark.parametrize(
    ("name", "gain"),
    [("logits_agnews_gpt2", 0.3), ("logits_cifar100_wide_resnet_test", 0.04)],
)
def test_real_models(name, gain, shared_data):
    with np.load(shared_data / "predictions" / f"{name}.npz") as arrays:
        logits, labels = np.float32(arrays["logits"]), np.int32(arrays["label"])
    order = np.random.default_rng(0).permutation(len(labels))
    rows = (
        logits[order],
        labels[order],
        500 if logits.shape[1] == 100 else 200,
    )  # shapes that are compiled
    assert fresh_nll("auto", *rows) < fresh_nll("temperature", *rows) - gain
