"""How far a metric moves by chance: the bootstrap, and its value under perfect calibration."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.intake import EVERY_KIND, prepare
from tsmix._src.core.predictions import Confidences, Predictions, Probabilities, Scores
from tsmix._src.core.sharding import kernel
from tsmix._src.metrics.intervals import LIFT_PER_SHIFT, Interval

Metric = Callable[..., jax.Array]
_BEYOND_CHANCE = 4  # standard errors of the resamples' mean
# Twice the usual lift, since a sample that chance has lifted most shows the least shift.
_LIFT_ALLOWED = 2 * LIFT_PER_SHIFT
_WRAPPERS = {"probs": Probabilities, "confidences": Confidences}


def bootstrap_interval(
    key: jax.Array,
    metric: Metric,
    logits: Scores,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_resamples: int = 1000,
    level: float = 0.95,
) -> Interval:
    """A metric with its percentile bootstrap interval.

    Noise lifts a calibration error, and each resample lifts it again. Where the resamples show
    such a bias, the interval is moved back and widened to allow for it.

    Args:
      key: A random key.
      metric: Any JAX function `metric(logits, labels)` that gives a scalar. It also gets `mask=`
        and `weights=` if they are given here. Each new function object is compiled anew.
      logits, labels: Whatever the metric takes.
      mask: Masked rows are never drawn.
      weights: Rows are drawn with equal chance, and keep their weights.
      num_resamples: How many resamples to score.
      level: The share of the resamples that the interval holds.

    Returns:
      An `Interval`: the metric, and the ends of the central interval of its resamples.

    Raises:
      ValueError: If an option is bad, or the metric refuses the rows.
      TypeError: If `metric` is no function that gives a JAX scalar.

    Example:
      >>> import jax, tsmix
      >>> logits, labels = [[1.0, 0.0]] * 100, [0] * 75 + [1] * 25
      >>> result = tsmix.bootstrap_interval(jax.random.key(0), tsmix.accuracy, logits, labels)
      >>> bool(0.6 < result.low < result.estimate < result.high < 0.9)
      True
    """
    _check_options(metric, num_resamples, level)
    examples = prepare(logits, labels, mask, weights, kinds=EVERY_KIND)
    estimate = _evaluate(metric, examples)
    samples = _bootstrap(key, examples, metric, num_resamples)
    return _less_bias(estimate, samples, level, jnp.where(samples.min() >= 0, 0.0, -jnp.inf))


def bootstrap_difference(
    key: jax.Array,
    metric: Metric,
    logits_a: Scores,
    logits_b: Scores,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_resamples: int = 1000,
    level: float = 0.95,
) -> Interval:
    """`metric(a) - metric(b)` with its paired interval: both models get the same resamples.

    Args:
      key, metric, labels, mask, weights, num_resamples, level: As for `bootstrap_interval`.
      logits_a, logits_b: Two models' predictions for the same rows.

    Returns:
      An `Interval` of the difference.

    Raises:
      ValueError: If an option is bad, the shapes differ, or the metric refuses the rows.
      TypeError: If `metric` is no function that gives a JAX scalar.

    Example:
      >>> import jax, tsmix
      >>> a, b, labels = [[9.0, 0.0]] * 100, [[1.0, 0.0]] * 100, [0] * 75 + [1] * 25
      >>> key, nll = jax.random.key(0), tsmix.negative_log_likelihood
      >>> bool(tsmix.bootstrap_difference(key, nll, a, b, labels).low > 0)
      True
    """
    _check_options(metric, num_resamples, level)
    a, b = (prepare(x, labels, mask, weights, kinds=EVERY_KIND) for x in (logits_a, logits_b))
    if a.scores.shape != b.scores.shape:
        raise ValueError(
            f"logits_a and logits_b must share a shape, not {a.scores.shape} and {b.scores.shape}"
        )
    estimate = _evaluate(metric, a) - _evaluate(metric, b)
    samples_a, samples_b = (_bootstrap(key, x, metric, num_resamples) for x in (a, b))
    return _less_bias(estimate, samples_a - samples_b, level, -jnp.inf)


def calibrated_baseline(
    key: jax.Array,
    metric: Metric,
    logits: Scores,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_resamples: int = 1000,
    level: float = 0.95,
) -> Interval:
    """What a metric would show at this sample size if these predictions were exactly calibrated.

    Labels are drawn from the predictions. An observed ECE above `high` is more than sampling noise.

    Args:
      key, metric, logits, mask, weights, num_resamples, level: As for `bootstrap_interval`.

    Returns:
      An `Interval`: the mean of the draws, and the ends of their central interval.

    Raises:
      ValueError: If an option is bad, or the metric refuses the rows.
      TypeError: If `metric` is no function that gives a JAX scalar.

    Example:
      >>> import jax, tsmix
      >>> ece = tsmix.expected_calibration_error
      >>> baseline = tsmix.calibrated_baseline(jax.random.key(0), ece, [[0.0, 0.0]] * 100)
      >>> round(float(baseline.estimate), 2)
      0.04
    """
    _check_options(metric, num_resamples, level)
    examples = prepare(logits, None, mask, weights, kinds=EVERY_KIND, labelled=False)
    _evaluate(metric, _with_drawn_labels(key, examples))  # raises for a bad value
    samples = _simulate(key, examples, metric, num_resamples)
    return _interval(samples.mean(), samples, level)


def _evaluate(metric: Metric, examples: Predictions) -> jax.Array:
    options: dict[str, Any] = {"mask": examples.mask, "weights": examples.weights}
    given = {name: value for name, value in options.items() if value is not None}
    wrap = _WRAPPERS.get(examples.kind)
    value = metric(wrap(examples.scores) if wrap else examples.scores, examples.labels, **given)
    if not isinstance(value, jax.Array | np.generic | np.ndarray) or value.ndim:
        raise TypeError(f"metric must return a JAX scalar, not {jax.tree.map(jnp.shape, value)}")
    return arguments.widen(jnp.asarray(value))


@kernel(static_argnums=(2, 3))
def _bootstrap(
    key: jax.Array, examples: Predictions, metric: Metric, num_resamples: int
) -> jax.Array:
    flat = examples.flat()
    count = flat.scores.shape[0]
    kept = jnp.ones(count, bool) if flat.mask is None else flat.mask
    kept_first, num_kept = jnp.argsort(~kept), kept.sum()

    def resample(key: jax.Array) -> jax.Array:
        draws = jax.random.randint(key, (count,), 0, num_kept)
        if flat.mask is None:
            return _evaluate(metric, jax.tree.map(lambda leaf: leaf[draws], flat))
        drawn = jax.tree.map(lambda leaf: leaf[kept_first[draws]], flat)
        return _evaluate(metric, dataclasses.replace(drawn, mask=jnp.arange(count) < num_kept))

    return jax.lax.map(resample, jax.random.split(key, num_resamples))


@kernel(static_argnums=(2, 3))
def _simulate(
    key: jax.Array, examples: Predictions, metric: Metric, num_resamples: int
) -> jax.Array:
    return jax.lax.map(
        lambda key: _evaluate(metric, _with_drawn_labels(key, examples)),
        jax.random.split(key, num_resamples),
    )


def _with_drawn_labels(key: jax.Array, examples: Predictions) -> Predictions:
    return dataclasses.replace(examples, labels=_draw_labels(key, examples))


@kernel(like=lambda _, examples: examples.scores)
def _draw_labels(key: jax.Array, examples: Predictions) -> jax.Array:
    scores = arguments.widen(examples.scores)
    draws = jax.random.uniform(key, examples.batch_shape, scores.dtype)
    if examples.kind == "confidences":
        return (draws < scores).astype(scores.dtype)
    probs = jax.nn.softmax(scores) if examples.kind == "logits" else scores
    reached = jnp.cumsum(probs, axis=-1)
    # Rounding in the running sum must never select a class of probability zero.
    reached = jnp.where(probs > 0, reached, -1)
    return jnp.argmax(reached >= draws[..., None] * reached.max(-1, keepdims=True), axis=-1)


@kernel(static_argnums=2)
def _interval(estimate: jax.Array, samples: jax.Array, level: float) -> Interval:
    # Order statistics, not interpolation, so that an infinite loss stays infinite.
    ordered = jnp.sort(samples)
    outside = int((1 - level) / 2 * (len(samples) - 1))
    valid = ~jnp.isnan(samples).any() & ~jnp.isnan(estimate)
    return Interval(estimate, *validity.poison((ordered[outside], ordered[-1 - outside]), valid))


@kernel(static_argnums=2)
def _less_bias(estimate: jax.Array, samples: jax.Array, level: float, least: Any) -> Interval:
    plain, shift = _interval(estimate, samples, level), samples.mean() - estimate
    is_biased = jnp.abs(shift) > _BEYOND_CHANCE * samples.std() / len(samples) ** 0.5
    shift = jnp.where(is_biased, shift, 0)
    low = plain.low - shift - _LIFT_ALLOWED * jnp.maximum(shift, 0)
    high = plain.high - shift - _LIFT_ALLOWED * jnp.minimum(shift, 0)
    return Interval(estimate, jnp.maximum(low, least).astype(low.dtype), high)


def _check_options(metric: Metric, num_resamples: int, level: float) -> None:
    if not callable(metric):
        raise TypeError(f"metric must be a function such as tsmix.accuracy, not {metric!r}")
    arguments.require_int("num_resamples", num_resamples, 2)
    if not (isinstance(level, float) and 0 < level < 1):
        raise ValueError(f"level must be a Python float between 0 and 1, not {level!r}")
