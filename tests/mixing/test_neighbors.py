import functools
import tracemalloc

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import softmax

import tsmix
from tsmix import training
from tsmix._src.mixing import neighbors

KEY = jax.random.key(0)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(neighbors, "_BLOCK_ROWS", 7)


def distances(points):
    points = np.float64(points).reshape(len(points), -1)
    return cdist(points, points) + np.diag(np.full(len(points), np.inf))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def indices(inputs, count=60, **options):
    return tsmix.find_neighbors(inputs, np.zeros(count, int), **options).indices


@pytest.mark.parametrize("shape", [(), (3,), (9,), (4, 5)])
@pytest.mark.parametrize("count", [1, 10, 59])
def test_the_search_is_that_of_brute_force(small_blocks, shape, count):
    points = normal(60, *shape)
    assert_array_equal(indices(points, num_neighbors=count), distances(points).argsort()[:, :count])


@pytest.mark.parametrize("dimensions", [2, 12])
def test_tight_clusters_far_from_the_origin_and_from_each_other(dimensions):
    points = np.float64(normal(60, dimensions)) / 10 + 1e9 + 1e4 * (np.arange(60) % 3)[:, None]
    assert_array_equal(indices(points), distances(points).argsort()[:, :10])


@pytest.mark.parametrize("dimensions", [2, 12])
def test_a_copy_is_a_neighbour_but_the_row_itself_is_not(small_blocks, dimensions):
    found = indices(np.tile(normal(3, dimensions), (20, 1)))
    rows = np.arange(60)[:, None]
    assert (found != rows).all() and (found % 3 == rows % 3).all()
    assert all(len(set(row)) == 10 for row in found)


def test_pytrees_features_and_lazy_images(small_blocks):
    points = normal(60, 12)
    assert_array_equal(indices({"a": points[:, 0], "b": points[:, 1:]}), indices(points))
    assert_array_equal(indices(points, features=points[:, :2]), indices(points[:, :2]))
    pixels = np.random.default_rng(0).integers(0, 256, (60, 2, 2, 3), np.uint8)
    images = tsmix.data.NormalizedImages(pixels)
    near = tsmix.find_neighbors(images, np.arange(60))
    assert_array_equal(near.indices, distances(images[:]).argsort()[:, :10])
    assert_array_equal(near[[4, 2]].neighbor_inputs, images[:][near.indices[[4, 2]]])
    assert_array_equal(near[[4, 2]].neighbor_labels, near.indices[[4, 2]])


def test_memory_is_linear_and_the_data_is_not_copied(monkeypatch):
    monkeypatch.setattr(neighbors, "_BLOCK_ROWS", 128)
    points = normal(3000, 256)
    tracemalloc.start()
    try:
        indices(points, len(points))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < points.nbytes  # 3 MB; all distances would take 72 MB


@functools.cache
def identities():
    """With the identity as input, each mixed row shows its weights."""
    return tsmix.find_neighbors(np.eye(40), np.arange(40), num_neighbors=5, features=normal(40, 2))


def test_partners_are_distinct_neighbours_drawn_evenly(strict):
    rows, d = np.tile([7, 30], 2000), 3
    mixed, targets = tsmix.neighbor_mixup(
        KEY, identities()[rows], rows, num_classes=40, d=d, alpha=2.0, per_example=True
    )
    assert_allclose(mixed, targets, atol=1e-7)
    mixed = np.asarray(mixed)
    own = mixed[np.arange(len(rows)), rows]
    theirs = np.take_along_axis(mixed, distances(normal(40, 2)).argsort()[rows, :5], 1)
    assert_allclose(own + theirs.sum(1), 1, rtol=1e-6)
    assert ((theirs > 0).sum(1) == d).all()
    assert_allclose((theirs > 0).mean(0), d / 5, atol=0.03)
    assert stats.kstest(own, stats.beta(2, 2 * d).cdf).statistic < 0.03


