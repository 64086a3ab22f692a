"""Small inputs that other calibration tools get wrong. The answers are float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import tsmix
from tsmix import (
    Confidences,
    FitStatus,
    Probabilities,
    adaptive_calibration_error as adaptive,
    expected_calibration_error as ece,
    fit_temperature,
    negative_log_likelihood as nll,
)

INF = np.inf
SURE = np.array([[30, 2, -5], [-4, 25, 1], [0, 3, 28], [22, -1, 4], [2, 27, 0], [-3, 1, 24]])
SURE_LABELS = np.array([0, 1, 2, 1, 1, 0])
SCORES, SCORE_LABELS = np.array([4.0, 2.0, -3.0, -1.0, 5.0, -2.0]), [1, 0, 0, 1, 1, 0]
THREE = np.array([[2.0, 0.0, -1.0], [0.0, 1.0, 0.0]])
MIRRORED = [[0.78, 0.22]] * 3 + [[0.22, 0.78]] * 3, [0, 0, 0, 1, 0, 0]


def near(value):
    return approx(value, abs=1e-5)


def binary(*second):
    return np.stack([np.round(1 - np.array(second), 6), second], axis=1)


def both_forms(probs):
    return Probabilities(probs), tsmix.logits_from_probs(probs)


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_r01_the_fit_does_not_stop_early(scale):
    fit = fit_temperature(SURE * scale, SURE_LABELS)
    assert fit.temperature == approx(18.309933449988 * scale, rel=1e-4)
    assert fit.nll == near(0.85537154134898)
    assert nll(SURE, SURE_LABELS) == near(8.3333333359177)


def test_r02a_optimum_at_infinity():
    logits = [[2, 0], [0, 2], [2, 0], [0, 2]]
    fit = fit_temperature(logits, [1, 0, 1, 1])
    assert fit.status == FitStatus.AT_INFINITY and 0 < fit.temperature < INF
    assert fit.nll == near(0.69314718055995)
    probs = jax.nn.softmax(tsmix.apply_temperature(logits, fit.temperature))
    assert probs.argmax(1).tolist() == [0, 1, 0, 1]


def test_r02b_flat():
    fit = fit_temperature([[3, 3, 3], [-1, -1, -1]], [0, 2])
    assert (fit.status, fit.temperature, fit.nll) == (FitStatus.FLAT, 1, near(1.0986122886681))


def test_r03a_optimum_at_zero():
    logits, labels = [[2, 0], [0, 1], [3, 0]], [0, 1, 0]
    fit = fit_temperature(logits, labels)
    assert (fit.status, fit.temperature) == (FitStatus.AT_ZERO, 1)
    assert "Every calibration row is correct" in FitStatus(int(fit.status)).message
    assert tsmix.decompose_loss(logits, labels).refinement == 0


def test_r04a_binary_scores():
    fit = fit_temperature(tsmix.logits_from_binary(SCORES), SCORE_LABELS)
    assert (fit.temperature, fit.nll) == (approx(2.0885360203158, 1e-4), near(0.50104984523242))


def test_r04b_single_column():
    with pytest.raises(ValueError, match=r"single column.*logits_from_binary"):
        fit_temperature(SCORES[:, None], SCORE_LABELS)


def test_r04c_apply():
    probs = jax.nn.softmax(tsmix.apply_temperature([[1.0, 3.0], [2.0, -2.0]], 2.0))
    assert probs == near(binary(0.73105857863, 0.11920292202212))


def test_r04d_column_of_labels():
    with pytest.raises(ValueError, match=r"\(6, 1\).*\(6, 3\)"):
        nll(SURE, SURE_LABELS[:, None])


@pytest.mark.parametrize(
    ("probs", "labels", "num_bins", "mode", "expected"),
    [
        pytest.param(binary(1, 1, 0.92, 0.92), [1, 0, 1, 1], 10, "top_label", 0.21, id="r05a"),
        pytest.param(binary(0, 0, 0.1, 0.9), [1, 0, 0, 1], 4, "positive_class", 0.25, id="r05c"),
        pytest.param(*MIRRORED, 10, "top_label", 0.11333333333333, id="r07a"),
        pytest.param(*MIRRORED, 10, "positive_class", 0.33333333333333, id="r07b"),
        pytest.param(
            [[0.72, 0.18, 0.1], [0.13, 0.62, 0.25]], [1, 1], 10, "top_label", 0.55, id="r08c"
        ),
    ],
)
def test_ece_definition(probs, labels, num_bins, mode, expected):
    for form in both_forms(probs):
        assert ece(form, labels, num_bins=num_bins, mode=mode) == near(expected)
        bins = tsmix.reliability_bins(form, labels, num_bins=num_bins, mode=mode)
        assert bins.count.sum() == len(labels)


def test_r05c_forecasts():
    assert ece(Confidences([0.0, 0.0, 0.1, 0.9]), [1, 0, 0, 1], num_bins=4) == near(0.25)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
def test_r05d_bins_close_on_the_right(dtype):
    probs = Probabilities(binary(0.75, 0.75, 0.625, 0.875).astype(dtype))
    assert ece(probs, [1, 0, 1, 0], num_bins=4) == near(0.25)


def test_r06a_logits_are_never_taken_for_probabilities():
    assert ece([[0.9, 0.1], [0.2, 0.8], [0.7, 0.3]], [0, 1, 0]) == near(0.35522718417805)


def test_r06b_logits_given_as_probabilities():
    with pytest.raises(ValueError, match=r"outside \[0, 1\] in row 0.*logits"):
        ece(Probabilities([[2.0, -1.0], [0.5, 0.5]]), [0, 1])


def test_r06c_probabilities_that_do_not_sum_to_one():
    with pytest.raises(ValueError, match=r"row 0 sums to 1\.8"):
        tsmix.logits_from_probs([[0.9, 0.8, 0.1], [0.2, 0.3, 0.5]])


def test_r06d_probabilities_with_zeros():
    probs = [[0.9, 0.1, 0.0], [0.0, 0.95, 0.05], [0.2, 0.0, 0.8], [0.85, 0.15, 0.0]]
    fit = fit_temperature(tsmix.logits_from_probs(probs), [0, 1, 2, 1])
    assert (fit.temperature, fit.nll) == (approx(1.6359016699076, 1e-4), near(0.52482069769137))


def test_r07c_three_errors_that_are_confused():
    for form in both_forms(binary(0.55, *np.arange(91, 100) / 100)):
        errors = adaptive, ece, tsmix.average_calibration_error
        assert [error(form, [0] + [1] * 9, num_bins=5) for error in errors] == near(
            [0.082, 0.1, 0.3]
        )


@pytest.mark.parametrize("label", [3, -1])
def test_r09ab_labels_out_of_range(label):
    with pytest.raises(ValueError, match=rf"label {label} in row 1.*3 classes.*mask"):
        nll(THREE, [0, label])
    assert np.isnan(jax.jit(nll)(THREE, np.array([0, label])))


def test_r09d_ignored_label():
    logits, labels = [THREE, [[0.0, 0.0, 5.0], [9.0, 9.0, 9.0]]], np.array([[0, 1], [2, 255]])
    assert nll(logits, labels, mask=labels != 255) == near(0.2448922117366)
    state = tsmix.update_metrics(tsmix.init_metrics(), logits, labels, mask=labels != 255)
    assert tsmix.compute_metrics(state)["n"] == 3


def test_r09e_every_row_ignored():
    labels = np.array([-100, -100])
    with pytest.raises(ValueError, match="no example is left: mask"):
        ece(THREE, labels, mask=labels != -100)
    assert np.isnan(jax.jit(ece)(THREE, labels, mask=labels != -100))


def test_r10a_impossible_class():
    loss = jax.value_and_grad(lambda z: tsmix.softmax_cross_entropy(z, [[0.7, 0.0, 0.3]])[0])
    value, gradient = loss(jnp.array([[1.0, -INF, 0.0]]))
    assert value == near(0.61326168751822)
    assert gradient[0].tolist() == near([0.031058578630005, 0.0, -0.031058578630005])


def test_r10c_impossible_true_class():
    logits, labels = np.array([[2.0, 0.0, -INF]] * 4), np.array([0, 0, 1, 2])
    with pytest.raises(ValueError, match="true class of row 3 probability 0"):
        fit_temperature(logits, labels)
    fit = jax.jit(fit_temperature)(logits, labels)
    assert np.isnan(fit.temperature) and fit.nll == INF == nll(logits, labels)


def test_r10d_nan():
    logits, labels = np.array([[1.0, 0.0], [np.nan, 0.0]]), np.array([0, 0])
    with pytest.raises(ValueError, match="NaN in row 1"):
        ece(logits, labels)
    assert np.isnan(jax.jit(ece)(logits, labels))


def test_r11a_ties_share_a_bin():
    for form in both_forms(binary(*[0.8] * 8)):
        assert adaptive(form, [1] * 6 + [0] * 2, num_bins=4) == near(0.05)


def test_r12b_the_remainder_is_kept():
    for form in both_forms(binary(0.55, 0.6, 0.65, 0.7, 0.8, 0.9, 0.99)):
        assert adaptive(form, [0] * 7, num_bins=3) == near(0.74142857142857)
        bins = tsmix.reliability_bins(form, [0] * 7, num_bins=3, binning="equal_mass")
        assert sorted(bins.count.tolist()) == [2, 2, 3]


def test_r13a_float16():
    logits, labels = np.float16([[7, 0]] * 4000), [0, 0, 0, 1] * 1000
    assert ece(logits, labels) == near(0.2490889488056)
    assert tsmix.reliability_bins(logits, labels).count.sum() == 4000


def test_r13c_counts_past_float32():
    logits = tsmix.logits_from_probs(binary(*[0.875] * 4))
    state = tsmix.update_metrics(tsmix.init_metrics(), logits, [1, 1, 1, 0])
    for _ in range(23):
        state = tsmix.merge_metrics(state, state)
    state = tsmix.update_metrics(state, logits[:1], [1])
    for compute in (tsmix.compute_metrics, jax.jit(tsmix.compute_metrics)):
        assert int(compute(state)["n"]) == 33554433
        assert compute(state)["ece"] == approx(0.12499999254942, abs=1e-6)


def test_r14a_batches_are_not_averaged():
    logits, state = tsmix.logits_from_probs(binary(*[0.75] * 3)), tsmix.init_metrics(num_bins=10)
    state = tsmix.update_metrics(tsmix.update_metrics(state, logits, [1, 1, 1]), logits[:1], [0])
    assert tsmix.compute_metrics(state)["ece"] == near(0)


def test_r15a_odd_batch():
    x, y = tsmix.mixup(jax.random.key(0), np.eye(3).tolist(), [0, 1, 2], num_classes=3)
    assert x.shape == (3, 3) and (x == y).all() and (x >= 0).all()
    assert x.sum(1).tolist() == near([1, 1, 1])


def test_r15b_batch_of_one():
    x, y = tsmix.mixup(jax.random.key(0), [[2.0, -1.0]], [1], num_classes=3, d=4)
    assert (x[0].tolist(), y[0].tolist()) == (near([2, -1]), near([0, 1, 0]))


def test_r16b_uint8():
    images = np.uint8([[250, 1], [200, 2], [255, 0]])
    x, y = tsmix.mix_examples(images, [0, 1, 0], [[0, 1, 2]], [[0.5, 0.3, 0.2]], num_classes=2)
    assert (x[0].tolist(), y[0].tolist(), x.dtype) == (
        near([236, 1.1]),
        near([0.7, 0.3]),
        "float32",
    )


@pytest.mark.parametrize(
    ("d", "alpha", "variance", "share"), [(1, 0.2, 0.178571, 0.33669), (4, 1.0, 0.026667, 0.3439)]
)
def test_r17ab_weights(d, alpha, variance, share):
    weights = tsmix.sample_simplex(jax.random.key(0), d, (20000,), alpha=alpha)
    assert weights.shape == (20000, d + 1)
    for column in np.asarray(weights).T:
        assert (column.mean(), (column < 0.1).mean()) == approx((1 / (d + 1), share), abs=0.015)
        assert column.var() == approx(variance, abs=0.003)


def test_r17cd_alpha_that_is_not_positive():
    with pytest.raises(ValueError, match="alpha"):
        tsmix.mixup(jax.random.key(0), [[1.0], [5.0]], [0, 1], num_classes=2, alpha=0.0)
    with pytest.raises(ValueError, match="alpha"):
        tsmix.sample_simplex(jax.random.key(0), 1, (4,), alpha=-1.0)


def test_r18a_a_repeated_class_adds_up():
    _, labels = tsmix.mix_examples(
        [0.0] * 3, [0, 2, 0], [[0, 1, 2]], [[0.6, 0.3, 0.1]], num_classes=3
    )
    assert tsmix.softmax_cross_entropy([[1.5, -0.5, 0.2]], labels)[0] == near(0.73207584722152)


def test_r19a_each_device_mixes_differently():
    def mix(key, x):
        key = jax.random.fold_in(key, jax.lax.axis_index("devices"))
        return tsmix.mixup(key, x, jnp.arange(4), num_classes=4)[0]

    mapped = jax.pmap(mix, "devices", in_axes=(None, 0))
    first, again = (np.asarray(mapped(jax.random.key(0), np.stack([np.eye(4)] * 2))) for _ in "12")
    assert (first[0] != first[1]).any() and (first == again).all()
