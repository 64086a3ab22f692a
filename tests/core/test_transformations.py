"""Every public function on sharded batches, under strict promotion, and exported for any size."""

import functools
import importlib
import inspect
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import tsmix
from tests.support import reference
from tests.support.own_model import ADAM, OwnModel, blobs
from tests.test_interface import FACES
from tsmix import data, models, plot, theory, training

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
        "rivals": logits / 2,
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


@jax.jit
def mixup_loss(inputs, labels, mask):
    return tsmix.mixup_loss(key(), jnp.sin, inputs, labels, num_classes=4, mask=mask, regmixup=True)


@functools.cache
def calibrator():
    options = {"method": "temperature", "coverage": 0.5, "costs": 1 - np.eye(4)}
    with jax.ensure_compile_time_eval():
        fit = tsmix.fit_calibrator(BATCH["logits"], BATCH["labels"], **options)
    return jax.device_get(fit)


def watchful():
    return tsmix.fit_calibrator(BATCH["logits"], BATCH["labels"], method="temperature")


def nearest(b):
    return theory.nearest_neighbor_interpolator(b.logits, b.labels, num_classes=4)


def neighbor_mixup(b):
    """Each row's neighbours are made from the row, so that they are sharded as it is."""
    inputs, labels = jnp.stack([b.rivals, b.probs, b.logits], 1), b.partners[:, :3] % 4
    batch = tsmix.Neighborhoods(b.logits, b.partners[:, :3], inputs, labels)
    return tsmix.neighbor_mixup(key(), batch, b.labels, num_classes=4, d=2, per_example=True)


def stream(b):
    return tsmix.update_metrics(tsmix.init_metrics(), b.logits, b.labels, mask=b.mask)


def drawn(diagram):
    return lambda b: [x.get_xydata() for x in scored(diagram, ax=Figure().subplots())(b).lines]


