"""The mixing set M_d of Definition A.1: tuples of close points, spread in direction."""

import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
from scipy.spatial import KDTree

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.theory import host

_BLOCK_ELEMENTS = 2**20
_TRIAL_TUPLES = 200_000
_MIN_ACCEPTANCE = 1e-4


def in_mixing_set(inputs: ArrayLike, indices: ArrayLike, *, max_distance: float) -> np.ndarray:
    """Whether tuples of points belong to the mixing set M_d of Definition A.1.

    The last point is the apex. The edges from it to the others must not be zero, and the
    cosine between any two of them is at most 1 / 2d.

    Args:
      inputs: `[N, ...]`.
      indices: Integers `[..., d + 1]`, rows of `inputs`.
      max_distance: The paper's C: no two points of a tuple lie further apart. It may be infinite.

    Returns:
      Booleans `[...]`.

    Raises:
      ValueError: If an input is not finite, or an index is out of range.

    Example:
      >>> import tsmix.theory
      >>> corner = [[1, 0], [0, 1], [0, 0]]
      >>> tsmix.theory.in_mixing_set(corner, [[0, 1, 2], [2, 1, 0]], max_distance=2).tolist()
      [True, False]
    """
    points = host.as_points("inputs", inputs)
    tuples = host.as_indices("indices", indices, len(points))
    if tuples.ndim == 0 or tuples.shape[-1] < 2:
        raise ValueError(f"indices must have shape [..., d + 1] with d >= 1, not {tuples.shape}")
    limit = host.as_limit("max_distance", max_distance)
    return _members(points, tuples.reshape(-1, tuples.shape[-1]), limit).reshape(tuples.shape[:-1])


def sample_mixing_set(
    key: jax.Array, inputs: ArrayLike, num_samples: int, *, d: int, max_distance: float
) -> np.ndarray:
    """Draws tuples of points, independent and uniform over the mixing set M_d.

    To train on them, give `tsmix.mix_examples` a batch with `tsmix.sample_simplex` weights.

    Args:
      key: A random key.
      inputs, max_distance: As for `in_mixing_set`.
      num_samples: How many tuples to draw.
      d: Each has d + 1 points.

    Returns:
      Integers `[num_samples, d + 1]`, rows of `inputs`.

    Raises:
      ValueError: If M_d is empty, or holds under 1 in 10,000 of the tuples whose points lie
        within `max_distance` of their apex. In many dimensions that is usual for d > 1, since
        two edges from one point then meet at about 60 degrees.

    Example:
      >>> import jax, tsmix.theory
      >>> key = jax.random.key(0)
      >>> pairs = tsmix.theory.sample_mixing_set(key, [0, 1, 9], 50, d=1, max_distance=2)
      >>> sorted(set(map(tuple, pairs.tolist())))
      [(0, 1), (1, 0)]
    """
    points = host.as_points("inputs", inputs)
    arguments.require_int("num_samples", num_samples, 1)
    d = arguments.require_int("d", d, 1)
    limit = host.as_limit("max_distance", max_distance)
    random, candidates = host.generator(key), _Candidates(points, d, limit)
    if candidates.total <= _TRIAL_TUPLES:
        tuples = np.concatenate([np.empty((0, d + 1), np.intp), *candidates.every()])
        members = tuples[_members(points, tuples, limit)]
        if not len(members):
            raise ValueError(f"the mixing set is empty at d={d}; raise max_distance, or lower d")
        return random.choice(members, num_samples).astype(np.int32)

    found, accepted, tried, size = [], 0, 0, _TRIAL_TUPLES
    while accepted < num_samples:
        tuples = candidates.draw(random, size)
        found.append(tuples[_members(points, tuples, limit)])
        accepted, tried = accepted + len(found[-1]), tried + size
        if accepted < _MIN_ACCEPTANCE * tried:
            raise ValueError(
                f"the mixing set is empty or too thin to sample at d={d}: {accepted} of "
                f"{tried:,} nearby tuples belong to it; lower d, or use tsmix.mixup's free partners"
            )
        size = min(int(1.1 * (num_samples - accepted) * tried / accepted) + 100, _BLOCK_ELEMENTS)
    return random.permutation(np.concatenate(found))[:num_samples].astype(np.int32)


