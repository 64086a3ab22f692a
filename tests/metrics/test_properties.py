"""What must hold of each metric's own function and of the temperature, against float64 formulas."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference
from tsmix._src.metrics.table import ERRORS


def temperature(logits, labels, **options):
    return tsmix.fit_temperature(logits, labels, **options).temperature


FUNCTIONS = {
    "accuracy": tsmix.accuracy,
    "nll": tsmix.negative_log_likelihood,
    "brier": tsmix.brier_score,
    "ece": tsmix.expected_calibration_error,
    "adaptive_ce": tsmix.adaptive_calibration_error,
    "average_ce": tsmix.average_calibration_error,
    "maximum_ce": tsmix.maximum_calibration_error,
    "smooth_ce": tsmix.smooth_calibration_error,
    "kl": tsmix.kl_divergence,
}
METRICS = {key: (function, reference.FORMULAS[key]) for key, function in FUNCTIONS.items()} | {
    "debiased": (
        tsmix.debiased_squared_calibration_error,
        functools.partial(reference.binned, "debiased"),
    ),
    "temperature": (temperature, reference.temperature),
}
CALIBRATION_ERRORS = [key for key in METRICS if key in ERRORS or key == "debiased"]
every_metric = pytest.mark.parametrize("name", METRICS)
close = functools.partial(assert_allclose, rtol=1e-5, atol=3e-6)


def in_batches(logits, labels, mask=True, weights=1):
    """200 rows as 4 x 50, always with a mask and weights, so that tests share one program."""
    return {
        "logits": np.float32(logits).reshape(4, 50, -1),
        "labels": labels.reshape(4, 50),
        "mask": np.full(200, mask).reshape(4, 50),
        "weights": np.full(200, weights, np.float32).reshape(4, 50),
    }


class TestJittedAndNot(parameterized.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*METRICS)
    def test_row_order_row_shifts_and_logit_scale(self, name):
        metric, formula = self.variant(METRICS[name][0]), METRICS[name][1]
        for seed in range(3):
            random = np.random.default_rng(seed)
            logits, labels = reference.predictions(seed, temperature=1.3)
            logits = np.round(logits * 256) / 256  # so that a shift is exact
            expected, order = formula(logits, labels), random.permutation(200)
            shifts = np.float32(random.integers(-5000, 5000, (200, 1)))
            close(metric(**in_batches(logits, labels)), expected)
            close(metric(**in_batches(logits[order], labels[order])), expected)
            close(metric(**in_batches(logits + shifts, labels)), expected)
            close(metric(**in_batches(logits / 4, labels)), formula(logits / 4, labels))

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*METRICS)
    def test_weights_are_repeats_and_masked_rows_are_absent(self, name):
        metric, formula = self.variant(METRICS[name][0]), METRICS[name][1]
        for seed in range(3):
            random = np.random.default_rng(seed)
            logits, labels = reference.predictions(seed, temperature=1.3)
            counts, mask = random.integers(0, 4, 200), random.random(200) < 0.8
            rows = np.repeat(np.arange(200), counts * mask)
            expected = formula(logits[rows], labels[rows])
            logits[~mask], labels[~mask] = np.nan, -100
            weights = np.where(mask, counts, np.nan)
            close(metric(**in_batches(logits, labels, mask, weights)), expected)


@every_metric
@pytest.mark.usefixtures("strict")
def test_narrow_floats_and_soft_labels(name):
    metric, formula = METRICS[name]
    logits, labels = reference.predictions(0, classes=40, temperature=1.3)
    soft = np.random.default_rng(0).dirichlet(np.full(40, 0.05), 200) / 2 + np.eye(40)[labels] / 2
    for dtype, target in ((jnp.float16, labels), (jnp.bfloat16, np.float32(soft))):
        narrow = jnp.asarray(logits, dtype)
        value = metric(narrow, target)
        assert value.dtype == jnp.float32
        close(value, formula(np.asarray(narrow, np.float64), target))


@pytest.mark.parametrize("name", CALIBRATION_ERRORS)
@pytest.mark.parametrize(("mode", "classes"), [("positive_class", 2), ("classwise", 3)])
def test_modes(name, mode, classes):
    metric, formula = METRICS[name]
    logits, labels = reference.predictions(0, classes=classes, temperature=1.3)
    expected = formula(logits, labels, mode)
    close(metric(logits, labels, mode=mode), expected)
    close(metric(tsmix.Probabilities(reference.softmax(logits)), labels, mode=mode), expected)


@every_metric
def test_inside_vmap_pmap_and_shard_map(name):
    metric, formula = METRICS[name]
    parts = [reference.predictions(seed, temperature=1.3) for seed in range(2)]
    logits, labels = map(np.stack, zip(*parts, strict=True))
    sharded = jax.shard_map(
        lambda z, y: metric(z, y)[None],
        mesh=Mesh(np.array(jax.devices()[:2]), ("d",)),
        in_specs=PartitionSpec("d"),
        out_specs=PartitionSpec("d"),
    )
    for mapped in (jax.vmap(metric), jax.pmap(metric), jax.jit(sharded)):
        close(mapped(logits, labels), [formula(*part) for part in parts])


@every_metric
def test_x64_and_gradients_with_masked_rows_and_impossible_classes(name):
    metric, formula = METRICS[name]
    narrow, labels = reference.predictions(0, temperature=1.3)
    logits = np.pad(np.float64(narrow), ((0, 0), (0, 1)), constant_values=-np.inf)
    mask = np.arange(200) < 175
    logits[~mask] = np.nan
    direction = np.random.default_rng(0).standard_normal(logits.shape)
    with jax.enable_x64():
        assert jax.eval_shape(metric, narrow, labels).dtype == jnp.float32
        function = jax.jit(jax.value_and_grad(lambda z: metric(z, labels, mask=mask)))
        value, gradient = jax.device_get(function(logits))
        up, down = (float(function(logits + step * direction)[0]) for step in (1e-7, -1e-7))
    assert value.dtype == jnp.float64
    tolerance = 2e-6 if name == "smooth_ce" else 1e-12
    assert_allclose(value, formula(narrow[mask], labels[mask]), atol=tolerance)
    assert_array_equal(gradient[~mask], 0)
    assert_allclose(np.sum(gradient * direction), (up - down) / 2e-7, rtol=1e-3, atol=1e-8)


FAULTS = [
    ("logits", np.nan, r"logits has NaN in row \(1, 2\)"),
    ("logits", np.inf, r"logits has \+inf in row \(1, 2\)"),
    ("logits", -np.inf, r"logits is all -inf in row \(1, 2\)"),
    ("labels", 4, r"label 4 in row \(1, 2\).*4 classes"),
    ("labels", -100, r"label -100 in row \(1, 2\).*mask"),
    ("weights", -1, r"weights has -1.0 in row \(1, 2\)"),
    ("weights", np.inf, r"weights has inf in row \(1, 2\)"),
    ("weights", np.nan, r"weights has nan in row \(1, 2\)"),
]


@every_metric
def test_bad_values_raise_directly_and_give_nan_under_a_trace(name):
    metric, _ = METRICS[name]
    logits, labels = reference.predictions(0)
    good = in_batches(logits, labels)
    for argument, value, message in FAULTS:
        bad = good | {argument: good[argument].copy()}
        bad[argument][1, 2] = bad[argument][3, 0] = value
        with pytest.raises(ValueError, match=message):
            metric(**bad)
        assert np.isnan(jax.jit(metric)(**bad))
    with pytest.raises(ValueError, match="no example is left: weights"):
        metric(**good | {"weights": 0 * good["weights"]})
    with pytest.raises(ValueError, match="no example is left: logits is empty"):
        metric(logits[:0], labels[:0])


@pytest.mark.parametrize("classes", [3, 50])
def test_one_nan_in_a_row_is_found(classes):
    logits = np.zeros((4, classes), np.float32)
    logits[2, 1] = np.nan
    for name in ("accuracy", "ece", "temperature"):
        with pytest.raises(ValueError, match="NaN in row 2"):
            METRICS[name][0](logits, [0] * 4)


def test_bad_values_under_grad_and_closed_over():
    logits, labels = jnp.zeros((2, 3)), jnp.array([0, 5])
    with pytest.raises(ValueError, match="label 5 in row 1"):
        jax.grad(tsmix.negative_log_likelihood)(logits, labels)
    assert np.isnan(jax.jit(lambda: tsmix.negative_log_likelihood(logits, labels))())


def test_soft_labels_off_the_simplex():
    with pytest.raises(ValueError, match=r"soft labels.*row 1 sums to 0\.9"):
        tsmix.brier_score(np.zeros((2, 2)), [[0.5, 0.5], [0.5, 0.4]])