# Each is a call on the batch. These give a result for each row.
ROWWISE = {
    tsmix.as_rows: lambda b: tsmix.as_rows(b.logits, b.labels, ignore_label=0),
    # One calibrator stands for all here; tests/calibrators has the others.
    tsmix.apply_calibrator: lambda b: tsmix.apply_calibrator(calibrator(), b.logits),
    tsmix.cutmix: lambda b: tsmix.cutmix(
        key(), b.logits.reshape(-1, 2, 2), b.labels, num_classes=4, d=2, per_example=True
    ),
    tsmix.decide: lambda b: tsmix.decide(calibrator(), b.logits),
    tsmix.apply_temperature: lambda b: tsmix.apply_temperature(b.logits, 2.0),
    tsmix.logits_from_binary: lambda b: tsmix.logits_from_binary(b.weights),
    tsmix.logits_from_probs: lambda b: tsmix.logits_from_probs(b.probs, mask=b.mask),
    tsmix.mix_examples: lambda b: tsmix.mix_examples(
        b.logits, b.labels, b.partners, b.probs, num_classes=4
    ),
    tsmix.mixup: lambda b: tsmix.mixup(
        key(), [b.logits, b.weights], b.labels, num_classes=4, d=2, per_example=True, mask=b.mask
    ),
    tsmix.neighbor_mixup: neighbor_mixup,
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
    tsmix.bootstrap_difference: resampled(tsmix.bootstrap_difference, "logits", "rivals", "labels"),
    tsmix.bootstrap_interval: resampled(tsmix.bootstrap_interval, "logits", "labels"),
    tsmix.calibrated_baseline: resampled(tsmix.calibrated_baseline, "logits"),
    tsmix.fit_calibrator: scored(tsmix.fit_calibrator, method="temperature"),
    tsmix.mixup_loss: lambda b: mixup_loss(b.logits, b.labels, b.mask),
    tsmix.reliability_bins: scored(tsmix.reliability_bins, mode="classwise"),
    tsmix.update_metrics: lambda b: tsmix.compute_metrics(tsmix.merge_metrics(*[stream(b)] * 2)),
}
TRACEABLE = ROWWISE | SUMMARIES
# These work on the host, or give Python numbers.
ON_HOST = {
    tsmix.audit: lambda b: tsmix.audit(b.logits, b.labels, mask=b.mask, groups=b.labels)["groups"],
    tsmix.compare: lambda b: tsmix.compare(b.logits, b.rivals, b.labels, mask=b.mask)["raw"],
    tsmix.evaluate: scored(tsmix.evaluate),
    tsmix.monitor: lambda b: tsmix.monitor(watchful(), b.logits, mask=b.mask)["rates"],
    tsmix.adapt: lambda b: tsmix.adapt(watchful(), b.logits).params,
    tsmix.try_calibrator: lambda b: scored(tsmix.try_calibrator, method="curve")(b)["after"],
    tsmix.find_neighbors: lambda b: vars(tsmix.find_neighbors(b.logits, b.labels)[b.labels]),
    tsmix.fit_temperature_from_batches: lambda b: tsmix.fit_temperature_from_batches(
        [(b.logits, b.labels), {"logits": b.rivals, "labels": b.labels, "mask": b.mask}]
    ),
    plot.confidence_histogram: drawn(plot.confidence_histogram),
    plot.event_diagram: drawn(plot.event_diagram),
    plot.reliability_diagram: drawn(plot.reliability_diagram),
    plot.smooth_reliability_diagram: drawn(plot.smooth_reliability_diagram),
    theory.check_erm_interpolator: lambda b: vars(
        theory.check_erm_interpolator(b.logits, b.labels)
    ),
    theory.check_mixup_interpolator: lambda b: vars(
        theory.check_mixup_interpolator(
            key(),
            lambda x: x[:, None] * np.ones(4),
            b.weights,
            b.labels,
            max_distance=9,
            num_points=4,
            num_samples=999,
        )
    ),
    theory.estimate_regularity: lambda b: vars(
        theory.estimate_regularity(key(), nearest(b), b.logits, b.labels, radius=1, num_samples=2)
    ),
    theory.in_mixing_set: lambda b: theory.in_mixing_set(b.logits, b.partners, max_distance=9),
    theory.mixup_optimum: lambda b: vars(
        theory.mixup_optimum(b.weights, b.labels, b.weights, num_classes=4, max_distance=2)
    ),
    theory.nearest_neighbor_interpolator: lambda b: nearest(b)(b.probs),
    theory.overlapping_posterior: lambda b: theory.overlapping_posterior(
        b.mask, num_classes=2, alpha=0.5
    ),
    theory.sample_mixing_set: lambda b: theory.sample_mixing_set(
        key(), b.logits, 4, d=1, max_distance=9
    ),
}
CALLS = TRACEABLE | ON_HOST
# With a symbolic batch size these take another path, so their exports are also run.
SIZE_MATTERS = {tsmix.adaptive_calibration_error, tsmix.fit_temperature, tsmix.mixup_loss}
CALLED_WITH_ANOTHER = {
    *(tsmix.compute_metrics, tsmix.merge_metrics, training.init_state, training.make_train_step),
    *(training.predict, training.reestimate_batch_stats, training.train),
}
TAKE_NO_BATCH = {
    *("load", "save_report", "format_report", "as_apply_fn", "export_onnx"),
    *("fold_into", "torch_module"),
    *("read_predictions", "pair_predictions", "rewrite_predictions", "read_costs"),
    *("read_new_predictions", "join_predictions"),
    *("init_metrics", "sample_simplex", "sample_gaussians", "sample_overlapping"),
    *("load_calibrator", "load_images", "load_predictions", "load_variables", "save_calibrator"),
    *("save_variables", "locked", "read_json", "replacing", "write_json", "overlapping_supports"),
}


def each_of(calls):
    return pytest.mark.parametrize("function", calls, ids=lambda function: function.__name__)


def is_function(value):
    return callable(value) and not inspect.isclass(value)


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


def test_no_public_function_is_left_out():
    modules = map(importlib.import_module, FACES)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    tested = {*CALLS, *CALLED_WITH_ANOTHER, tsmix.diagnose}
    others = {name for name, x in public.items() if is_function(x) and x not in tested}
    assert others <= TAKE_NO_BATCH, "give it a call in this file"


@every_mesh
@each_of(CALLS)
def test_a_sharded_batch_gives_the_one_device_answer(function, kind):
    result = call(function, jax.device_put(BATCH, by_rows(kind)))
    assert_same(result, on_one_device(function))
    for leaf in jax.tree.leaves(result) if function in ROWWISE else ():
        assert leaf.sharding.is_equivalent_to(by_rows(kind), leaf.ndim)


