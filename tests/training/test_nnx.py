"""NNX modules in the built-in loop, against NNX's own loop on one device."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.own_model import ADAM, blobs
from tsmix import training

KEY = jax.random.key(0)
SGD = optax.sgd(0.1)
INPUTS, LABELS = blobs(21)  # which eight devices do not divide
ERM = training.Objective()


class Calls(nnx.Variable):
    pass


class PairNorm(nnx.BatchNorm):
    def __call__(self, x):
        return super().__call__(x.reshape(-1, 4)).reshape(x.shape)


class Block(nnx.Module):
    def __init__(self, rate, rngs):
        self.dense = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(jnp.tanh(self.norm(self.dense(x))))


class Net(nnx.Module):
    """With stacked layers, a list, a tied weight, a subclass, a counter and plain arrays."""

    def __init__(self, rate=0.0, seed=0):
        rngs = nnx.Rngs(seed)
        self.stem = nnx.List([nnx.Linear(5, 8, rngs=rngs), PairNorm(4, rngs=rngs)])
        self.blocks = nnx.vmap(lambda rngs: Block(rate, rngs))(rngs.split(2))
        self.head = nnx.Linear(8, 2, rngs=rngs)
        self.tied = self.head.kernel
        self.calls = Calls(jnp.int32(0))
        self.floor = jnp.full(2, -jnp.inf)
        self.key = jax.random.key(7)

    def __call__(self, x):
        self.calls[...] += 1
        x = self.stem[1](self.stem[0](x)) + jax.random.normal(self.key, (8,))
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return jnp.maximum(self.head(x) + x**2 @ self.tied / 9, self.floor)


def make_step(net, optimizer=SGD, devices=8, **options):
    options = options or {"objective": ERM}
    devices = jax.devices()[:devices]
    return training.make_train_step(net, optimizer, num_classes=2, devices=devices, **options)


def after_steps(net, count=2, devices=8):
    step, state = make_step(net, devices=devices), training.init_state(KEY, net, SGD, INPUTS)
    for _ in range(count):
        state, _ = step(state, (INPUTS, LABELS), KEY)
    return jax.device_get(state.variables)


@nnx.jit
def own_step(net, optimizer):
    def loss(net):
        return optax.softmax_cross_entropy_with_integer_labels(net(INPUTS), LABELS).mean()

    optimizer.update(net, nnx.grad(loss)(net))


@pytest.mark.parametrize("devices", [1, 8])
def test_steps_and_predictions_are_those_of_nnxs_own_loop(devices):
    net, own = Net(), Net()
    variables = after_steps(net, devices=devices)
    assert net.calls[...] == 0 and type(net.stem[1]) is PairNorm
    optimizer = nnx.Optimizer(own, SGD, wrt=nnx.Param)
    for _ in range(2):
        own_step(own, optimizer)

    nnx.update(net, *variables.values())
    arrays = (nnx.state(x, (nnx.Param, nnx.BatchStat, Calls)) for x in (net, own))
    chex.assert_trees_all_close(*arrays, rtol=1e-4, atol=1e-5)
    found = [training.predict(Net(), x, INPUTS) for x in (variables, nnx.state(own))]
    own.eval()
    assert_allclose(found, [own(INPUTS)] * 2, atol=1e-4)


def test_a_run_with_dropout_resumes_exactly_and_its_checkpoint_predicts(tmp_path):
    def fit(epochs, rate=0.3, **options):
        net = Net(rate)
        state = training.init_state(KEY, net, ADAM, INPUTS)
        step = make_step(net, ADAM, d=5)
        return training.train(KEY, step, state, INPUTS, LABELS, epochs=epochs, **options)

    fit(2, checkpoint_dir=tmp_path)
    seen = []
    resumed = fit(4, checkpoint_dir=tmp_path, on_progress=seen.append)
    assert [progress.step for progress in seen] == [3, 4]
    chex.assert_trees_all_equal(resumed, fit(4))

    net, saved = Net(0.3), training.load_variables(tmp_path / "step-4")
    fresh = training.reestimate_batch_stats(net, saved, INPUTS)
    assert_array_equal(net.stem[1].mean[...], 0)
    stem = saved["params"]["stem"]["0"]
    hidden = (np.float64(INPUTS) @ stem["kernel"] + stem["bias"]).reshape(-1, 4)
    assert_allclose(fresh["batch_stats"]["stem"]["1"]["var"], hidden.var(0), rtol=1e-4)
    logits = training.predict(net, resumed.variables, INPUTS)
    assert_allclose(training.predict(net, fresh, INPUTS), logits, atol=1e-5)
    nnx.update(net, *nnx.restore_int_paths(fresh).values())
    net.eval()
    assert_allclose(net(INPUTS), logits, atol=1e-4)


class KeyedByTheCall(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, deterministic=None)

    def __call__(self, x, train, rngs):
        return self.dropout(x, deterministic=not train, rngs=rngs)


class OwnFlag(nnx.Module):
    def __init__(self):
        self.rngs, self.training, self.deterministic = nnx.Rngs(0), False, False

    def __call__(self, x):
        is_on = self.training and not self.deterministic
        return x * self.rngs.bernoulli(0.5, x.shape) if is_on else x


@pytest.mark.parametrize(
    "build",
    [lambda: nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0)), KeyedByTheCall, OwnFlag],
)
def test_dropout_follows_the_key_and_is_on_in_training_alone(build):
    net, ones = build(), jnp.ones((4, 50))
    variables = training.init_state(KEY, net, SGD, ones).variables

    def outputs(mode, seed=0):
        forward = training.ForwardPass(mode, jax.random.key(seed))
        return np.asarray(training.as_apply_fn(net)(variables, ones, forward)[0])

    assert 0.3 < np.mean(outputs("train") == 0) < 0.7
    assert_array_equal(outputs("train"), outputs("train"))
    assert (outputs("train") != outputs("train", seed=1)).any()
    assert_array_equal([outputs("eval"), outputs("batch_stats")], 1)


def test_a_frozen_layer_stays_frozen_but_eval_freezes_nothing():
    rngs = nnx.Rngs(0)
    norm = functools.partial(nnx.BatchNorm, 5, momentum=0.0, rngs=rngs)
    net = nnx.Sequential(norm(use_running_average=True), norm(), nnx.Linear(5, 2, rngs=rngs))
    stats = after_steps(net, 1)["batch_stats"]["layers"]
    assert_array_equal(stats[0]["mean"], 0)
    assert_allclose(stats[1]["mean"], INPUTS.mean(0), rtol=1e-4)
    net.eval()
    assert_allclose(after_steps(net, 1)["batch_stats"]["layers"][0]["var"], INPUTS.var(0), 1e-4)


def test_modules_that_differ_only_in_their_weights_share_a_program():
    assert len({training.as_apply_fn(x) for x in (Net(), Net(seed=1), Net(0.5))}) == 2


def test_missing_variables_are_named():
    params = training.init_state(KEY, Net(), SGD, INPUTS).variables["params"]
    with pytest.raises(ValueError, match=r"variables\['batch_stats'\].*blocks/norm/mean"):
        training.predict(Net(), {"params": params}, INPUTS)
