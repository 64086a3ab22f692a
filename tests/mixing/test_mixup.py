import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tsmix
from tests.support import reference


@pytest.fixture
def key():
    return jax.random.key(0)


def mixing_matrix(key, rows, **options):
    """With the identity as input, each output row shows its weights."""
    return tsmix.mixup(key, jnp.eye(rows), jnp.arange(rows), num_classes=max(rows, 2), **options)


@pytest.mark.parametrize(("d", "alpha"), [(1, 1.0), (4, 1.0), (2, 0.3), (2, 8.0)])
def test_each_weight_follows_its_beta_law(key, d, alpha):
    weights = np.asarray(tsmix.sample_simplex(key, d, (20_000,), alpha=alpha))
    for column in weights.T:
        assert stats.kstest(column, stats.beta(alpha, d * alpha).cdf).statistic < 0.015


@pytest.mark.parametrize("alpha", [1e-37, 1e-4, 1e30])
def test_extreme_alpha_stays_on_the_simplex(key, alpha):
    weights = tsmix.sample_simplex(key, 2, (20_000,), alpha=alpha)
    assert_allclose(weights.sum(-1), 1, rtol=1e-6)
    assert_allclose(weights.mean(0), 1 / 3, atol=0.015)


@jax.jit
def with_traced_alpha(key, alpha):
    return mixing_matrix(key, 3, alpha=alpha)


@pytest.mark.parametrize("alpha", [0.0, -0.5, np.nan, np.inf])
def test_bad_alpha_raises_or_gives_nan(key, alpha):
    with pytest.raises(ValueError, match="alpha"):
        tsmix.sample_simplex(key, 1, alpha=alpha)
    x, y = with_traced_alpha(key, alpha)
    assert np.isnan(x).all() and np.isnan(y).all()


def test_traced_alpha_draws_the_same(key):
    draw = functools.partial(tsmix.sample_simplex, key, 2, (20_000,))
    for alpha in (1.0, 0.4):
        assert_allclose(jax.jit(draw)(alpha=alpha), draw(alpha=alpha), rtol=1e-5)


class TestJittedAndNot(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_batch_is_mixed_by_a_doubly_stochastic_matrix(self):
        for rows, d in [(2, 4), (7, 1), (7, 20), (7, 0)]:
            x, y = self.variant(functools.partial(mixing_matrix, rows=rows, d=d))(jax.random.key(1))
            assert_array_equal(x, y)
            assert_allclose(np.stack([x.sum(0), x.sum(1)]), 1, rtol=1e-6)
            assert x.min() >= 0 and (x > 0).sum(1).max() <= d + 1


def test_weights_are_per_batch_or_per_example(key):
    for per_example in (False, True):
        own = np.diag(mixing_matrix(key, 50, per_example=per_example)[0])
        assert (len(np.unique(own[own < 0.9999])) > 1) == per_example


def test_every_partner_is_equally_likely(key):
    mean = jax.vmap(lambda k: mixing_matrix(k, 4, d=2)[0])(jax.random.split(key, 20_000)).mean(0)
    assert_allclose(mean, np.eye(4) / 3 + 2 / 3 / 4, atol=0.01)


def test_pytrees_are_mixed_alike_and_keep_floating_dtypes(key):
    column = np.arange(5)
    inputs = {"a": column.astype(np.uint8), "b": [jnp.ones((5, 2), jnp.bfloat16), column * 2.0]}
    mixed, labels = tsmix.mixup(key, inputs, column, num_classes=5, d=2)
    assert (mixed["a"].dtype, mixed["b"][0].dtype) == (jnp.float32, jnp.bfloat16)
    assert_allclose(mixed["a"], labels @ column, rtol=1e-6)
    assert_allclose(mixed["b"][1], 2 * mixed["a"], rtol=1e-6)
    assert labels.dtype == jnp.float32


@pytest.mark.parametrize("per_example", [False, True])
def test_padding_changes_nothing(key, per_example):
    x, y = reference.predictions(0, rows=5)
    options = {"num_classes": 4, "d": 3, "per_example": per_example}
    padded = np.pad(x, ((0, 3), (0, 0)), constant_values=np.nan), np.pad(y, (0, 3), "constant")
    mixed = tsmix.mixup(key, *padded, mask=np.arange(8) < 5, **options)
    for ours, expected in zip(mixed, tsmix.mixup(key, x, y, **options), strict=True):
        assert_allclose(ours[:5], expected, rtol=1e-6)
        assert np.isfinite(ours).all()


def test_masked_rows_anywhere_are_nobodys_partner(key):
    mask = np.array([False, True, True, False, True, False, True])
    x, _ = mixing_matrix(key, 7, d=5, mask=mask)
    assert_allclose(x.sum(0), mask, rtol=1e-6)


def test_multi_hot_labels_are_mixed_as_inputs_are(key):
    tags = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0], [0, 0, 0]])
    inputs, labels = tsmix.mixup(key, tags, tags, num_classes=3, d=2)
    assert_array_equal(labels, inputs)
    inputs, labels = tsmix.mix_examples(tags, tags > 0, [[0, 3]], [[0.75, 0.25]], num_classes=3)
    assert labels.tolist() == [[0.75, 0.75, 0]]
    assert np.isnan(tsmix.mixup(key, tags, 2 * tags, num_classes=3, d=0)[1][:3]).all()


