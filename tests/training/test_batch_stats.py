"""Batch norm's statistics, against NumPy's mean and variance of what each layer gets."""

import functools

import chex
import flax
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support.own_model import ADAM, OWN_OBJECTIVE, OwnModel, blobs, first_state, fit, resume
from tsmix import training

KEY = jax.random.key(0)
INPUTS, LABELS = blobs(50)


def assert_suits_clean_inputs(variables):
    hidden = np.float64(INPUTS) @ np.asarray(variables["params"]["Dense_0"]["kernel"])
    stats = variables["batch_stats"]["BatchNorm_0"]
    assert_allclose(stats["mean"], hidden.mean(0), rtol=1e-4, atol=1e-5)
    assert_allclose(stats["var"], hidden.var(0), rtol=1e-4)


@pytest.mark.parametrize("devices", [1, 8])
def test_statistics_are_those_of_all_clean_rows(devices):
    variables = jax.device_get(fit(d=4, epochs=100, batch_stats="running").variables)
    inputs, _ = blobs(103)
    fresh = training.reestimate_batch_stats(
        OwnModel(0.5), variables, inputs, batch_size=25, devices=jax.devices()[:devices]
    )
    hidden = np.float64(inputs) @ variables["params"]["Dense_0"]["kernel"]
    stats = fresh["batch_stats"]["BatchNorm_0"]
    assert_allclose(stats["mean"], hidden.mean(0), rtol=1e-4, atol=1e-5)
    assert_allclose(stats["var"], hidden.var(0), rtol=1e-4)
    assert fresh["params"] is variables["params"]
    # The reason for it: after 4-Mixup the running variance is far too small.
    assert np.median(variables["batch_stats"]["BatchNorm_0"]["var"] / hidden.var(0)) < 0.6


def test_a_frozen_layer_keeps_its_statistics():
    class PartlyFrozen(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=True, epsilon=0, name="frozen")(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.5, name="live")(x)

    inputs, _ = blobs(40)
    variables = PartlyFrozen().init(jax.random.key(0), inputs, False)
    stats = training.reestimate_batch_stats(PartlyFrozen(), variables, inputs)["batch_stats"]
    assert_array_equal(stats["frozen"]["var"], 1)
    assert_allclose(stats["live"]["var"], inputs.var(0), rtol=1e-4)


NEIGHBOURS = {
    "objective": training.Objective(functools.partial(tsmix.neighbor_mixup, num_classes=2)),
    "data": (tsmix.find_neighbors(INPUTS, LABELS, num_neighbors=3), LABELS),
    "batch_size": 25,
}


@pytest.mark.parametrize(
    "options",
    [{}, OWN_OBJECTIVE, NEIGHBOURS, {"wrap": lambda step: lambda *arguments: step(*arguments)}],
    ids=["mixup", "own objective", "neighbours", "hidden step"],
)
def test_train_hands_out_statistics_of_the_clean_inputs(options, tmp_path):
    def on_epoch(_, state):
        assert_suits_clean_inputs(state.variables)

    assert_suits_clean_inputs(fit(on_epoch=on_epoch, checkpoint_dir=tmp_path, **options).variables)
    finished, steps = resume(tmp_path, **options)
    assert not steps
    assert_suits_clean_inputs(finished.variables)


SMOOTHING = training.Objective(lambda key, inputs, labels: (inputs, 0.9 * labels + 0.05))


@pytest.mark.parametrize("options", [{"d": 0}, {"objective": SMOOTHING, "batch_size": 25}])
def test_unchanged_inputs_keep_the_running_averages(options):
    chex.assert_trees_all_equal(fit(**options), fit(batch_stats="running", **options))


def test_a_returned_state_goes_on_exactly_and_a_checkpoint_keeps_the_averages(tmp_path):
    step = training.make_train_step(
        OwnModel(0.1), ADAM, num_classes=2, d=2, devices=jax.devices()[:1]
    )
    run = functools.partial(training.train, KEY, step, inputs=INPUTS, labels=LABELS, batch_size=20)
    chex.assert_trees_all_equal(run(run(first_state(), epochs=2), epochs=4), fit())
    run(first_state(), epochs=4, checkpoint_dir=tmp_path)
    running = jax.device_get(fit(batch_stats="running").variables)
    chex.assert_trees_all_equal(training.load_variables(tmp_path / "step-12"), running)


