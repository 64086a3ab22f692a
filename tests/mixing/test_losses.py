import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference

INF, NAN = np.inf, np.nan
loss = tsmix.softmax_cross_entropy


class TestJittedAndNot(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_matches_float64_for_hard_and_soft_labels(self):
        for classes in (4, 50):
            logits, labels = reference.predictions(0, classes=classes)
            soft = np.random.default_rng(1).dirichlet(np.ones(classes), 200).astype(np.float32)
            for target in (labels, soft):
                expected = reference.losses(logits, target)
                assert_allclose(self.variant(loss)(logits, target), expected, 1e-5, 1e-6)

    @chex.variants(with_jit=True, without_jit=True)
    def test_bad_rows_are_nan_and_the_others_unharmed(self):
        logits = np.float32([[0, 0], [NAN, 0], [INF, 0], [-INF, -INF], [0, 0], [0, 0], [0, 0]])
        losses = self.variant(loss)(logits, np.array([0, 1, 1, 0, 2, -1, -100]))
        assert_allclose(losses, [np.log(2)] + [NAN] * 6, rtol=1e-6)
        soft = np.float32([[0.5, 0.5], [0.5, 0.6], [1.5, -0.5], [NAN, 1], [0, 0]])
        losses = self.variant(loss)(np.zeros((5, 2), np.float32), soft)
        assert_allclose(losses, [np.log(2)] + [NAN] * 4, rtol=1e-6)


def test_a_bad_label_spoils_the_gradient_too():
    gradient = jax.grad(lambda z: loss(z, [0, 7]).sum())(jnp.zeros((2, 3)))
    assert np.isfinite(gradient[0]).all() and np.isnan(gradient[1]).all()


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_labels_do_not_wrap(dtype):
    assert np.isnan(loss([[0.0, 1.0]], np.array([2**32 + 1], dtype))[0])


def test_narrow_labels_with_many_classes():
    assert_allclose(loss(np.zeros((1, 300)), np.uint8([255])), [np.log(300)], rtol=1e-6)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("labels", [[2, -100], [[0.0, 0.0, 1.0], [NAN] * 3]])
def test_gradient_with_impossible_classes_and_masked_rows(differentiate, labels):
    logits = jnp.array([[1.0, -INF, 0.0], [NAN, INF, 0.0]])

    def total(z):
        return loss(z, labels, mask=[True, False]).sum()

    p = reference.softmax([1.0, 0.0])[0]
    assert_allclose(differentiate(total)(logits), [[p, 0, -p], [0, 0, 0]], rtol=1e-6)
    assert np.isfinite(jax.hessian(total)(logits)).all()


def test_impossible_true_class_costs_infinity_with_a_finite_gradient():
    for labels in (1, [0.0, 1.0]):
        value, gradient = jax.value_and_grad(loss)(jnp.array([0.0, -INF]), labels)
        assert value == INF
        assert_array_equal(gradient, [1, -1])


def test_second_derivatives_match_finite_differences():
    logits, labels = reference.predictions(0, rows=5)
    with jax.enable_x64():
        check_grads(lambda z: loss(z, labels), (jnp.asarray(logits, jnp.float64),), order=2)


def test_label_smoothing_matches_optax():
    logits, labels = reference.predictions(0)
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(np.eye(4)[labels], 0.1))
    assert_allclose(loss(logits, labels, label_smoothing=0.1), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="label_smoothing"):
        loss(logits, labels, label_smoothing=1.5)
    assert np.isnan(jax.jit(loss)(logits, labels, label_smoothing=-0.1)).all()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_logits_are_computed_in_float32(dtype):
    logits, labels = reference.predictions(0)
    narrow = jnp.asarray(logits, dtype)
    assert loss(narrow, labels).dtype == jnp.float32
    assert_allclose(loss(narrow, labels), reference.losses(narrow, labels), 1e-5, 1e-6)


def test_any_batch_shape():
    logits, labels = reference.predictions(0, rows=24)
    flat = loss(logits, labels)
    assert_allclose(loss(logits.reshape(2, 3, 4, 4), labels.reshape(2, 3, 4)).ravel(), flat, 1e-6)
    assert_allclose(loss(logits[0], labels[0]), flat[0], 1e-6)
    assert loss(logits[:0], labels[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("logits", "labels", "mask", "error", "message"),
    [
        (np.zeros((3, 2)), [0], None, ValueError, r"\(1,\).*\(3, 2\)"),
        (np.zeros((3, 2)), [0.0, 1.0, 1.0], None, TypeError, "must be integers"),
        ([1.0, -2.0, 3.0], [0, 1, 0], None, ValueError, "logits_from_binary"),
        (np.zeros((3, 2)), [0, 1, 1], [1, 2, 0], ValueError, "mask must be boolean"),
        (np.zeros((3, 2)), [0, 1, 1], [True], ValueError, "mask must have shape"),
        (np.zeros((1, 2)), ["cat"], None, TypeError, "labels must hold real numbers"),
        (np.zeros((1, 2), complex), [0], None, TypeError, "logits must hold real numbers"),
        ([[0.0, 1.0], [0.0]], [0, 0], None, ValueError, "rectangular"),
        (tsmix.Probabilities([[0.5, 0.5]]), [0], None, TypeError, "logits_from_probs"),
    ],
)
def test_nothing_broadcasts_or_converts_silently(logits, labels, mask, error, message):
    with pytest.raises(error, match=message):
        loss(logits, labels, mask=mask)


def test_logits_from_probs_keeps_tiny_values_and_zeros():
    assert_allclose(tsmix.logits_from_probs([1.0, 1e-60, 0.0]), [0, np.log(1e-60), -INF], 1e-6)
    gradient = jax.grad(lambda p: loss(tsmix.logits_from_probs(p), 0))(jnp.array([0.5, 0.5, 0.0]))
    assert_allclose(gradient, [-1, 1, 0])
    assert np.isnan(jax.jit(tsmix.logits_from_probs)(jnp.array([0.9, 0.9]))).all()
    assert tsmix.logits_from_probs([[1.0, 0.0], [NAN, 7.0]], mask=[True, False])[0, 0] == 0