def test_a_bad_label_gives_nan(key):
    assert np.isnan(tsmix.mixup(key, np.eye(3), [0, -1, 2], num_classes=3)[1][1]).all()


def test_given_partners_are_checked():
    indices, weights = [[0, 1], [0, 2], [0, -1], [0, 1]], [[0.5, 0.5]] * 3 + [[0.5, 0.7]]
    x, y = tsmix.mix_examples([2.0, 4.0], [0, 1], indices, weights, num_classes=2)
    assert_array_equal(x, [3, np.nan, np.nan, np.nan])
    assert np.isnan(y[1:]).all()


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ((np.ones(3), np.ones(2)), {}, ValueError, "share their first axis"),
        (np.ones(4), {}, ValueError, r"labels of shape \(3,\)"),
        (np.ones(3), {"d": -1}, ValueError, "d must be at least 0"),
        (np.ones(3), {"d": 1.5}, TypeError, "d must be a Python integer"),
    ],
)
def test_bad_arguments(key, inputs, options, error, message):
    with pytest.raises(error, match=message):
        tsmix.mixup(key, inputs, [0, 1, 0], num_classes=2, **options)


@pytest.mark.parametrize("regmixup", [False, True])
def test_mixup_loss_is_the_mean_loss_of_the_mixed_batch(key, regmixup):
    x, y = reference.predictions(0, rows=9)
    options = {"num_classes": 4, "d": 2, "alpha": 0.5}
    mixed, soft = tsmix.mixup(key, x, y, **options)
    expected = reference.nll(np.sin(mixed), soft) + regmixup * reference.nll(np.sin(x), y)
    loss, rows = tsmix.mixup_loss(
        key, lambda x: (jnp.sin(x), len(x)), x, y, regmixup=regmixup, has_aux=True, **options
    )
    assert_allclose(loss, expected, rtol=1e-5)
    assert rows == 9 * (1 + regmixup)


@pytest.mark.parametrize(("regmixup", "alpha"), [(False, 1), (True, 10)])
def test_the_default_alpha_is_each_methods_own(key, regmixup, alpha):
    batch, options = reference.predictions(0, rows=9), {"num_classes": 4, "regmixup": regmixup}
    expected = tsmix.mixup_loss(key, jnp.sin, *batch, alpha=alpha, **options)
    assert tsmix.mixup_loss(key, jnp.sin, *batch, **options) == expected


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_masked_rows_get_no_gradient_and_spoil_none(key, differentiate):
    def loss(w, x, y, mask):
        options = {"num_classes": 4, "alpha": 1, "mask": mask, "regmixup": True}
        return tsmix.mixup_loss(key, lambda x: x @ w, x, y, **options)

    x, y = reference.predictions(0, rows=6)
    x[4:], y[4:] = np.nan, -100
    d_w, d_x = jax.jit(differentiate(loss, (0, 1)))(jnp.eye(4), x, y, np.arange(6) < 4)
    assert_allclose(d_w, jax.jit(differentiate(loss))(jnp.eye(4), x[:4], y[:4], None), 1e-5, 1e-6)
    assert_array_equal(d_x[4:], 0)
    assert loss(jnp.eye(4), x, y, np.zeros(6, bool)) == 0


