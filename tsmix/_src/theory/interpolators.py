"""Definitions 3.1, 3.2 and 3.4 as checks of any model, and a model that meets the first two."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import special
from scipy.spatial import KDTree

from tsmix._src.core import arguments
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.theory import host
from tsmix._src.theory.mixup import mixup_optimum, sample_mixing_set

_ROWS_PER_CALL = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ErmCheck:
    """The result of `check_erm_interpolator`.

    Attributes:
      holds: Whether every training point meets Definition 3.1.
      share: The share of the points that do.
      margins: `[N]`, the label's logit less the largest other one.
      spreads: `[N]`, the range of the other logits.
    """

    holds: bool
    share: float
    margins: np.ndarray
    spreads: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Regularity:
    """The result of `estimate_regularity`.

    Attributes:
      share: The share of the points that are regular: those with `kept >= 1 - 1/K`.
      kept: `[N]`, the share of each point's ball in which its label's logit stays within Lγ.
      lipschitz: `[N]`, the smallest L at which each point would be regular.
    """

    share: float
    kept: np.ndarray
    lipschitz: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MixupCheck:
    """The result of `check_mixup_interpolator`.

    Attributes:
      holds: Whether the model is within the tolerance at every sampled mixture.
      share: The share of the mixtures at which it is.
      deviations: `[M]`, the largest difference from the optimum's probabilities.
      errors: `[M]`, the optimum's own standard error.
    """

    holds: bool
    share: float
    deviations: np.ndarray
    errors: np.ndarray


def nearest_neighbor_interpolator(
    inputs: ArrayLike, labels: ArrayLike, *, num_classes: int
) -> host.Predict:
    """A model whose logit is `1 + log K` for the nearest input's label, and 0 for all others.

    It is an ERM interpolator, and regular around every input with no other class close by.

    Args:
      inputs: The training inputs `[N, ...]`.
      labels: Integers `[N]`.
      num_classes: K.

    Returns:
      A function from points `[M, ...]` to logits `[M, K]`.

    Raises:
      ValueError: If an input is not finite, or a label is not a class.

    Example:
      >>> import tsmix.theory
      >>> model = tsmix.theory.nearest_neighbor_interpolator([0, 1], [0, 1], num_classes=2)
      >>> model([0.4, 0.6]).argmax(axis=1).tolist()
      [0, 1]
    """
    tree = KDTree(host.as_points("inputs", inputs))
    classes = host.as_classes(labels, tree.n, num_classes)

    def predict(points: ArrayLike) -> np.ndarray:
        _, nearest = tree.query(host.as_points("points", points, tree.m))
        is_own = classes[nearest, None] == np.arange(num_classes)
        return is_own * np.float32(1 + math.log(num_classes))

    return predict


def check_erm_interpolator(
    logits: ArrayLike, labels: ArrayLike, *, max_spread: float = math.inf
) -> ErmCheck:
    """Definition 3.1: whether each label's logit leads all others by more than log K.

    Args:
      logits: `[N, K]`, at the training inputs.
      labels: Integers `[N]`.
      max_spread: The paper's C: the other logits must lie closer together than this.

    Returns:
      An `ErmCheck`.

    Raises:
      ValueError: If a row has NaN, `+inf` or only `-inf`, or a label is not a class.

    Example:
      >>> import tsmix.theory
      >>> check = tsmix.theory.check_erm_interpolator([[3, 1, 0], [1, 0, 0]], [0, 0])
      >>> check.holds, check.margins.tolist(), check.spreads.tolist()
      (False, [2.0, 1.0], [1.0, 0.0])
    """
    scores = host.as_logits(logits)
    own = host.as_classes(labels, *scores.shape)[:, None] == np.arange(scores.shape[1])
    high = scores.max(axis=1, where=~own, initial=-np.inf)
    low = scores.min(axis=1, where=~own, initial=np.inf)
    margins, spreads = scores[own] - high, _distance(high, low)
    meets = (margins > math.log(own.shape[1])) & (spreads < host.as_limit("max_spread", max_spread))
    return ErmCheck(bool(meets.all()), float(meets.mean()), margins, spreads)


def estimate_regularity(
    key: jax.Array,
    predict: host.Predict,
    inputs: ArrayLike,
    labels: ArrayLike,
    *,
    radius: float,
    lipschitz: float = 1.0,
    density: Callable[[np.ndarray, np.ndarray], Any] | None = None,
    num_samples: int = 200,
) -> Regularity:
    """Definition 3.2, by sampling a ball around each given training point.

    A model is γ-regular over a region if `share`, for the points in that region, stays above a
    constant as the data grows.

    Args:
      key: A random key.
      predict: The model: float64 inputs `[M, ...]` to logits `[M, K]`.
      inputs: `[N, ...]`.
      labels: Integers `[N]`.
      radius: γ.
      lipschitz: L.
      density: `density(points, labels)` gives each point's density under its label's class, up to
        a factor. Without it the ball is weighted evenly.
      num_samples: Draws in each ball.

    Returns:
      A `Regularity`.

    Raises:
      ValueError: If an argument is out of its range, or `predict` or `density` gives a bad value.

    Example:
      >>> import jax, tsmix.theory
      >>> data = [0.0, 5.0, 5.01], [0, 0, 1]
      >>> model = tsmix.theory.nearest_neighbor_interpolator(*data, num_classes=2)
      >>> found = tsmix.theory.estimate_regularity(jax.random.key(0), model, *data, radius=1)
      >>> (found.kept == 1).tolist()
      [True, False, False]
    """
    centres = host.as_inputs("inputs", inputs)
    radius = float(arguments.positive_scalar("radius", radius))
    lipschitz = float(arguments.bounded_scalar("lipschitz", lipschitz, 0))
    arguments.require_int("num_samples", num_samples, 1)
    logits = _logits(predict, centres)
    classes = host.as_classes(labels, *logits.shape)
    needed = 1 - 1 / logits.shape[1] - 1e-12
    random = host.generator(key)
    kept, smallest = np.empty((2, len(centres)))
    for row, (centre, label) in enumerate(zip(centres, classes, strict=True)):
        points = centre + radius * _unit_ball(random, num_samples, centre.shape)
        weights = np.ones(num_samples)
        if density is not None:
            weights = np.asarray(density(points, np.full(num_samples, label)), float)
        if weights.shape != (num_samples,) or weights.min() < 0 or not 0 < weights.sum() < np.inf:
            raise ValueError(f"density must give [M] weights, not all 0, but not near row {row}")
        slopes = _distance(_logits(predict, points)[:, label], logits[row, label]) / radius
        kept[row] = np.average(slopes <= lipschitz, weights=weights)
        smallest[row] = np.quantile(slopes, needed, weights=weights, method="inverted_cdf")
    return Regularity(float(np.mean(kept >= needed)), kept, smallest)


def check_mixup_interpolator(
    key: jax.Array,
    predict: host.Predict,
    inputs: ArrayLike,
    labels: ArrayLike,
    *,
    max_distance: float,
    concentration: float = 1.0,
    tolerance: float | None = None,
    num_points: int = 256,
    num_samples: int = 100_000,
) -> MixupCheck:
    """Definition 3.4: compares a model with `mixup_optimum` at random mixtures.

    Args:
      key, predict: As for `estimate_regularity`.
      inputs, labels, max_distance, concentration, num_samples: As for `mixup_optimum`.
      tolerance: For the difference in each probability; 1 / K by default. Where the optimum is
        sampled, four of its standard errors are added.
      num_points: How many mixtures to draw.

    Returns:
      A `MixupCheck`.

    Raises:
      ValueError: As `sample_mixing_set` does, or if no sampled simplex holds any mixture.

    Example:
      >>> import jax, tsmix.theory
      >>> data, key = ([0.0, 1.0], [0, 1]), jax.random.key(0)
      >>> model = tsmix.theory.nearest_neighbor_interpolator(*data, num_classes=2)
      >>> limits = {"max_distance": 2, "tolerance": 0.1}
      >>> tsmix.theory.check_mixup_interpolator(key, model, *data, **limits).holds
      False
    """
    train = host.as_inputs("inputs", inputs)
    arguments.require_int("num_points", num_points, 1)
    arguments.positive_scalar("concentration", concentration)
    tuple_key, weight_key, optimum_key = jax.random.split(key, 3)
    d = train[0].size
    tuples = sample_mixing_set(tuple_key, train, num_points, d=d, max_distance=max_distance)
    weights = host.generator(weight_key).dirichlet([concentration] * (d + 1), num_points)
    points = np.einsum("mj,mj...->m...", weights, train[tuples])
    probs = special.softmax(_logits(predict, points), axis=1)
    if tolerance is None:
        tolerance = 1 / probs.shape[1]
    best = mixup_optimum(
        train,
        labels,
        points,
        num_classes=probs.shape[1],
        max_distance=max_distance,
        concentration=concentration,
        key=optimum_key,
        num_samples=num_samples,
    )
    if not best.reached.any():
        raise ValueError("no sampled simplex holds any of the mixtures; raise num_samples")
    deviations = np.abs(probs - best.probs).max(axis=1)[best.reached]
    errors = best.error[best.reached]
    meets = deviations <= float(arguments.bounded_scalar("tolerance", tolerance, 0)) + 4 * errors
    return MixupCheck(bool(meets.all()), float(meets.mean()), deviations, errors)


def _logits(predict: host.Predict, points: np.ndarray) -> np.ndarray:
    batches = np.split(points, range(_ROWS_PER_CALL, len(points), _ROWS_PER_CALL))
    return np.concatenate([host.as_logits(predict(batch), len(batch)) for batch in batches])


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Two logits of -inf are equal."""
    return np.abs(np.subtract(a, b, out=np.zeros_like(a), where=a != b))


def _unit_ball(random: np.random.Generator, count: int, shape: tuple[int, ...]) -> np.ndarray:
    # Dropping two coordinates of a point on a sphere leaves a uniform point in the ball.
    normal = random.standard_normal((count, math.prod(shape) + 2))
    return (normal[:, 2:] / np.linalg.norm(normal, axis=1, keepdims=True)).reshape(count, *shape)
