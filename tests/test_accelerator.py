"""What an accelerator needs of the code. `pytest -m accelerator` holds one to the CPU."""

import functools
import json
import os

import chex
import jax
import jax.extend
import numpy as np
import optax
import pytest

import tsmix
from tests.support import reference
from tsmix import models, training
from tsmix._src.metrics import table

RANDOM = np.random.default_rng(0)
LOGITS = 4 * RANDOM.normal(size=(3000, 10)).astype(np.float32)
LABELS = np.argmax(LOGITS / 2 + np.arange(10) / 5 + RANDOM.gumbel(size=LOGITS.shape), axis=1)


def precisions(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield from equation.params["precision"] or [None]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from precisions(inner)


@pytest.mark.parametrize("method", ["curve", "overlap", "matrix"])
def test_fits_ask_for_full_precision(method):
    def fit_and_score(logits):
        fitted = tsmix.fit_calibrator(logits, LABELS, method=method)
        return tsmix.smooth_calibration_error(tsmix.apply_calibrator(fitted, logits), LABELS)

    assert set(precisions(jax.make_jaxpr(fit_and_score)(LOGITS).jaxpr)) == {
        jax.lax.Precision.HIGHEST
    }


def test_float64_stays_off_the_devices(monkeypatch):
    used, errors = set(), table.calibration_errors

    def spy(tallies):
        found = errors(tallies)
        used.update(map(type, found.values()))
        return found

    monkeypatch.setattr(table, "calibration_errors", spy)
    tsmix.audit(*jax.device_put((LOGITS, LABELS), jax.devices()[5]))  # which stands in for a TPU
    assert used == {np.float64}


@pytest.fixture(scope="module")
def devices():
    """The CPU, and the accelerator. TSMIX_TEST_STAND_IN=1 takes a second CPU device for it."""
    cpus = jax.devices("cpu")
    if jax.default_backend() == "cpu" and not os.environ.get("TSMIX_TEST_STAND_IN"):
        pytest.skip("JAX has no accelerator here")
    return cpus[0], cpus[1] if jax.default_backend() == "cpu" else jax.devices()[0]


def on_both(devices, function, *arrays):
    def on(device):
        with jax.default_device(device):
            return jax.device_get(function(*jax.device_put(arrays, device)))

    return map(on, devices)


@pytest.mark.accelerator
@pytest.mark.parametrize("mode", ["top_label", "classwise"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_metrics(devices, mode, dtype):
    evaluate = functools.partial(tsmix.evaluate, mode=mode, mask=LABELS != 3)
    theirs, ours = on_both(devices, evaluate, LOGITS.astype(dtype), LABELS)
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.accelerator
def test_a_million_rows_whole_and_as_a_stream(devices):
    logits, labels = jax.device_put((np.tile(LOGITS, (350, 1)), np.tile(LABELS, 350)), devices[1])
    best = reference.temperature(LOGITS, LABELS)
    with jax.default_device(devices[1]):
        streamed = tsmix.compute_metrics(tsmix.update_metrics(tsmix.init_metrics(), logits, labels))
        fits = (
            tsmix.fit_temperature(logits, labels),
            tsmix.fit_temperature_from_batches([(logits, labels)]),
        )
    assert [float(x.temperature) for x in fits] == pytest.approx([best] * 2, rel=1e-4)
    for ece in (streamed["ece"], tsmix.expected_calibration_error(logits, labels)):
        assert float(ece) == pytest.approx(
            reference.binned("expected", LOGITS, LABELS, "top_label"), abs=1e-5
        )


@pytest.mark.accelerator
@pytest.mark.parametrize("method", tsmix.CALIBRATORS)
def test_calibrators(devices, method):
    def calibrated(logits, labels):
        fitted = tsmix.fit_calibrator(logits, labels, method=method)
        return jax.nn.softmax(tsmix.apply_calibrator(fitted, logits))

    theirs, ours = on_both(devices, calibrated, LOGITS, LABELS)
    assert np.abs(ours - theirs).mean() < 1e-4


@pytest.mark.accelerator
def test_a_resnext_step_with_mixup(devices):
    """The CPU has matrix products where the accelerator has XLA's convolution."""
    images, key, sgd = (
        RANDOM.normal(size=(32, 16, 16, 3)).astype("f4"),
        jax.random.key(0),
        optax.sgd(0.1),
    )

    def after_a_step(device, convolutions):
        model = models.ResNeXt(10, (1, 1), 4, stem_width=8, convolutions=convolutions)
        step = training.make_train_step(model, sgd, num_classes=10, d=2, devices=[device])
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            state = training.init_state(key, model, sgd, images)
            return jax.device_get(step(state, (images, LABELS[:32]), key))

    chex.assert_trees_all_close(*map(after_a_step, devices, ("matmul", "native")), atol=2e-4)


@pytest.mark.accelerator
def test_the_commands(devices, python, tmp_path):
    np.savez(file := tmp_path / "rows.npz", logits=LOGITS, labels=LABELS)
    fit = "-m", "tsmix", "fit", file, "--method", "vector", "--json", "--out", tmp_path / "c.json"
    theirs, ours = (python(*fit, environment={"JAX_PLATFORMS": x}) for x in ("cpu", ""))
    assert json.loads(ours.stdout)["nll"] == pytest.approx(
        json.loads(theirs.stdout)["nll"], abs=1e-4
    )

    study = "-m", "experiments.gaussian", "--mu", 0.25, "--model", "resnext14", "--epochs", 2
    flags = "--methods", "mixup", "--deterministic", "--out"
    first, second = (python(*study, *flags, tmp_path / x) for x in "ab")
    assert first.returncode == 0 and first.stdout == second.stdout, first.stderr