def test_an_empty_batch_has_no_loss(key):
    assert tsmix.mixup_loss(key, lambda x: x, np.zeros((0, 2)), [], num_classes=2, d=0) == 0


def test_the_weights_have_their_gradient_in_alpha_at_one(key):
    def variance(alpha):
        return tsmix.sample_simplex(key, 2, (20_000,), alpha=alpha).var()

    # Var = 2 / (9 (3 alpha + 1)).
    assert_allclose(jax.jit(jax.grad(variance))(1.0), -2 / 3 / 16, rtol=0.03)


def test_a_key_draws_what_it_did_in_the_first_release(key):
    expected = [[0.176382, 0.0, 0.823618], [0.0, 1.0, 0.0], [0.823618, 0.0, 0.176382]]
    assert_allclose(with_traced_alpha(key, 1.0)[0], expected, atol=1e-6)


def tagged(rows=6, length=3):
    logits, labels = reference.predictions(0, rows=rows * length)
    return logits.reshape(rows, length, 4), labels.reshape(rows, length)


def test_labels_of_tokens_mix_with_their_rows(key):
    x, y = tagged()
    kept = np.arange(6) != 2
    matrix, _ = mixing_matrix(key, 6, d=2, mask=kept)
    expected = [np.einsum("ij,jtk->itk", matrix, values)[kept] for values in (x, np.eye(4)[y])]
    options = {"num_classes": 4, "d": 2, "mask": kept}
    for labels in (y, np.eye(4)[y]):
        for ours, wanted in zip(tsmix.mixup(key, x, labels, **options), expected, strict=True):
            assert_allclose(np.asarray(ours)[kept], wanted, atol=1e-6)
    loss = jax.jit(lambda: tsmix.mixup_loss(key, lambda x: x, x, y, **options))()
    assert_allclose(loss, reference.nll(*(x.reshape(-1, 4) for x in expected)), rtol=1e-5)


def test_a_token_keeps_the_share_of_a_masked_partner(key):
    x, y = tagged()
    kept = np.arange(3) < np.array([3, 1, 0, 2, 3, 1])[:, None]
    shares = np.asarray(mixing_matrix(key, 6, d=2, mask=kept.any(1))[0])[:, :, None] * kept
    shares += np.eye(6)[:, :, None] * (1 - shares.sum(1, keepdims=True))
    mixed = [np.einsum("ijt,jtk->itk", shares, values)[kept] for values in (x, np.eye(4)[y])]
    expected = reference.nll(x[kept], y[kept]) + reference.nll(*mixed)
    x[~kept], y[~kept] = np.nan, -100

    def loss(x):
        return tsmix.mixup_loss(
            key, lambda x: x, x, y, num_classes=4, d=2, alpha=1, mask=kept, regmixup=True
        )

    value, gradient = jax.device_get(jax.jit(jax.value_and_grad(loss))(x))
    assert_allclose(value, expected, rtol=1e-5)
    assert_array_equal(gradient.any(-1), kept)


def test_labels_and_masks_that_could_be_misread(key):
    x, y = tagged(length=4)
    with pytest.raises(ValueError, match="one_hot"):
        jax.eval_shape(lambda: tsmix.mixup_loss(key, lambda x: x, x, y, num_classes=4))
    with pytest.raises(ValueError, match=r"labels of shape \(6, 1\)"):
        tsmix.mixup(key, x, y[:, :1], num_classes=4)
    with pytest.raises(ValueError, match="inputs that begin with those axes"):
        tsmix.mixup(key, x, y[:, :2], num_classes=4, mask=np.ones((6, 2), bool))


def test_mixup_loss_imports_only_what_it_needs(python):
    run = python("-c", "import sys, tsmix; tsmix.mixup_loss; print(*sys.modules)")
    modules = [name.split(".") for name in run.stdout.split()]
    assert {x[2] for x in modules if x[0] == "tsmix" and x[2:]} == {"core", "mixing"}, run.stderr
    assert not {x[0] for x in modules} & {"rich", "flax", "optax", "pyarrow", "matplotlib"}
