import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.own_model import OwnModel, blobs, fit
from tsmix import training

APPLY = jax.jit(OwnModel().apply, static_argnums=2, static_argnames="mutable")


@pytest.fixture(scope="module")
def variables():
    return jax.device_get(fit(d=4, epochs=4).variables)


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
