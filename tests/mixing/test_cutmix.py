"""Each image is filled with its own number, so that a result shows where every pixel came from."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tsmix
from tsmix import training

KEY = jax.random.key(0)
ROWS, HEIGHT, WIDTH = 24, 9, 14
NUMBERS = np.arange(ROWS)
IMAGES = np.uint8(NUMBERS.reshape(-1, 1, 1, 1) + np.zeros((HEIGHT, WIDTH, 3)))
cutmix = functools.partial(tsmix.cutmix, KEY, num_classes=ROWS)


def visible_shares(images):
    return np.eye(ROWS)[np.asarray(images, int)].mean((1, 2, 3))


@pytest.mark.parametrize(
    "options", [{"d": 0}, {}, {"d": 6}, {"d": 3, "alpha": 1e-3, "per_example": True}]
)
def test_labels_are_the_shares_of_the_visible_pixels(options, strict):
    images, labels = cutmix(IMAGES, NUMBERS, **options)
    assert images.dtype == np.uint8 and images.shape == IMAGES.shape
    assert_allclose(labels, visible_shares(images), atol=1e-6)
    assert np.count_nonzero(labels, axis=1).max() <= options.get("d", 1) + 1
    assert (images == IMAGES).all() == (options.get("d") == 0)


def test_soft_and_multi_hot_labels_are_weighed_by_those_shares():
    soft = np.random.default_rng(0).dirichlet(np.ones(ROWS), ROWS)
    soft[::2] = soft[::2] > 0.05
    images, labels = cutmix(IMAGES, soft, d=2)
    assert_allclose(labels, visible_shares(images) @ soft, atol=1e-6)


@pytest.mark.parametrize("per_example", [False, True])
def test_one_partner_gives_one_box(per_example):
    images, _ = cutmix(IMAGES, NUMBERS, per_example=per_example)
    boxes = np.asarray(images != IMAGES)[..., 0]
    assert_array_equal(boxes, boxes.any(2, keepdims=True) & boxes.any(1, keepdims=True))
    assert np.abs(np.diff(np.int8(boxes.any(1)), prepend=0, append=0)).sum(1).max() == 2
    assert (len(np.unique(boxes[boxes.any((1, 2))], axis=0)) > 1) == per_example


def test_every_array_and_the_labels_of_pixels_get_the_same_boxes():
    random = np.random.default_rng(0)
    classes = random.integers(5, size=IMAGES.shape[:3])
    depths = jnp.asarray(random.normal(size=classes.shape), jnp.bfloat16)
    batch = {"source": IMAGES, "depth": depths}
    pasted, labels = cutmix(batch, classes, num_classes=5, d=3, per_example=True)
    sources = np.asarray(pasted["source"])[..., 0]
    assert pasted["depth"].dtype == jnp.bfloat16
    assert_array_equal(pasted["depth"], np.take_along_axis(np.asarray(depths), sources, 0))
    assert_array_equal(labels, np.eye(5)[np.take_along_axis(classes, sources, 0)])


def own_shares(d, alpha):
    numbers = np.arange(2000)
    images = np.broadcast_to(np.int16(numbers)[:, None, None], (2000, 32, 32))
    options = {"num_classes": 2, "d": d, "alpha": alpha, "per_example": True}
    kept = np.asarray(tsmix.cutmix(KEY, images, numbers % 2, **options)[0] == images)
    return kept.mean((1, 2)), kept.mean(0)


def test_the_shares_follow_the_simplex_and_boxes_favour_no_side():
    shares, by_pixel = own_shares(1, 3.0)
    assert stats.kstest(shares, stats.beta(3, 3).cdf).statistic < 0.04
    assert_allclose(by_pixel, by_pixel[::-1, ::-1], atol=0.06)
    assert own_shares(4, 1.0)[0].mean() == pytest.approx(1 / 5, abs=0.1)


def test_bad_values_give_nan():
    images, labels = cutmix(IMAGES, np.where(NUMBERS == 3, -1, NUMBERS))
    assert_array_equal(np.isnan(labels).any(1), visible_shares(images)[:, 3] > 0)
    assert np.isnan(jax.jit(lambda alpha: cutmix(IMAGES, NUMBERS, alpha=alpha)[1])(-1.0)).all()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES[:, 0, 0], NUMBERS, r"must be \[N, H, W"),
        ([IMAGES, IMAGES[:, 1:]], NUMBERS, "all of one size"),
        (np.zeros((ROWS, 3, 32, 32)), NUMBERS, "channels first"),
        (IMAGES, IMAGES[:, ::2, ::2, 0], "one for each pixel"),
        (IMAGES, NUMBERS[1:], "labels"),
    ],
)
def test_bad_shapes_are_refused(images, labels, message):
    with pytest.raises(ValueError, match=message):
        cutmix(images, labels)


def test_it_is_an_objectives_transform_on_any_number_of_devices():
    def by_shares(variables, images, _):
        assert images.dtype == np.uint8
        shares = jax.nn.one_hot(images, ROWS).mean((1, 2, 3))
        return variables["params"] * jnp.log(shares + 1e-12), {}

    # These logits are the best ones only if the labels are the shares: then nothing moves.
    objective = training.Objective(functools.partial(tsmix.cutmix, num_classes=ROWS, d=2))
    sgd = optax.sgd(1.0)
    step = training.make_train_step(by_shares, sgd, num_classes=ROWS, objective=objective)
    state = training.TrainState.create({"params": np.float32(1)}, sgd)
    state, metrics = step(state, (IMAGES[:21], NUMBERS[:21]), KEY)
    assert metrics["loss"] > 0.1 and state.variables["params"] == pytest.approx(1, abs=1e-5)