def valid_apexes(vertices: np.ndarray, max_distance: float, apexes: range) -> np.ndarray:
    """For `[d + 1, D, S]` vertices, how many of `apexes` can be the last point of a member."""
    size = len(vertices)
    squares = np.zeros((size, size, vertices.shape[-1]))
    for i, j in itertools.combinations(range(size), 2):
        edge = vertices[i] - vertices[j]
        squares[i, j] = squares[j, i] = np.einsum("ds,ds->s", edge, edge)
    count = np.zeros(vertices.shape[-1], int)
    for apex in apexes:
        others = [i for i in range(size) if i != apex]
        valid = (squares[apex, others] > 0).all(axis=0)
        for i, j in itertools.combinations(others, 2):  # by the law of cosines
            a, b = squares[apex, i], squares[apex, j]
            valid &= (a + b - squares[i, j]) * (size - 1) <= np.sqrt(a * b)
        count += valid
    return count * (np.sqrt(squares.max(axis=(0, 1))) <= max_distance)


def gather(points: np.ndarray, tuples: np.ndarray) -> np.ndarray:
    """The vertices `[d + 1, D, S]`. With the tuples last in memory, few dimensions are fast too."""
    if points.shape[1] > 8:
        return points[tuples].transpose(1, 2, 0)
    return np.take(points.T, tuples.T, axis=1).transpose(1, 0, 2)


def _members(points: np.ndarray, tuples: np.ndarray, limit: float) -> np.ndarray:
    size = tuples.shape[1]
    block = max(1, _BLOCK_ELEMENTS // (size * max(size, points.shape[1])))
    members = np.empty(len(tuples), bool)
    for start in range(0, len(tuples), block):
        vertices = gather(points, tuples[start : start + block])
        members[start : start + block] = valid_apexes(vertices, limit, range(size - 1, size))
    return members


class _Candidates:
    """The tuples whose points lie within reach of their apex, which include all of M_d."""

    def __init__(self, points: np.ndarray, d: int, limit: float) -> None:
        self._points, self._d, self._reach = points, d, limit * (1 + 1e-9)
        self._tree = KDTree(points) if np.linalg.norm(np.ptp(points, axis=0)) > limit else None
        counts = np.full(len(points), len(points))
        if self._tree is not None:
            counts = self._tree.query_ball_point(points, self._reach, return_length=True)
        others = np.where(counts > d, counts - 1, 0)
        most = max(1, int(others.max()))
        self._weights = (others / most) ** d
        self.total = self._weights.sum() * math.exp(min(d * math.log(most), 100))

    def every(self) -> Iterator[np.ndarray]:
        for apex in np.flatnonzero(self._weights).tolist():
            grids = np.meshgrid(
                *[self._neighbours(apex)] * self._d, np.array([apex]), indexing="ij"
            )
            yield np.stack(grids, axis=-1).reshape(-1, self._d + 1)

    def draw(self, random: np.random.Generator, size: int) -> np.ndarray:
        """Uniform over the candidates, in the order of their apexes."""
        counts = random.multinomial(size, self._weights / self._weights.sum())
        partners = [
            random.choice(self._neighbours(apex), (counts[apex], self._d))
            for apex in np.flatnonzero(counts).tolist()
        ]
        return np.column_stack([np.concatenate(partners), np.repeat(range(len(counts)), counts)])

    def _neighbours(self, apex: int) -> np.ndarray:
        if self._tree is None:
            return np.delete(np.arange(len(self._points)), apex)
        near = np.array(self._tree.query_ball_point(self._points[apex], self._reach))
        return near[near != apex]
