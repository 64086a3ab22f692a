import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.own_model import OwnModel, blobs, fit
from tsmix import training

APPLY = jax.jit(OwnModel().apply, static_argnums=2, static_argnames="mutable")


@pytest.fixture(scope="module")
def variables():
    return jax.device_get(fit(d=4, epochs=100).variables)


@pytest.mark.parametrize("devices", [1, 8])
def test_every_row_is_predicted_in_order(variables, devices):
    inputs, _ = blobs(103)
    options = {"batch_size": 25, "devices": jax.devices()[:devices]}
    logits = training.predict(OwnModel(0.5), variables, inputs, **options)
    assert_allclose(logits, APPLY(variables, inputs, False), atol=1e-5)

    logits = training.predict(OwnModel(0.5), variables, inputs, use_batch_stats=True, **options)
    expected = [
        APPLY(variables, inputs[start : start + 25], True, mutable="batch_stats")[0]
        for start in range(0, 103, 25)
    ]
    assert_allclose(logits, np.concatenate(expected), atol=1e-4)


@pytest.mark.parametrize("devices", [1, 8])
def test_statistics_are_those_of_all_clean_rows(variables, devices):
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
