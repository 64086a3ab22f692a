import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import tsmix
from tsmix import theory
from tsmix._src.theory import mixup

KEY = jax.random.key(0)


def definition_a_1(points, limit):
    d = points.shape[1]

    def belongs(sigma):
        edges = points[list(sigma[:-1])] - points[sigma[-1]]
        if not edges.any(axis=1).all():
            return False
        units = edges / np.linalg.norm(edges, axis=1, keepdims=True)
        return all(a @ b <= 1 / (2 * d) for a, b in itertools.combinations(units, 2)) and all(
            np.linalg.norm(points[i] - points[j]) <= limit for i in sigma for j in sigma
        )

    return np.array(list(filter(belongs, itertools.product(range(len(points)), repeat=d + 1))))


def small_set(dim, count=7):
    return np.random.default_rng(dim).random((count, dim)), np.arange(count) % 3


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_membership_is_the_definitions(dim):
    points = np.vstack([small_set(dim)[0], small_set(dim)[0][:1]]) + 5e5  # one point twice
    tuples = np.array(list(itertools.product(range(8), repeat=dim + 1)))
    found = tuples[theory.in_mixing_set(points, tuples, max_distance=0.9)]
    assert 0 < len(found) < len(tuples)
    assert_array_equal(found, definition_a_1(points, 0.9))


@pytest.mark.parametrize("trial", [50, 10**5], ids=["by rejection", "by enumeration"])
@pytest.mark.parametrize("limit", [0.6, np.inf])
def test_the_sampler_is_uniform(trial, limit, monkeypatch):
    monkeypatch.setattr(mixup, "_TRIAL_TUPLES", trial)
    points, _ = small_set(2, 10)
    samples = theory.sample_mixing_set(KEY, points, 30_000, d=2, max_distance=limit)
    found, counts = np.unique(samples[:15_000], axis=0, return_counts=True)
    assert_array_equal(found, definition_a_1(points, limit))
    assert stats.chisquare(counts).pvalue > 0.001


def test_samples_feed_mix_examples():
    points, labels = theory.sample_overlapping(KEY, 200, num_classes=8, alpha=0.5, dim=2)
    tuples = theory.sample_mixing_set(KEY, points, 64, d=2, max_distance=2)
    weights = tsmix.sample_simplex(KEY, 2, (64,))
    _, soft = tsmix.mix_examples(points, labels, tuples, weights, num_classes=8)
    assert_allclose(np.reshape(soft, (64, 4, 2)).sum(2).max(1), 1, rtol=1e-5)  # one pair each


def test_an_empty_or_thin_set_says_so():
    for points, d in (([0, 5, 10], 1), ([1, 1, 1], 1), ([0, 0.1, 0.2, 0.3], 3)):
        with pytest.raises(ValueError, match="is empty at"):
            theory.sample_mixing_set(KEY, points, 5, d=d, max_distance=1)
    wide = np.random.default_rng(0).normal(size=(100, 300))
    with pytest.raises(ValueError, match="too thin"):
        theory.sample_mixing_set(KEY, wide, 5, d=3, max_distance=np.inf)


