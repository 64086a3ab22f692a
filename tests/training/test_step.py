import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support.own_model import ADAM, OwnModel, blobs
from tsmix import training
from tsmix.models import ResNeXt

SGD = optax.sgd(0.1)  # Adam would hide a gradient that is off by the number of devices


def take_steps(model, optimizer, batches, devices, **options):
    key = jax.random.key(0)
    step = training.make_train_step(
        model, optimizer, num_classes=2, devices=jax.devices()[:devices], **options
    )
    state, losses = training.init_state(key, model, optimizer, batches[0][0]), []
    for batch in batches:
        state, metrics = step(state, batch, key)
        losses.append(metrics["loss"])
    return jax.device_get((state.variables, losses))


@pytest.mark.parametrize(("optimizer", "options"), [(SGD, {"d": 4}), (ADAM, {"regmixup": True})])
def test_one_two_and_eight_devices_agree_on_a_users_model(optimizer, options):
    batches = [blobs(500, 0), blobs(500, 1), blobs(3)]  # the last leaves devices with no row
    one, *others = (take_steps(OwnModel(), optimizer, batches, n, **options) for n in (1, 2, 8))
    for other in others:
        chex.assert_trees_all_close(one, other, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("convolutions", ["matmul", "native"])
def test_one_two_and_eight_devices_agree_on_resnext(convolutions):
    model = ResNeXt(2, (1, 1), groups=2, group_width=2, stem_width=2, convolutions=convolutions)
    images = np.random.default_rng(0).standard_normal((500, 10, 10, 3), np.float32)
    batches = [(images, blobs(500)[1])] * 2
    one, *others = (take_steps(model, SGD, batches, n, d=5) for n in (1, 2, 8))
    for other in others:
        chex.assert_trees_all_close(one, other, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"d": 0},
        {"d": 3},
        {"d": 7, "alpha": 0.3, "per_example": True, "label_smoothing": 0.1},
        {"regmixup": True},
    ],
)
def test_a_step_is_gradient_descent_on_mixup_loss(options):
    def apply_fn(variables, inputs, forward):
        return inputs["x"] @ variables["params"], {}

    (x, y), key, weights = blobs(21), jax.random.key(0), jnp.arange(10.0).reshape(5, 2) / 10
    step = training.make_train_step(apply_fn, SGD, num_classes=2, **options)
    state, metrics = step(training.TrainState.create({"params": weights}, SGD), ({"x": x}, y), key)

    mixing_key = jax.random.split(jax.random.fold_in(key, 0))[0]
    loss, gradient = jax.value_and_grad(
        lambda w: tsmix.mixup_loss(mixing_key, lambda x: x @ w, x, y, num_classes=2, **options)
    )(weights)
    assert_allclose(metrics["loss"], loss, rtol=1e-5)
    assert_allclose(state.variables["params"], weights - 0.1 * gradient, atol=1e-6)


def test_the_state_is_donated_and_the_papers_methods_share_one_trace():
    traces = []

    def apply_fn(variables, inputs, forward):
        traces.append(forward.mode)
        return inputs @ variables["params"], {}

    state = training.TrainState.create({"params": jnp.ones((5, 2))}, SGD)
    for d in (0, 1, 2, 4):
        step = training.make_train_step(apply_fn, SGD, num_classes=2, d=d)
        old, (state, _) = state, step(state, blobs(16), jax.random.key(0))
    assert old.variables["params"].is_deleted()
    assert (traces, state.step) == (["train"], 4)


def test_unmixed_tokens_stay_integers():
    def apply_fn(variables, tokens, forward):
        return variables["params"][tokens], {}

    step = training.make_train_step(apply_fn, SGD, num_classes=2, d=0)
    state = training.TrainState.create({"params": jnp.zeros((2, 2))}, SGD)
    state, _ = step(state, (np.arange(2), np.arange(2)), jax.random.key(0))
    assert_allclose(state.variables["params"], 0.05 * (np.eye(2) - 0.5), rtol=1e-6)