@every_mesh
def test_diagnose_takes_a_sharded_batch(kind):
    diagnose, sharding = scored(tsmix.diagnose), by_rows(kind)
    expected = diagnose(SimpleNamespace(**BATCH))
    with jax.set_mesh(sharding.mesh):
        found = diagnose(SimpleNamespace(**jax.device_put(BATCH, sharding)))
    assert found.verdict == expected.verdict
    assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), atol=1e-4)


@each_of(TRACEABLE)
def test_one_export_serves_every_batch_size(function):
    shapes = jax.export.symbolic_args_specs(BATCH, "rows, ...")
    with jax.numpy_rank_promotion("raise"):
        flat = jax.jit(lambda batch: jax.tree.leaves(call(function, batch)))
        exported = jax.export.export(flat)(shapes)
    if function in SIZE_MATTERS:
        assert_same(exported.call(BATCH), jax.tree.leaves(on_one_device(function)))


@every_mesh
@pytest.mark.parametrize("options", [{"d": 0}, {"d": 5, "regmixup": True, "mask": BATCH["mask"]}])
def test_each_device_does_its_share_of_mixup_loss(kind, options):
    @jax.jit
    @jax.grad
    def gradient(weights, inputs):
        def model(x):
            return jnp.tanh(x @ weights[0]) @ weights[1]

        return tsmix.mixup_loss(key(), model, inputs, BATCH["labels"], num_classes=4, **options)

    weights = np.ones((512, 512), "f4"), np.ones((512, 4), "f4")
    inputs = jax.device_put(np.ones((48, 512), "f4"), by_rows(kind))
    with jax.set_mesh(inputs.sharding.mesh):
        flops = gradient.lower(weights, inputs).compile().cost_analysis()["flops"]
    rows = 48 * (1 + options.get("regmixup", 0))
    assert flops == pytest.approx(2 * rows * (2 * 512 * 512 + 3 * 512 * 4) / 4, rel=0.1)


@every_mesh
def test_a_large_batch_is_not_gathered(kind):
    logits, labels = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=by_rows(kind))
        for shape, dtype in [((2**16, 64), "f4"), ((2**16,), "i4")]
    )
    program = jax.jit(tsmix.negative_log_likelihood).lower(logits, labels).compile()
    assert "all-gather" not in program.as_text()


def test_gradients_with_rows_and_classes_both_sharded():
    def loss(logits, labels):
        return mixup_loss(logits, labels, None) + tsmix.expected_calibration_error(logits, labels)

    gradient, logits, labels = jax.jit(jax.grad(loss)), BATCH["logits"], BATCH["labels"]
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "classes"), (AxisType.Explicit,) * 2)):
        ours = gradient(*jax.device_put((logits, labels), (P("rows", "classes"), P("rows"))))
    assert ours.sharding.spec == P("rows", "classes")
    assert_same(ours, gradient(logits, labels))


def train_and_predict(inputs, labels):
    model, devices = OwnModel(), jax.devices()[:2]
    options = {"devices": devices, "batch_size": len(labels)}
    step = training.make_train_step(model, ADAM, num_classes=2, d=5, devices=devices)
    state, _ = step(training.init_state(key(), model, ADAM, inputs), (inputs, labels), key())
    state = training.train(key(), step, state, inputs, labels, epochs=2, batch_size=len(labels))
    variables = training.reestimate_batch_stats(model, state.variables, inputs, **options)
    return variables, training.predict(model, variables, inputs, **options)


@every_mesh
def test_training_takes_a_sharded_batch(kind):
    expected, batch = train_and_predict(*blobs(16)), jax.device_put(blobs(16), by_rows(kind))
    assert_same(train_and_predict(*batch), expected)
    with jax.set_mesh(by_rows(kind).mesh):
        variables, _ = result = train_and_predict(*batch)
        logits = jax.jit(lambda *x: OwnModel().apply(*x, False))(variables, batch[0])
    assert_same((result, logits), (expected, expected[1]))


def test_resnext_takes_a_batch_on_explicit_axes():
    model, sharding = models.ResNeXt(2, (1,), 2, 2, 2), by_rows("explicit")
    images = jax.device_put(np.ones((4, 8, 8, 3), "f4"), sharding)
    with jax.set_mesh(sharding.mesh):
        logits, _ = jax.eval_shape(model.init_with_output, key(), images)
    assert logits.sharding.spec == P("rows", None)