def test_a_step_that_rescales_is_refused_at_once():
    def wrap(step):
        return lambda state, batch, key: step(state, (batch[0] / 255, batch[1]), key)

    centring = training.Objective(lambda key, inputs, labels: (inputs - 9, labels))
    for options in ({"wrap": wrap}, {"objective": centring, "batch_size": 25}):
        with pytest.raises(ValueError, match=r"rescales its inputs.*before train or in the model"):
            fit(epochs=10**6, **options)
        fit(batch_stats="running", **options)


def test_inputs_that_the_model_does_not_take_are_refused_at_once():
    cropping = training.Objective(lambda key, inputs, labels: (inputs[:, :5], labels))
    with pytest.raises(ValueError, match="cannot be measured on the clean inputs"):
        fit(objective=cropping, data=(np.tile(INPUTS, 2), LABELS), epochs=10**6)


def test_what_is_no_average_is_left_alone():
    class Spectral(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            calls = self.variable("batch_stats", "calls", lambda: np.int32(0))
            calls.value += 1
            first = nn.BatchNorm(use_running_average=not train, name="norm")(x)
            return nn.SpectralNorm(nn.Dense(3), name="spectral")(first, update_stats=train)

    variables = Spectral().init(KEY, INPUTS, False)
    stats = training.reestimate_batch_stats(Spectral(), variables, INPUTS)["batch_stats"]
    assert_allclose(stats.pop("norm")["var"], INPUTS.var(0), rtol=1e-4)
    chex.assert_trees_all_equal(stats, {name: variables["batch_stats"][name] for name in stats})


def test_statistics_that_cannot_be_measured_are_refused():
    class Deaf(nn.Module):
        @nn.compact
        def __call__(self, x, learning=False):
            return nn.BatchNorm(use_running_average=not learning)(x)

    def renormalising(variables, x, forward):
        old = variables["batch_stats"]
        new = {"mean": x.mean(0) / (1 + abs(old["var"])), "var": x.var(0)}
        return x, {"batch_stats": jax.tree.map(lambda a, b: 0.9 * a + 0.1 * b, old, new)}

    variables = Deaf().init(KEY, INPUTS)
    stats = variables["batch_stats"]["BatchNorm_0"]
    run = functools.partial(
        training.reestimate_batch_stats, inputs=INPUTS, devices=jax.devices()[:1]
    )
    with pytest.raises(ValueError, match="no batch norm layer updated"):
        run(Deaf(), variables)
    with pytest.raises(flax.errors.ScopeCollectionNotFound):
        run(Deaf(), {"params": variables["params"]})
    with pytest.raises(ValueError, match='none under "batch_stats"'):
        run(lambda variables, x, forward: (x, {}), {"state": stats})
    with pytest.raises(ValueError, match="reads its stored statistics"):
        run(renormalising, {"batch_stats": stats})
    with pytest.raises(ValueError, match="not finite"):
        run(
            nn.BatchNorm(),
            {"params": variables["params"]["BatchNorm_0"], "batch_stats": stats},
            inputs=INPUTS * np.nan,
        )


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dropout, self.dense = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(5, 8, rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(8, rngs=rngs) for _ in range(2)])

    def __call__(self, x):
        return self.norms[1](self.norms[0](self.dense(self.dropout(x))))


@pytest.mark.parametrize("mode", ["train", "eval", "first frozen"])
def test_an_nnx_module_is_updated_in_place(mode):
    net = NnxNet()
    if mode == "eval":
        net.eval()
    net.norms[0].use_running_average = mode != "train"
    state = training.reestimate_batch_stats(net, nnx.state(net), INPUTS, batch_size=25)
    hidden = np.float64(INPUTS) @ np.asarray(net.dense.kernel[...])
    live = net.norms[int(mode == "first frozen")]
    assert_allclose(live.mean[...], hidden.mean(0), rtol=1e-4, atol=1e-5)
    assert_allclose(live.var[...], hidden.var(0), rtol=1e-4)
    assert_array_equal(state["norms"][1]["var"][...], net.norms[1].var[...])
    assert net.dropout.rate == 0.5 and net.norms[1].use_running_average == (mode == "eval")


def test_an_nnx_module_with_other_variables_or_its_graph_is_refused():
    graph, state = nnx.split(NnxNet())
    doubled = jax.tree.map(lambda x: 2 * x, nnx.state(NnxNet(), nnx.Param))
    with pytest.raises(ValueError, match=r"nnx\.update"):
        training.reestimate_batch_stats(NnxNet(), doubled, INPUTS)
    with pytest.raises(TypeError, match="model must be"):
        training.reestimate_batch_stats(graph, state, INPUTS)
