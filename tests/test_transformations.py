"""Every public function on sharded batches, under strict promotion, and exported for any size."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference
from tsmix import data, plot, theory

KINDS = {"explicit": AxisType.Explicit, "auto": AxisType.Auto}
every_mesh = pytest.mark.parametrize("kind", KINDS)


def make_batch(rows):
    logits, labels = reference.predictions(0, rows=rows, temperature=1.3)
    random = np.random.default_rng(0)
    return {
        "logits": logits,
        "labels": np.int32(labels),
        "mask": random.random(rows) < 0.8,
        "weights": np.float32(random.integers(1, 4, rows)),
        "probs": np.float32(reference.softmax(logits)),
        "partners": random.integers(0, rows, (rows, 4), np.int32),
    }


BATCH = make_batch(48)


def key():
    return jax.random.key(0)


def scored(function, *first, **options):
    return lambda b: function(*first, b.logits, b.labels, mask=b.mask, weights=b.weights, **options)


def resampled(function, *arrays):
    metric = tsmix.negative_log_likelihood
    return lambda b: function(
        key(), metric, *(getattr(b, name) for name in arrays), mask=b.mask, num_resamples=5
    )


def stream(b):
    return tsmix.update_metrics(tsmix.init_metrics(), b.logits, b.labels, mask=b.mask)


def drawn(diagram):
    return lambda b: [x.get_xydata() for x in scored(diagram, ax=Figure().subplots())(b).lines]


# Each is a call on the batch. These give a result for each row.
ROWWISE = {
    tsmix.apply_temperature: lambda b: tsmix.apply_temperature(b.logits, 2.0),
    tsmix.logits_from_binary: lambda b: tsmix.logits_from_binary(b.weights),
    tsmix.logits_from_probs: lambda b: tsmix.logits_from_probs(b.probs, mask=b.mask),
    tsmix.mix_examples: lambda b: tsmix.mix_examples(
        b.logits, b.labels, b.partners, b.probs, num_classes=4
    ),
    tsmix.mixup: lambda b: tsmix.mixup(
        key(), [b.logits, b.weights], b.labels, num_classes=4, d=2, per_example=True, mask=b.mask
    ),
    tsmix.softmax_cross_entropy: lambda b: tsmix.softmax_cross_entropy(
        b.logits, b.labels, mask=b.mask
    ),
    data.gaussian_posterior_logits: lambda b: data.gaussian_posterior_logits(b.logits, mu=0.5),
    data.paired_label_noise: lambda b: data.paired_label_noise(
        key(), b.labels, num_classes=4, rate=0.5
    ),
}
SUMMARIES = {
    function: scored(function)
    for function in (
        tsmix.accuracy,
        tsmix.adaptive_calibration_error,
        tsmix.average_calibration_error,
        tsmix.brier_score,
        tsmix.debiased_squared_calibration_error,
        tsmix.decompose_loss,
        tsmix.expected_calibration_error,
        tsmix.fit_temperature,
        tsmix.kl_divergence,
        tsmix.maximum_calibration_error,
        tsmix.negative_log_likelihood,
        tsmix.smooth_calibration_error,
    )
} | {
    tsmix.bootstrap_difference: resampled(tsmix.bootstrap_difference, "logits", "probs", "labels"),
    tsmix.bootstrap_interval: resampled(tsmix.bootstrap_interval, "logits", "labels"),
    tsmix.calibrated_baseline: resampled(tsmix.calibrated_baseline, "logits"),
    tsmix.mixup_loss: lambda b: tsmix.mixup_loss(
        key(), jnp.sin, b.logits, b.labels, num_classes=4, mask=b.mask, regmixup=True
    ),
    tsmix.reliability_bins: scored(tsmix.reliability_bins, mode="classwise"),
    tsmix.update_metrics: lambda b: tsmix.compute_metrics(tsmix.merge_metrics(*[stream(b)] * 2)),
}
TRACEABLE = ROWWISE | SUMMARIES
# These work on the host, or give Python numbers.
ON_HOST = {
    tsmix.evaluate: scored(tsmix.evaluate),
    plot.confidence_histogram: drawn(plot.confidence_histogram),
    plot.reliability_diagram: drawn(plot.reliability_diagram),
    plot.smooth_reliability_diagram: drawn(plot.smooth_reliability_diagram),
    theory.check_erm_interpolator: lambda b: vars(
        theory.check_erm_interpolator(b.logits, b.labels)
    ),
}
CALLS = TRACEABLE | ON_HOST


def each_of(calls):
    return pytest.mark.parametrize("function", calls, ids=lambda function: function.__name__)


def call(function, batch):
    return CALLS[function](SimpleNamespace(**batch))


@functools.cache
def on_one_device(function):
    with jax.numpy_rank_promotion("raise"):
        return call(function, jax.device_put(BATCH))


def assert_same(ours, expected):
    jax.tree.map(functools.partial(assert_allclose, rtol=2e-5, atol=2e-6), ours, expected)


def by_rows(kind):
    return NamedSharding(jax.make_mesh((4,), ("rows",), (KINDS[kind],)), P("rows"))


@every_mesh
@each_of(CALLS)
def test_a_sharded_batch_gives_the_one_device_answer(function, kind):
    result = call(function, jax.device_put(BATCH, by_rows(kind)))
    assert_same(result, on_one_device(function))
    for leaf in jax.tree.leaves(result) if function in ROWWISE else ():
        assert leaf.sharding.is_equivalent_to(by_rows(kind), leaf.ndim)


@each_of(TRACEABLE)
def test_one_export_serves_every_batch_size(function):
    shapes = jax.export.symbolic_args_specs(BATCH, "rows, ...")
    with jax.numpy_rank_promotion("raise"):
        flat = jax.jit(lambda batch: jax.tree.leaves(call(function, batch)))
        exported = jax.export.export(flat)(shapes)
    assert_same(exported.call(BATCH), jax.tree.leaves(on_one_device(function)))
