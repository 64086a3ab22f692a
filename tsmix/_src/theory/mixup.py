"""The mixing set M_d (Definition A.1), and the predictions that minimise its loss (Lemma A.2)."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
from scipy.spatial import KDTree

from tsmix._src.core import arguments
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.theory import host

_BLOCK_ELEMENTS = 2**19
_TUPLES_PER_BLOCK = 2**14
_MAX_ENUMERATED = 10**8
_MOST_DRAWN = 2**20
_TRIAL_TUPLES = 200_000
_MIN_ACCEPTANCE = 1e-4
_SLACK = 1 + 1e-9  # so that rounding loses no point at the very limit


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
    random = host.generator(key)
    candidates = _Candidates(points, d, limit)
    if candidates.total <= _TRIAL_TUPLES:
        tuples = np.concatenate([np.empty((0, d + 1), np.intp), *candidates.every()])
        members = tuples[_members(points, tuples, limit)]
        if not len(members):
            raise ValueError(f"the mixing set is empty at d={d}; raise max_distance, or lower d")
        return random.choice(members, num_samples).astype(np.int32)

    found = []
    accepted = tried = 0
    size = _TRIAL_TUPLES
    while accepted < num_samples:
        tuples = candidates.draw(random, size)
        found.append(tuples[_members(points, tuples, limit)])
        accepted += len(found[-1])
        tried += size
        if accepted < _MIN_ACCEPTANCE * tried:
            raise ValueError(
                f"the mixing set is empty or too thin to sample at d={d}: {accepted} of "
                f"{tried:,} nearby tuples belong to it; lower d, or use tsmix.mixup's free partners"
            )
        size = min(int(1.1 * (num_samples - accepted) * tried / accepted) + 100, _MOST_DRAWN)
    return random.permutation(np.concatenate(found))[:num_samples].astype(np.int32)


def _valid_apexes(vertices: np.ndarray, max_distance: float, apexes: range) -> np.ndarray:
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


def _gather(points: np.ndarray, tuples: np.ndarray) -> np.ndarray:
    """The vertices `[d + 1, D, S]`. With the tuples last in memory, few dimensions are fast too."""
    if points.shape[1] > 8:
        return points[tuples].transpose(1, 2, 0)
    return np.take(points.T, tuples.T, axis=1).transpose(1, 0, 2)


def _members(points: np.ndarray, tuples: np.ndarray, limit: float) -> np.ndarray:
    size = tuples.shape[1]
    block = max(1, _BLOCK_ELEMENTS // (size * max(size, points.shape[1])))
    members = np.empty(len(tuples), bool)
    for start in range(0, len(tuples), block):
        vertices = _gather(points, tuples[start : start + block])
        members[start : start + block] = _valid_apexes(vertices, limit, range(size - 1, size))
    return members


class _Candidates:
    """The tuples whose points lie within reach of their apex, which include all of M_d."""

    def __init__(self, points: np.ndarray, d: int, limit: float) -> None:
        self._points, self._d, self._reach = points, d, limit * _SLACK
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
            choices = [self._neighbours(apex)] * self._d + [np.array([apex])]
            yield np.stack(np.meshgrid(*choices, indexing="ij"), axis=-1).reshape(-1, self._d + 1)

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MixupOptimum:
    """The result of `mixup_optimum`.

    Attributes:
      probs: `[M, K]`.
      reached: `[M]`, whether some mixture (of those sampled) gives the point.
      error: `[M]`, the largest standard error among the point's probabilities: 0 where all
        simplices were enumerated, and 1 where sampling found none around the point.
    """

    probs: np.ndarray
    reached: np.ndarray
    error: np.ndarray


def mixup_optimum(
    inputs: ArrayLike,
    labels: ArrayLike,
    points: ArrayLike,
    *,
    num_classes: int,
    max_distance: float,
    concentration: float = 1.0,
    smoothing: float = 0.0,
    key: jax.Array | None = None,
    num_samples: int = 100_000,
) -> MixupOptimum:
    """What the best of all d-Mixup models predicts at `points`, with d the inputs' dimension.

    Each simplex of the mixing set that holds a point votes for its vertices' labels with the
    point's barycentric weights. Its vote counts by the density of those weights over its volume.

    The loss says nothing where no mixture reaches. There the prediction is the class frequencies
    of the inputs within `max_distance`, with one further input spread evenly over all classes.

    Args:
      inputs: The training inputs `[N, d]`.
      labels: Integers `[N]`.
      points: Where to predict, `[M, d]`.
      num_classes: K.
      max_distance: The C of the mixing set; see `in_mixing_set`.
      concentration: Of the Dirichlet mixing weights, `tsmix.mixup`'s alpha; 1 is uniform.
      smoothing: The share of those local frequencies that is mixed in at reached points too. The
        optimum may give a class exactly 0, which makes a KL divergence infinite.
      key: Without one, every simplex is enumerated. With one, a neighbourhood that has more than
        `num_samples` simplices is sampled.
      num_samples: See `key`.

    Returns:
      A `MixupOptimum`.

    Raises:
      ValueError: If an argument is out of its range, or there is no `key` and a neighbourhood has
        over 100 million simplices.

    Example:
      >>> import tsmix.theory
      >>> best = tsmix.theory.mixup_optimum([0, 4], [0, 1], [1], num_classes=2, max_distance=5)
      >>> best.probs.tolist()
      [[0.75, 0.25]]
    """
    train = host.as_points("inputs", inputs)
    classes = host.as_classes(labels, len(train), num_classes)
    queries = host.as_points("points", points, train.shape[1])
    limit = host.as_limit("max_distance", max_distance)
    power = float(arguments.positive_scalar("concentration", concentration)) - 1
    share = float(arguments.bounded_scalar("smoothing", smoothing, 0, 1))
    arguments.require_int("num_samples", num_samples, 1)
    random = None if key is None else host.generator(key)

    probs = np.empty((len(queries), num_classes))
    reached, error = np.zeros(len(queries), bool), np.zeros(len(queries))
    tree = KDTree(train)
    for row, query in enumerate(queries):
        counts = np.bincount(classes[_near(tree, query, limit)], minlength=num_classes)
        probs[row] = (counts + 1 / num_classes) / (counts.sum() + 1)

    for rows, near in _neighbourhoods(tree, queries, limit):
        present, local_classes = np.unique(classes[near], return_inverse=True)
        votes = _Votes(queries[rows] - queries[rows[0]], len(present), power)
        local = train[near] - queries[rows[0]]
        size = train.shape[1] + 1
        sampled = random is not None and math.comb(len(near), size) > num_samples
        for tuples in _tuples(len(near), size, random if sampled else None, num_samples):
            votes.add(local, local_classes, tuples, limit)
        reached[rows] = votes.reached
        probs[rows[votes.reached]] *= share
        probs[np.ix_(rows, present)] += (1 - share) * votes.probs()
        error[rows] = votes.error() if sampled else 0
    return MixupOptimum(probs, reached, error)


def _near(tree: KDTree, point: np.ndarray, radius: float) -> np.ndarray:
    return np.array(tree.query_ball_point(point, radius * _SLACK, return_sorted=True), np.intp)


def _neighbourhoods(
    tree: KDTree, queries: np.ndarray, limit: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of nearby queries, which share their simplices, with the inputs in their reach."""
    query_tree = KDTree(queries)
    waiting = np.ones(len(queries), bool)
    for first in range(len(queries)):
        if waiting[first]:
            rows = _near(query_tree, queries[first], limit)
            rows = rows[waiting[rows]]
            waiting[rows] = False
            near = _near(tree, queries[first], 2 * limit)
            distances, _ = KDTree(queries[rows]).query(tree.data[near])
            near = near[distances <= limit * _SLACK]
            if len(near) > queries.shape[1]:
                yield rows, near


