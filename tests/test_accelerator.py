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
from scipy.special import softmax

import tsmix
from tests.support import reference
from tsmix import data, models, serve, training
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


FEATURES = RANDOM.normal(size=(3000, 64)).astype(np.float32) + np.eye(64, dtype="f4")[LABELS]


@functools.cache
def with_rules_and_features(method):
    costs = np.abs(np.arange(10)[:, None] - np.arange(10))
    rules = {"coverage": 0.9, "max_error": 0.2, "costs": costs}
    return tsmix.fit_calibrator(LOGITS, LABELS, method=method, features=FEATURES, **rules)


def assert_as_on_the_host(fitted, calibrated, decided):
    wanted = tsmix.apply_calibrator(fitted, LOGITS, features=FEATURES)
    assert np.abs(softmax(calibrated, 1) - softmax(wanted, 1)).max() < 2e-5
    for name, theirs in vars(tsmix.decide(fitted, LOGITS, features=FEATURES)).items():
        assert np.mean(np.asarray(decided[name]) != theirs) < 1e-3, name


@pytest.mark.accelerator
@pytest.mark.parametrize("method", ["matrix", "auto"])
def test_decisions_under_jit(devices, method):
    fitted = with_rules_and_features(method)
    logits, features = jax.device_put((LOGITS, FEATURES), devices[1])
    calibrated = jax.jit(tsmix.apply_calibrator)(fitted, logits, features=features)
    decided = jax.jit(tsmix.decide)(fitted, logits, features=features)
    assert calibrated.devices() == {devices[1]}
    assert_as_on_the_host(fitted, np.asarray(calibrated), vars(decided))


@pytest.fixture
def torch_device():
    if pytest.importorskip("torch").cuda.is_available():
        return "cuda"
    if not os.environ.get("TSMIX_TEST_STAND_IN"):
        pytest.skip("PyTorch has no GPU here")
    return "cpu"


@pytest.mark.accelerator
def test_tensors_on_a_gpu_are_measured(torch_device):
    import torch

    logits = torch.tensor(LOGITS, device=torch_device, requires_grad=True).bfloat16()
    labels = torch.tensor(LABELS, device=torch_device)
    rounded = LOGITS.astype("bfloat16").astype(np.float32)
    found = tsmix.fit_temperature(logits, labels).temperature
    assert found == pytest.approx(reference.temperature(rounded, LABELS), rel=1e-4)
    streamed = tsmix.compute_metrics(tsmix.update_metrics(tsmix.init_metrics(), logits, labels))
    wanted = reference.binned("expected", rounded, LABELS, "top_label")
    assert float(streamed["ece"]) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.accelerator
@pytest.mark.parametrize("method", ["matrix", "auto"])
@pytest.mark.parametrize("way", ["plain", "autocast", "cuda graph", "compiled"])
def test_a_torch_layer_on_a_gpu(torch_device, tmp_path, method, way):
    import torch

    if way == "cuda graph" and torch_device == "cpu":
        pytest.skip("a CPU cannot stand in for that")
    fitted = with_rules_and_features(method)
    tsmix.save_calibrator(tmp_path / "c.json", fitted)
    layer = serve.torch_module(tmp_path / "c.json").to(torch_device)
    logits, features = (torch.tensor(x, device=torch_device) for x in (LOGITS, FEATURES))

    def served():
        return layer(logits, features=features), layer.decide(logits, features=features)

    with torch.autocast(torch_device, enabled=way == "autocast"):
        calibrated, decided = torch.compile(served)() if way == "compiled" else served()
    if way == "cuda graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            calibrated, decided = served()
        graph.replay()
    assert calibrated.device == logits.device
    decided = {name: x.cpu() for name, x in vars(decided).items()}
    assert_as_on_the_host(fitted, calibrated.cpu().numpy(), decided)


@pytest.mark.accelerator
@pytest.mark.parametrize("mix", [tsmix.mixup, tsmix.cutmix])
@pytest.mark.parametrize("per_example", [False, True])
def test_a_key_mixes_alike(devices, mix, per_example):
    def mixed(images, labels):
        return mix(jax.random.key(0), images, labels, num_classes=10, d=3, per_example=per_example)

    chex.assert_trees_all_close(
        *on_both(devices, mixed, FEATURES.reshape(-1, 8, 8, 1), LABELS), atol=2e-5
    )


@pytest.mark.accelerator
def test_training_on_stored_images_resumes_on_the_cpu(devices, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
    images, key, sgd = data.NormalizedImages(pixels), jax.random.key(0), optax.sgd(0.01)
    model = models.MLP(10, widths=(32,))

    def trained(device, epochs, **options):
        step = training.make_train_step(model, sgd, num_classes=10, d=2, devices=[device])
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            state = training.init_state(key, model, sgd, images)
            options |= {"epochs": epochs, "batch_size": 64}
            return jax.device_get(training.train(key, step, state, images, LABELS[:200], **options))

    trained(devices[1], 3, checkpoint_dir=tmp_path)
    resumed = trained(devices[0], 4, checkpoint_dir=tmp_path)
    chex.assert_trees_all_close(resumed, trained(devices[0], 4), atol=1e-5)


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