@pytest.mark.parametrize(("dim", "concentration"), [(1, 1), (1, 3), (2, 1), (2, 2), (3, 1)])
def test_the_optimum_minimises_the_loss_over_a_free_table(dim, concentration):
    """The table has a row of logits per cell of a grid. Nothing here uses Lemma A.2."""
    points, labels = small_set(dim)
    random, side = np.random.default_rng(0), {1: 60, 2: 36, 3: 22}[dim]
    tuples = random.choice(definition_a_1(points, 0.9), 1_000_000)
    weights = random.dirichlet([concentration] * (dim + 1), len(tuples))
    mixed = np.einsum("mj,mjd->md", weights, points[tuples])
    cells = (mixed * side).astype(int) @ side ** np.arange(dim)
    shares = [(weights * (labels[tuples] == y)).sum(1) for y in range(3)]
    chosen = np.argsort(-np.bincount(cells))[:200:5]
    chosen = chosen[np.bincount(cells)[chosen] >= 500]
    targets = np.transpose([np.bincount(cells, share)[chosen] for share in shares])

    def loss(table):
        log_probs = special.log_softmax(table.reshape(-1, 3), axis=1)
        slope = np.exp(log_probs) * targets.sum(1, keepdims=True) - targets
        return -(targets * log_probs).sum(), slope.ravel()

    table = optimize.minimize(loss, np.zeros(targets.size), jac=True, method="L-BFGS-B").x
    inside = np.concatenate([mixed[cells == cell][:500] for cell in chosen])
    best = theory.mixup_optimum(
        points, labels, inside, num_classes=3, max_distance=0.9, concentration=concentration
    )
    assert len(chosen) >= 8 and best.reached.all() and not best.error.any()
    expected = special.softmax(table.reshape(-1, 3), axis=1)
    assert_allclose(best.probs.reshape(-1, 500, 3).mean(1), expected, atol=0.025)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_optimum_is_equation_a_14_far_from_the_origin_too(dim):
    points, labels = small_set(dim)
    queries = np.random.default_rng(1).dirichlet(np.ones(7), 50) @ points
    xi = np.zeros((50, 3))
    for sigma in definition_a_1(points, 0.9):
        edges = (points[sigma[:-1]] - points[sigma[-1]]).T
        weights = np.linalg.solve(edges, (queries - points[sigma[-1]]).T).T
        weights = np.column_stack([weights, 1 - weights.sum(1)])
        inside = (weights >= 0).all(1, keepdims=True)
        xi += inside * weights @ np.eye(3)[labels[sigma]] / abs(np.linalg.det(edges))
    best = theory.mixup_optimum(
        points + 5e5, labels, queries + 5e5, num_classes=3, max_distance=0.9
    )
    assert_array_equal(best.reached, xi.any(1))
    xi = xi[best.reached]
    assert len(xi) > 10
    assert_allclose(best.probs[best.reached], xi / xi.sum(1, keepdims=True), atol=1e-7)


@pytest.mark.parametrize(("dim", "count"), [(1, 300), (2, 70), (3, 40)])
def test_the_error_estimate_matches_the_sampling_error(dim, count):
    points, labels = small_set(dim, count)
    queries = 0.3 + 0.4 * np.random.default_rng(9).random((12, dim))
    options = {"num_classes": 2, "max_distance": 2}
    exact = theory.mixup_optimum(points, labels % 2, queries, **options)
    scores = []
    for key in jax.random.split(KEY, 20):
        found = theory.mixup_optimum(
            points, labels % 2, queries, key=key, num_samples=1000 * 4**dim // 2, **options
        )
        scores.append((found.probs - exact.probs)[:, 0] / found.error)
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_unreached_points_get_the_local_frequencies():
    best = theory.mixup_optimum(
        [0, 1, 1], [0, 1, 1], [0.5, 1.5, 50], num_classes=4, max_distance=2, smoothing=0.1
    )
    local = np.array([1.25, 2.25, 0.25, 0.25]) / 4
    assert best.reached.tolist() == [True, False, False]
    assert_allclose(best.probs, [0.9 * np.array([0.5, 0.5, 0, 0]) + 0.1 * local, local, [0.25] * 4])
    flat = theory.mixup_optimum(
        np.outer(range(4), [1, 1]), [0, 1] * 2, [[1.5, 1.5]], num_classes=2, max_distance=9
    )
    assert not flat.reached.any() and flat.probs.tolist() == [[0.5, 0.5]]


def test_memory_is_bounded_and_a_hopeless_enumeration_is_refused():
    points, labels = small_set(3, 2000)
    options = {"num_classes": 3, "max_distance": 2}
    with pytest.raises(ValueError, match="pass a key"):
        theory.mixup_optimum(points, labels, points[:5], **options)
    tracemalloc.start()
    theory.mixup_optimum(points, labels, points[:300] / 2, key=KEY, num_samples=500_000, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