def test_soft_labels_one_weight_for_the_batch_and_bad_labels():
    near, labels = identities(), np.arange(40)
    mixed, targets = tsmix.neighbor_mixup(KEY, near[:], labels, num_classes=40, d=5)
    assert len(set(np.diag(mixed))) == 1
    find = functools.partial(tsmix.find_neighbors, num_neighbors=5, features=normal(40, 2))
    soft = find(np.eye(40), np.eye(40))[:]
    assert_allclose(tsmix.neighbor_mixup(KEY, soft, labels, num_classes=40, d=5)[1], targets)

    labels[3] = 2**32 + 1
    _, targets = tsmix.neighbor_mixup(KEY, find(np.eye(40), labels)[:], labels, num_classes=40, d=5)
    assert_array_equal(np.isnan(targets).any(1), (near.indices == 3).any(1) | (labels > 40))


def test_multi_hot_labels_are_mixed_as_inputs_are():
    tags = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0], [0, 0, 0]])
    near = tsmix.find_neighbors(tags, tags, num_neighbors=2)
    inputs, labels = tsmix.neighbor_mixup(KEY, near[:], tags, num_classes=3, d=2)
    assert_allclose(labels, inputs, atol=1e-6)


def test_training_is_that_of_a_plain_loop_and_resumes(tmp_path):
    x, y = normal(12, 3), np.arange(12) % 2
    model, sgd = tsmix.models.MLP(2, widths=()), optax.sgd(0.5)
    # Both neighbours at almost equal weights, so that the result does not depend on the key.
    mix = functools.partial(tsmix.neighbor_mixup, num_classes=2, d=2, alpha=1e12)
    step = training.make_train_step(
        model, sgd, num_classes=2, objective=training.Objective(mix), devices=jax.devices()[:2]
    )

    def train(epochs, num_neighbors=2):
        near = tsmix.find_neighbors(x, y, num_neighbors=num_neighbors)
        state = training.init_state(KEY, model, sgd, x)
        return training.train(KEY, step, state, near, y, epochs=epochs, checkpoint_dir=tmp_path)

    head = training.init_state(KEY, model, sgd, x).variables["params"]["head"]
    weights = np.float64(np.vstack([head["kernel"], head["bias"]]))
    trios = np.c_[np.arange(12), distances(x).argsort()[:, :2]]
    mixed, targets = np.c_[x[trios].mean(1), np.ones(12)], np.eye(2)[y[trios]].mean(1)
    for _ in range(3):
        weights -= 0.5 * mixed.T @ (softmax(mixed @ weights, axis=1) - targets) / 12
    train(1)
    assert_allclose(train(3).variables["params"]["head"]["kernel"], weights[:3], atol=1e-5)
    with pytest.raises(ValueError, match="another data checksum"):
        train(4, num_neighbors=3)


def mix(batch, labels=(0, 1), **options):
    return tsmix.neighbor_mixup(KEY, batch, labels, num_classes=40, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: indices(normal(59)), ValueError, "share their first axis"),
        (lambda: indices(normal(60), features=normal(5)), ValueError, "'features': \\(5,\\)"),
        (lambda: indices(normal(60), num_neighbors=60), ValueError, "less than the 60 rows"),
        (lambda: indices(normal(60), num_neighbors=0), ValueError, "at least 1"),
        (lambda: indices(normal(60, 0)), ValueError, "without values"),
        (lambda: indices(np.r_[normal(59, 9), [[np.nan] * 9]]), ValueError, "row 59 is not"),
        (lambda: indices(np.r_[np.inf, normal(59)]), ValueError, "row 0 is not"),
        (lambda: jax.jit(indices)(normal(60)), TypeError, "outside jit"),
        (lambda: jax.jit(lambda x: identities()[x])(np.arange(2)), TypeError, "outside jit"),
        (lambda: identities()[3], ValueError, "one axis"),
        (lambda: mix(normal(2)), TypeError, "find_neighbors"),
        (lambda: mix(identities()), TypeError, "whole training set"),
        (lambda: mix(identities()[:2], d=6), ValueError, "at most the 5 neighbours"),
        (lambda: mix(identities()[:3]), ValueError, "do not fit"),
        (lambda: mix(identities()[:2], np.zeros((2, 3), int)), ValueError, "the same labels"),
    ],
)
def test_bad_input(small_blocks, call, error, message):
    with pytest.raises(error, match=message):
        call()
