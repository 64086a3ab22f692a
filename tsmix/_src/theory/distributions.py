"""Pairs of overlapping classes: Definition 4.1 on the line, and cubes in more dimensions."""

import jax
import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.theory import host


def overlapping_supports(*, num_classes: int, alpha: float, dim: int = 1) -> np.ndarray:
    """Where each class's unit cube lies: the paper's β.

    Classes 2j and 2j + 1 form a pair and share `1 - alpha` of their volume: the second is the
    first, moved along the diagonal. The pairs stand on a grid with spacing K. With `dim=1` this is
    Definition 4.1, with classes counted from 0. In any dimension it meets Definition 4.4 with
    M = 1, and the separation of Assumption A.3.

    Args:
      num_classes: K.
      alpha: The share of a class that does not overlap, from 0 to 1.
      dim: The number of input dimensions.

    Returns:
      Float64 `[K, dim]`, each cube's lowest corner.

    Raises:
      ValueError: If an argument is out of its range.

    Example:
      >>> import tsmix.theory
      >>> tsmix.theory.overlapping_supports(num_classes=4, alpha=0.25).ravel().tolist()
      [0.0, 0.25, 4.0, 4.25]
    """
    arguments.require_int("num_classes", num_classes, 2)
    arguments.require_int("dim", dim, 1)
    shift = 1 - (1 - float(arguments.bounded_scalar("alpha", alpha, 0, 1))) ** (1 / dim)
    pair, second = np.divmod(np.arange(num_classes), 2)
    side = 1
    while side**dim <= int(pair[-1]):
        side += 1
    cells = np.empty((num_classes, dim))
    for axis in range(dim):
        pair, cells[:, axis] = np.divmod(pair, side)
    return num_classes * cells + shift * second[:, None]


def sample_overlapping(
    key: jax.Array, num_examples: int, *, num_classes: int, alpha: float, dim: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Draws from the overlapping classes: a uniform class, then a uniform point of its cube.

    Args:
      key: A random key.
      num_examples: N.
      num_classes, alpha, dim: As for `overlapping_supports`.

    Returns:
      Float64 inputs `[N, dim]` and integer labels `[N]`.

    Raises:
      ValueError: If an argument is out of its range.

    Example:
      >>> import jax, tsmix.theory
      >>> x, y = tsmix.theory.sample_overlapping(jax.random.key(0), 5, num_classes=4, alpha=0.25)
      >>> x.shape, y.shape
      ((5, 1), (5,))
    """
    corners = overlapping_supports(num_classes=num_classes, alpha=alpha, dim=dim)
    count = arguments.require_int("num_examples", num_examples, 1)
    random = host.generator(key)
    labels = random.integers(num_classes, size=count, dtype=np.int32)
    return corners[labels] + random.random((count, dim)), labels


def overlapping_posterior(inputs: ArrayLike, *, num_classes: int, alpha: float) -> np.ndarray:
    """The exact class probabilities of `sample_overlapping`'s distribution.

    Args:
      inputs: `[N, dim]`, or `[N]` on the line.
      num_classes, alpha: As for `overlapping_supports`.

    Returns:
      `[N, K]`, with a row of zeros where no class lives.

    Raises:
      ValueError: If an input is not finite, or an argument is out of its range.

    Example:
      >>> import tsmix.theory
      >>> tsmix.theory.overlapping_posterior([0.1, 0.5], num_classes=2, alpha=0.25).tolist()
      [[1.0, 0.0], [0.5, 0.5]]
    """
    points = host.as_points("inputs", inputs)
    corners = overlapping_supports(num_classes=num_classes, alpha=alpha, dim=points.shape[1])
    inside = np.ones((len(points), num_classes), bool)
    for values, low in zip(points.T, corners.T, strict=True):
        inside &= (values[:, None] >= low) & (values[:, None] <= low + 1)
    return inside / np.maximum(inside.sum(axis=1, keepdims=True), 1)
