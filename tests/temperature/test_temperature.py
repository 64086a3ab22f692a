import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tsmix import FitStatus, fit_temperature


def assert_optimal(logits, labels, rtol=1e-4, **options):
    fit = fit_temperature(logits, labels, **options)
    expected = reference.temperature(logits, labels, **options)
    assert fit.status == FitStatus.CONVERGED
    assert_allclose(fit.temperature, expected, rtol=rtol)
    losses = reference.losses(np.float64(logits) / expected, labels)
    assert_allclose(fit.nll, np.average(losses, **options), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e6, 1e30])
def test_no_bounds(scale):
    logits, labels = reference.predictions(0)
    assert_optimal(logits * np.float32(scale), labels)


def test_hard_problems():
    """Heavy tails, rows of very different scales, almost no mistakes, almost no signal."""
    solved = 0
    for seed in range(300):
        random = np.random.default_rng(seed)
        logits = random.standard_t(random.choice([1, 3, 30]), (200, 4))
        noise = 10 ** random.uniform(-2.5, 1.5) * random.gumbel(size=logits.shape)
        labels = np.argmax(logits + noise, axis=1)
        logits *= 10 ** (random.choice([0, 1, 3]) * random.standard_normal((200, 1)))
        logits = logits.astype(np.float32)
        status = fit_temperature(logits, labels).status
        advantage = np.mean(logits[np.arange(200), labels] - logits.mean(1, dtype=float))
        if (labels == logits.argmax(1)).all():
            assert status == FitStatus.AT_ZERO
        elif advantage <= 0:
            assert status == FitStatus.AT_INFINITY
        else:
            assert_optimal(logits, labels, rtol=3e-4)
            solved += 1
    assert solved > 200


@pytest.mark.parametrize("blocked", [-np.inf, -1e4, -1e9, np.finfo(np.float32).min])
def test_blocked_classes_change_nothing(blocked):
    logits, labels = reference.predictions(0)
    wider = jnp.pad(logits, ((0, 0), (0, 2)), constant_values=blocked)
    value, gradient = jax.value_and_grad(lambda z: fit_temperature(z, labels).temperature)(wider)
    assert_allclose(value, reference.temperature(logits, labels), rtol=1e-5)
    expected = jax.grad(lambda z: fit_temperature(z, labels).temperature)(logits)
    assert_allclose(gradient, np.pad(expected, ((0, 0), (0, 2))), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("shape", [(300_001, 8), (7_001, 300)])
def test_large_problems_go_in_blocks_from_a_warm_start(shape):
    logits, labels = reference.predictions(0, *shape)
    assert_optimal(logits, labels, rtol=1e-5)
    labels[::16] = logits[::16].argmax(1)  # the warm start's rows now have no optimum
    assert_optimal(logits, labels, rtol=1e-5)


def test_soft_labels_give_the_oracle():
    logits, _ = reference.predictions(0)
    fit = fit_temperature(logits, reference.softmax(logits / 3.7))
    assert_allclose(fit.temperature, 3.7, rtol=1e-5)


def test_fractional_weights():
    assert_optimal(*reference.predictions(0), weights=np.random.default_rng(0).random(200))


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_at_infinity_the_limit_is_reached_and_the_order_kept(scale):
    logits, _ = reference.predictions(0)
    logits[:, 3] = -np.inf
    logits, labels = logits * np.float32(scale), logits[:, :3].argmin(1)
    fit = fit_temperature(logits, labels)
    scaled = tsmix.apply_temperature(logits, fit.temperature)
    assert fit.status == FitStatus.AT_INFINITY and not fit.converged
    assert_allclose([fit.nll, reference.nll(scaled, labels)], np.log(3), atol=2e-6)
    assert_array_equal(scaled.argmax(1), logits.argmax(1))


def test_a_slope_of_exactly_zero_is_at_infinity():
    assert fit_temperature([[0.3, 0.1]] * 6, [0, 1] * 3).status == FitStatus.AT_INFINITY


def test_ties_at_the_top_count_as_correct():
    fit = fit_temperature([[1.0, 1.0, 0.0], [2.0, 0.0, 0.0]], [1, 0])
    assert (fit.status, fit.temperature) == (FitStatus.AT_ZERO, 1)


def test_vmap_keeps_each_problems_status():
    logits, labels = reference.predictions(0)
    problems = [
        (logits, labels),
        (logits, logits.argmin(1)),
        (logits, logits.argmax(1)),
        (0 * logits, labels),
        (logits, labels - 1),
    ]
    fits = jax.vmap(fit_temperature)(*map(np.stack, zip(*problems, strict=True)))
    assert_array_equal(fits.status, list(FitStatus)[:5])
    assert_allclose(fits.temperature[0], reference.temperature(logits, labels), rtol=1e-5)
    assert_array_equal(fits.temperature[2:], [1, 1, np.nan])


def test_implicit_derivatives_match_finite_differences():
    logits, labels = reference.predictions(0, rows=12)
    random = np.random.default_rng(0)

    def fit(logits, label_logits, weights):
        result = fit_temperature(logits, jax.nn.softmax(label_logits), weights=weights)
        return result.temperature, result.nll

    with jax.enable_x64():
        arguments = np.float64(logits), 4 * np.eye(4)[labels], 1 + random.random(12)
        check_grads(jax.jit(fit), arguments, order=2, eps=1e-5)


def test_gradient_is_zero_on_masked_rows_and_at_the_limits():
    logits, labels = reference.predictions(0)
    gradient = jax.jit(jax.grad(lambda z, y, m: fit_temperature(z, y, mask=m).temperature))
    mask = np.arange(200) < 150
    result = gradient(np.where(mask[:, None], logits, np.nan), labels, mask)
    assert_array_equal(result[150:], 0)
    # T(c z) = c T(z), so by Euler's theorem z . dT/dz = T.
    expected = reference.temperature(logits[:150], labels[:150])
    assert_allclose(np.sum(result * logits), expected, rtol=1e-4)
    for limit in (logits.argmax(1), logits.argmin(1)):
        assert_array_equal(gradient(logits, limit, mask), 0)
    assert np.isnan(gradient(logits, labels - 1, mask)).any()


def test_a_zero_weight_excuses_an_impossible_label():
    logits, labels = reference.predictions(0)
    logits[0, labels[0]] = -np.inf
    fit = fit_temperature(logits, labels, weights=np.arange(200) > 0)
    assert_allclose(fit.temperature, reference.temperature(logits[1:], labels[1:]), rtol=1e-5)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_gradient_in_the_temperature_with_impossible_classes_and_masked_rows(differentiate):
    def loss(temperature):
        logits = tsmix.apply_temperature([[2.0, -np.inf, 0.0], [np.nan] * 3], temperature)
        return tsmix.softmax_cross_entropy(logits, [0, 0], mask=[True, False]).sum()

    assert_allclose(differentiate(loss)(2.0), reference.softmax([1.0, 0.0])[1] / 2, rtol=1e-6)


@pytest.mark.parametrize("temperature", [0.0, -1.0, np.nan, np.inf])
def test_bad_temperature(temperature):
    with pytest.raises(ValueError, match="temperature must be positive"):
        tsmix.apply_temperature([1.0, 2.0], temperature)
    assert np.isnan(jax.jit(tsmix.apply_temperature)(jnp.ones(2), temperature)).all()
