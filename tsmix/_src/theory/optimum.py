"""The predictions that minimise the d-Mixup loss (Lemma A.2)."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.theory import host
from tsmix._src.theory.mixing_set import gather, valid_apexes

_MAX_ENUMERATED = 10**8
_TUPLES_PER_BLOCK = 2**14
_BLOCK_ELEMENTS = 2**19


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
        count = math.comb(len(near), train.shape[1] + 1)
        votes = _Votes(queries[rows] - queries[rows[0]], len(present), power)
        sampled = random is not None and count > num_samples
        local = train[near] - queries[rows[0]]
        for tuples in _tuples(local.shape, count, random if sampled else None, num_samples):
            votes.add(local, local_classes, tuples, limit)
        reached[rows] = votes.reached
        probs[rows[votes.reached]] *= share
        probs[np.ix_(rows, present)] += (1 - share) * votes.probs()
        error[rows] = votes.error() if sampled else 0
    return MixupOptimum(probs, reached, error)


def _near(tree: KDTree, point: np.ndarray, radius: float) -> np.ndarray:
    return np.array(tree.query_ball_point(point, radius * (1 + 1e-9), return_sorted=True), np.intp)


def _neighbourhoods(
    tree: KDTree, queries: np.ndarray, limit: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of nearby queries, which share their simplices, with the inputs in their reach."""
    query_tree, waiting = KDTree(queries), np.ones(len(queries), bool)
    for first in range(len(queries)):
        if waiting[first]:
            rows = _near(query_tree, queries[first], limit)
            rows = rows[waiting[rows]]
            waiting[rows] = False
            near = _near(tree, queries[first], 2 * limit)
            distances, _ = KDTree(queries[rows]).query(tree.data[near])
            near = near[distances <= limit * (1 + 1e-9)]
            if len(near) > queries.shape[1]:
                yield rows, near


def _tuples(
    shape: tuple[int, ...], count: int, random: np.random.Generator | None, num_samples: int
) -> Iterator[np.ndarray]:
    num_points, size = shape[0], shape[1] + 1
    block = max(1, min(_TUPLES_PER_BLOCK, _BLOCK_ELEMENTS // size**2))
    if random is not None:
        for start in range(0, num_samples, block):
            yield random.integers(num_points, size=(min(block, num_samples - start), size))
        return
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
        copies = valid_apexes(gather(inputs, tuples), limit, range(size))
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
        of_class = np.sum(
            [share * (classes == own) for share, own in zip(shares, classes, strict=True)], 0
        )
        cells = np.broadcast_to(point, classes.shape).ravel(), classes.ravel()
        terms = weights * shares, weights**2 * shares, weights**2 * shares * of_class
        for sums, term in zip(self._sums[:, rows], terms, strict=True):
            sums += sparse.coo_array((term.ravel(), cells), shape=sums.shape).toarray()

    def probs(self) -> np.ndarray:
        return self._sums[0] / self._total()

    def error(self) -> np.ndarray:
        probs, (_, cross, squares) = self.probs(), self._sums / self._total() ** 2
        concentration = cross.sum(axis=1)  # one over the effective number of simplices
        variance = (squares - 2 * probs * cross + probs**2 * concentration[:, None]).max(axis=1)
        # A handful of simplices cannot show their own spread.
        return np.where(self.reached, np.sqrt(np.maximum(variance, 0) + concentration**2 / 4), 1)

    def _total(self) -> np.ndarray:
        return np.where(self.reached, self._sums[0].sum(axis=1), 1)[:, None]
