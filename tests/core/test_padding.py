"""Samples of similar sizes share a compiled program, and padding changes no answer."""

import functools

import chex
import jax
import numpy as np
import pytest

import tsmix
from tests.support import reference

RANDOM = np.random.default_rng(0)
LOGITS = 3 * RANDOM.normal(size=(4000, 7)).astype(np.float32)
LABELS = np.argmax(LOGITS / 2 + RANDOM.gumbel(size=LOGITS.shape), axis=1)
FUNCTIONS = {
    "nll": tsmix.negative_log_likelihood,
    "adaptive_ce": tsmix.adaptive_calibration_error,
    "temperature": tsmix.fit_temperature,
    "probabilities": lambda x, y: tsmix.evaluate(tsmix.Probabilities(reference.softmax(x)), y),
    "histogram": functools.partial(tsmix.fit_calibrator, method="histogram"),
}


@pytest.fixture(scope="module")
def compilations():
    names = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_twenty_numbers_of_rows_compile_once(name, compilations):
    place = jax.device_put
    FUNCTIONS[name](place(LOGITS), place(LABELS))
    before = len(compilations)
    for count in range(1100, 4000, 150):
        FUNCTIONS[name](place(LOGITS[:count]), place(LABELS[:count]))
    assert 0 < before == len(compilations)


@pytest.mark.parametrize("name", ["nll", "adaptive_ce", "temperature", "histogram"])
def test_a_traced_call_which_is_not_padded_agrees(name):
    rows, mask = (
        (LOGITS[:600].reshape(2, 300, 7), LABELS[:600].reshape(2, 300)),
        np.arange(600) % 7 > 0,
    )
    options = {"mask": mask.reshape(2, 300), "weights": 1 + rows[1] % 3}
    traced, direct = (
        f(*jax.device_put(rows), **options) for f in (jax.jit(FUNCTIONS[name]), FUNCTIONS[name])
    )
    if name == "histogram":
        traced, direct = traced.params["values"], direct.params["values"]
    chex.assert_trees_all_close(direct, traced, rtol=1e-4, atol=1e-6)


def test_rows_are_counted_and_named_as_the_caller_has_them():
    logits, labels = LOGITS[:6].reshape(2, 3, 7).copy(), LABELS[:6].reshape(2, 3)
    assert tsmix.evaluate(logits, labels)["n"] == 6
    logits[1, 2, 0] = np.nan  # in the row that is copied
    labels = jax.device_put(labels)
    with pytest.raises(ValueError, match=r"row \(1, 2\)"):
        tsmix.evaluate(logits, labels)
    assert tsmix.evaluate(logits, labels, mask=~np.isnan(logits).any(-1))["n"] == 5


def test_the_answer_stays_on_the_arrays_device():
    device = jax.devices()[3]
    assert tsmix.accuracy(jax.device_put(LOGITS, device), LABELS).devices() == {device}