def _tuples(
    num_points: int, size: int, random: np.random.Generator | None, num_samples: int
) -> Iterator[np.ndarray]:
    block = max(1, min(_TUPLES_PER_BLOCK, _BLOCK_ELEMENTS // size**2))
    if random is not None:
        for start in range(0, num_samples, block):
            yield random.integers(num_points, size=(min(block, num_samples - start), size))
        return
    count = math.comb(num_points, size)
    if count > _MAX_ENUMERATED:
        raise ValueError(
            f"{num_points} nearby inputs in {size - 1} dimensions make too many simplices to "
            "enumerate; pass a key to sample them, or lower max_distance"
        )
    flat = itertools.chain.from_iterable(itertools.combinations(range(num_points), size))
    for _ in range(0, count, block):
        yield np.fromiter(itertools.islice(flat, block * size), np.intp).reshape(-1, size)


class _Votes:
    """Eq. A.14's sums at some points, with the second moments that give their standard error."""

    def __init__(self, points: np.ndarray, num_classes: int, power: float) -> None:
        self._points = np.column_stack([points, np.ones(len(points))])
        self._power = power
        # With weight w and a class's share t: the sums of w t, w² t and w² t².
        self._sums = np.zeros((3, len(points), num_classes))

    @property
    def reached(self) -> np.ndarray:
        return self._sums[0].sum(axis=1) > 0

    def add(self, inputs: np.ndarray, labels: np.ndarray, tuples: np.ndarray, limit: float) -> None:
        size = tuples.shape[1]
        # A set of points is in M_d once for each valid apex and each order of the others.
        copies = _valid_apexes(_gather(inputs, tuples), limit, range(size))
        tuples, copies = tuples[copies > 0], copies[copies > 0]
        vertices = inputs[tuples]
        matrices = np.concatenate([vertices, np.ones((len(tuples), size, 1))], axis=2)
        volumes = np.abs(np.linalg.det(matrices))
        # Definition A.1 admits flat simplices, whose mixtures have no volume.
        solid = volumes > 1e-12 * np.ptp(vertices, axis=1).prod(axis=1)
        if not solid.any():
            return
        inverses = np.linalg.inv(matrices[solid]).transpose(2, 1, 0).copy()
        votes, labels = copies[solid] / volumes[solid], labels[tuples[solid]]
        block = max(1, _BLOCK_ELEMENTS // (size * len(votes)))
        for start in range(0, len(self._points), block):
            self._tally(slice(start, start + block), inverses, votes, labels)

    def _tally(
        self, rows: slice, inverses: np.ndarray, votes: np.ndarray, labels: np.ndarray
    ) -> None:
        barycentric = self._points[rows] @ inverses  # [vertex, point, simplex]
        point, simplex = np.nonzero((barycentric >= -1e-12).all(axis=0))
        shares = np.maximum(barycentric[:, point, simplex], 0)
        weights = votes[simplex]
        if self._power:
            weights = weights * np.prod(np.maximum(len(shares) * shares, 1e-12) ** self._power, 0)
        classes = labels[simplex].T
        of_class = sum(share * (classes == own) for share, own in zip(shares, classes, strict=True))
        cells = (point * self._sums.shape[-1] + classes).ravel()
        terms = weights * shares, weights**2 * shares, weights**2 * shares * of_class
        for sums, term in zip(self._sums[:, rows], terms, strict=True):
            sums += np.bincount(cells, term.ravel(), sums.size).reshape(sums.shape)

    def probs(self) -> np.ndarray:
        return self._sums[0] / self._total()

    def error(self) -> np.ndarray:
        probs = self.probs()
        _, cross, squares = self._sums / self._total() ** 2
        concentration = cross.sum(axis=1)  # one over the effective number of simplices
        variance = (squares - 2 * probs * cross + probs**2 * concentration[:, None]).max(axis=1)
        # A handful of simplices cannot show their own spread.
        return np.where(self.reached, np.sqrt(np.maximum(variance, 0) + concentration**2 / 4), 1)

    def _total(self) -> np.ndarray:
        return np.where(self.reached, self._sums[0].sum(axis=1), 1)[:, None]
