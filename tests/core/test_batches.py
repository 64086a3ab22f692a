"""Streams of batches of differing lengths."""

import contextlib
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference
from tsmix._src.core import padding

fit = tsmix.fit_temperature_from_batches
# Each class of a row is evaluated, or a histogram of the row.
FEW_AND_MANY = pytest.mark.parametrize("classes", [4, 2000])


def pairs(logits, labels, cuts=(1, 1, 30, 77, 150)):
    return zip(np.split(logits, cuts), np.split(labels, cuts), strict=True)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@FEW_AND_MANY
@pytest.mark.parametrize("case", ["plain", "tiny", "scales", "-inf", "filled", "one mistake"])
def test_the_optimum(classes, case):
    logits, labels = reference.predictions(0, classes=classes)
    if case == "tiny":
        logits *= 1e-20
    elif case == "scales":
        logits *= np.repeat(np.float32([1e-5, 1e4]), 100)[:, None]
    elif case in ("-inf", "filled"):
        logits[labels > 0, 0] = -np.inf if case == "-inf" else np.finfo(np.float32).min
    elif case == "one mistake":
        order = np.argsort(logits)
        row = np.diff(np.sort(logits))[:, -1].argmin()
        labels = np.where(np.arange(200) == row, order[:, -2], order[:, -1])
    found, best = fit(pairs(logits, labels)), reference.temperature(logits, labels)
    assert found.converged
    assert_allclose(found.temperature, best, rtol=1e-5)
    assert_allclose(found.nll, reference.nll(np.float64(logits) / best, labels), atol=1e-5)


@pytest.mark.parametrize("error", [1e-6, 0.1, 0.7])
def test_the_sharpest_transition(error):
    """One class ahead of 1,999 equal ones."""
    logits, labels = np.zeros((2, 2000), np.float32), np.array([0, 1])
    logits[:, 0] = 7.3
    found = fit([{"logits": logits, "labels": labels, "weights": [1 - error, error]}])
    assert_allclose(found.temperature, 7.3 / np.log(1999 * (1 - error) / error), rtol=1e-4)


def test_many_blocks_with_masks_weights_and_soft_labels():
    logits, labels = reference.predictions(0, rows=12_000)
    soft, mask = np.float32(reference.softmax(logits / 3)), np.arange(12_000) % 5 > 0
    weights = np.random.default_rng(0).integers(0, 3, 12_000)
    weights[6000:] = 1
    padded = np.where(mask[:, None], logits, np.nan)
    stream = [
        {"logits": padded[:6000], "labels": labels[:6000], "mask": mask[:6000]}
        | {"weights": weights[:6000]},
        {"logits": padded[:1], "labels": [-100], "mask": [0]},
        tsmix.as_rows(jnp.asarray(logits[6000:7000]), labels[6000:7000]),
        [logits[7000:].reshape(50, 100, 4), soft[7000:].reshape(50, 100, 4)],
    ]
    targets = np.vstack([np.eye(4)[labels[:7000]], soft[7000:]])
    best = reference.temperature(logits, targets, weights * (mask | (np.arange(12_000) >= 6000)))
    assert_allclose(fit(stream).temperature, best, rtol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_logits_and_probabilities_in_one_stream(order):
    logits, labels = reference.predictions(0)
    probs = tsmix.Probabilities(np.float32(reference.softmax(logits[100:])))
    stream = [(logits[:100], labels[:100]), (probs, labels[100:])][::order]
    assert_allclose(fit(stream).temperature, reference.temperature(logits, labels), rtol=1e-5)


@pytest.mark.parametrize("status", ["AT_ZERO", "AT_INFINITY", "FLAT"])
def test_no_finite_optimum_is_as_in_one_call(status):
    logits = reference.predictions(0)[0] * np.float32(status != "FLAT")
    labels = (logits.argmax(1) if status == "AT_ZERO" else logits.argmin(1)).astype(np.int32)
    found, whole = fit(pairs(logits, labels)), tsmix.fit_temperature(logits, labels)
    assert found.status == whole.status == tsmix.FitStatus[status]
    assert_allclose([found.temperature, found.nll], [whole.temperature, whole.nll], rtol=1e-5)


def test_a_batch_is_let_go_and_may_be_overwritten():
    logits, labels = reference.predictions(0)
    seen = []

    def stream():
        for x, y in pairs(logits, labels):
            assert sum(batch() is not None for batch in seen) <= 1
            x = x.copy()
            seen.append(weakref.ref(x))
            yield x, y
            x[:] = np.nan

    assert_allclose(fit(stream()).temperature, reference.temperature(logits, labels), rtol=1e-5)


GOOD = np.float32([[1, 0, 0, 3]]), [0]


@pytest.mark.parametrize(
    ("stream", "error", "message"),
    [
        ([], ValueError, "batches is empty"),
        ([GOOD, ([GOOD[0]] * 2, [[0], [-100]])], ValueError, r"-100 in row \(1, 0\) of batch 1"),
        ([GOOD, (GOOD[0] * np.nan, [0])], ValueError, "NaN in row 0 of batch 1"),
        ([(np.float32([[-np.inf, 0, 0, 0]]), [0])], ValueError, "batch 0 probability 0"),
        ([GOOD, (np.zeros((1, 3)), [0])], ValueError, "batch 1, logits has 3 classes, not 4"),
        ([{"logits": GOOD[0], "label": [0]}], TypeError, "batch 0, expected a pair"),
        (GOOD, TypeError, "expected a pair"),
        ([(np.float32([[0, -1e35, -1e35, -1e35]] * 2), [0, 1])], ValueError, "too near 0 or inf"),
    ],
)
def test_bad_streams(stream, error, message):
    with pytest.raises(error, match=message):
        fit(stream)


@pytest.mark.parametrize("on_device", [False, True])
def test_lengths_share_their_programs(on_device, monkeypatch):
    logits, labels = reference.predictions(0, rows=6000)
    mask = np.arange(6000) % 3 > 0
    parts = zip(*(np.split(x, [5, 22, 22, 100]) for x in (logits, labels, mask)), strict=True)
    stream = [dict(zip(("logits", "labels", "mask"), part, strict=True)) for part in parts]
    if on_device:  # as on an accelerator
        stream = jax.device_put(stream)
        monkeypatch.setattr(padding, "_readable_now", lambda _: False)
    state = tsmix.update_metrics(tsmix.init_metrics(), **stream[0])
    fit(stream[:1])
    with compilations() as compiled:
        fit(stream)
        with jax.transfer_guard("disallow"):
            for batch in stream[1:]:
                state = tsmix.update_metrics(state, **batch)
    assert set(compiled) == ({"jit(_cut)"} if on_device else set())
    metrics = tsmix.compute_metrics(state)
    assert metrics["n"] == 4000
    for key in ("accuracy", "nll", "brier", "ece"):
        assert_allclose(metrics[key], reference.FORMULAS[key](logits[mask], labels[mask]), 1e-5)
