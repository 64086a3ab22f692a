import functools

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference


def assert_metrics(state, logits, labels, repeats=1):
    metrics = tsmix.compute_metrics(state)
    assert metrics.pop("n") == len(labels) * repeats
    expected = {key: formula(logits, labels) for key, formula in reference.FORMULAS.items()}
    assert metrics.keys() == expected.keys()
    for key, value in expected.items():
        assert_allclose(metrics[key], value, atol=1e-6, rtol=0, err_msg=key)


class TestJittedAndNot(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_any_split_into_batches(self):
        update = self.variant(tsmix.update_metrics)
        for seed in range(3):
            logits, labels = reference.predictions(seed)
            parts = np.random.default_rng(seed).integers(0, 5, 200)
            states = [tsmix.init_metrics()] * 2
            for part in range(6):  # the last is empty
                mask = parts == part
                padded = np.where(mask[:, None], logits, np.nan)
                states[part % 2] = update(states[part % 2], padded, labels, mask=mask)
            assert_metrics(self.variant(tsmix.merge_metrics)(*states), logits, labels)


def test_psum_merges_devices_with_soft_labels():
    logits, _ = reference.predictions(0)
    soft = np.float32(reference.softmax(logits / 2))

    @functools.partial(jax.pmap, axis_name="d", out_axes=None)
    def evaluate(logits, labels):
        return jax.lax.psum(tsmix.update_metrics(tsmix.init_metrics(), logits, labels), "d")

    assert_metrics(evaluate(logits.reshape(8, 25, 4), soft.reshape(8, 25, 4)), logits, soft)


def test_weights_and_probabilities_give_what_evaluate_does():
    logits, labels = reference.predictions(0)
    weights, state = np.random.default_rng(0).uniform(0, 3, 200), tsmix.init_metrics()
    for rows in (slice(70), slice(70, None)):
        probs = tsmix.Probabilities(reference.softmax(logits[rows]))
        state = tsmix.update_metrics(state, probs, labels[rows], weights=weights[rows])
    found = {key: float(value) for key, value in tsmix.compute_metrics(state).items()}
    assert found == pytest.approx(tsmix.evaluate(logits, labels, weights=weights), abs=1e-5)
    with pytest.raises(ValueError, match="bad value"):
        tsmix.compute_metrics(tsmix.update_metrics(state, logits, labels, weights=-weights))


def test_a_hundred_million_rows():
    """Twenty thousand additions of one batch: rounding errors all lean the same way."""
    logits, labels = reference.predictions(0, rows=5000)
    batch = tsmix.update_metrics(tsmix.init_metrics(), logits, labels)

    def add_up(batch):
        return jax.lax.fori_loop(1, 20_000, lambda _, x: tsmix.merge_metrics(x, batch), batch)

    # Optimised as in a user's program; the suite's quickly compiled code is three times as slow.
    state = jax.jit(add_up, compiler_options={"xla_backend_optimization_level": 3})(batch)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tsmix.init_metrics())
    assert_metrics(state, logits, labels, repeats=20_000)
    for _ in range(6):
        state = tsmix.merge_metrics(state, state)
    assert tsmix.compute_metrics(state)["n"] == 6_400_000_000


def test_adaptive_error_of_a_calibrated_model_is_close():
    logits, labels = reference.predictions(0, rows=50_000, temperature=1)
    metrics = tsmix.compute_metrics(tsmix.update_metrics(tsmix.init_metrics(), logits, labels))
    assert_allclose(metrics["adaptive_ce"], reference.binned("adaptive", logits, labels), atol=3e-4)


@pytest.mark.parametrize(("logits", "label"), [([np.nan, 0.0], 0), ([0.0, 0.0], -1)])
def test_a_bad_value_is_never_forgotten(logits, label):
    state = tsmix.update_metrics(tsmix.init_metrics(), [logits], [label])
    state = tsmix.update_metrics(state, [[0.0, 1.0]], [0])
    with pytest.raises(ValueError, match="bad value"):
        tsmix.compute_metrics(state)
    traced = jax.jit(tsmix.compute_metrics)(state)
    assert all(np.isnan(value) for key, value in traced.items() if key != "n")


def test_an_infinite_loss_is_not_a_bad_value():
    state = tsmix.update_metrics(tsmix.init_metrics(), [[0.0, -np.inf]], [1])
    metrics = tsmix.compute_metrics(tsmix.update_metrics(state, [[0.0, -np.inf]], [0]))
    assert (metrics["nll"], metrics["ece"]) == (np.inf, 0.5)


def test_empty_and_mismatched_states():
    with pytest.raises(ValueError, match="no example"):
        tsmix.compute_metrics(tsmix.init_metrics())
    assert np.isnan(jax.jit(tsmix.compute_metrics)(tsmix.init_metrics())["ece"])
    with pytest.raises(ValueError, match="15 bins and b has 10"):
        tsmix.merge_metrics(tsmix.init_metrics(), tsmix.init_metrics(num_bins=10))
