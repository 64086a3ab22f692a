"""The forms that arguments come in: `as_rows`, masks, narrow probabilities and lookalikes."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsmix
from tests.support import reference

LOGITS, LABELS = reference.predictions(0)
PROBS = reference.softmax(LOGITS).astype(np.float32)
IMAGES = LOGITS.reshape(10, 4, 5, 4).transpose(0, 3, 1, 2)  # [N, K, H, W], with K = H
PIXELS = LABELS.reshape(10, 4, 5)


@pytest.mark.parametrize(
    ("logits", "labels", "axis"),
    [
        (IMAGES, PIXELS, 1),
        (IMAGES, PIXELS[:, None], -3),
        ([IMAGES[:3], IMAGES[3:3], IMAGES[3:]], [PIXELS[:3], PIXELS[3:3], PIXELS[3:]], 1),
        ((IMAGES[:3], jnp.asarray(IMAGES[3:])), PIXELS, 1),
        ([LOGITS[:50], LOGITS[50:]], LABELS.tolist(), -1),
        (list(LOGITS), LABELS, -1),
        (LOGITS.tolist(), LABELS.tolist(), -1),
    ],
)
def test_rows_of_any_layout(logits, labels, axis):
    rows = tsmix.as_rows(logits, labels, class_axis=axis, ignore_label=2)
    assert_array_equal(rows["logits"], LOGITS)
    assert_array_equal(rows["labels"], LABELS)
    assert_array_equal(rows["mask"], LABELS != 2)


def test_rows_of_soft_labels_and_under_jit():
    rows = tsmix.as_rows(IMAGES, np.moveaxis(PROBS.reshape(10, 4, 5, 4), 3, 1), class_axis=1)
    assert_array_equal(rows["labels"], PROBS)
    assert rows["mask"].all()
    mask_of = jax.jit(lambda y: tsmix.as_rows(np.zeros((2, 200)), y, ignore_label=-100)["mask"])
    assert mask_of(np.uint8([156, 0])).all()  # -100 wraps to 156


@pytest.mark.parametrize(
    ("logits", "labels", "options", "error", "message"),
    [
        (IMAGES, PIXELS, {}, ValueError, "set class_axis"),
        (IMAGES, PIXELS, {"class_axis": 4}, ValueError, "class_axis is 4"),
        (LOGITS, PROBS, {"ignore_label": 0}, ValueError, "ignore_label needs integer"),
        (LOGITS, LABELS, {"ignore_label": 0.5}, TypeError, "ignore_label must be"),
        (LOGITS, LABELS * 1.0, {}, TypeError, "must be integers"),
        (LOGITS[:, :1], LABELS, {}, ValueError, "logits_from_binary"),
        ([LOGITS] * 2, [LABELS] * 3, {}, ValueError, "2 batches, but labels has 3"),
        ([LOGITS] * 2, LABELS, {}, ValueError, "hold 400 examples"),
        ([LOGITS, LOGITS[:, :3]], [LABELS] * 2, {}, ValueError, "batch 1, logits has 3 classes"),
        ([LOGITS] * 2, [LABELS, PROBS], {}, ValueError, "soft in every batch"),
    ],
)
def test_rows_that_do_not_fit(logits, labels, options, error, message):
    with pytest.raises(error, match=message):
        tsmix.as_rows(logits, labels, **options)


def test_a_mask_of_numbers():
    mask = np.arange(200) % 2
    expected = reference.nll(LOGITS[1::2], LABELS[1::2])
    assert_allclose(tsmix.negative_log_likelihood(LOGITS, LABELS, mask=mask), expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"only 0 and 1.*has 2"):
        tsmix.accuracy(LOGITS, LABELS, mask=np.arange(200))
    with pytest.raises(TypeError, match="mask == 1"):
        tsmix.accuracy(LOGITS, LABELS, mask=jnp.asarray(mask))


def test_the_sum_of_probabilities_is_held_to_their_dtype():
    # What exp(log_softmax) gives for equal logits.
    probs = np.exp(np.full(3075, -np.log(3075)).astype(jnp.bfloat16))
    assert abs(probs.astype(float).sum() - 1) > 0.02
    assert_allclose(tsmix.logits_from_probs(probs), -np.log(3075), atol=0.04)
    with pytest.raises(ValueError, match="if they were bfloat16, pass them in that dtype"):
        tsmix.logits_from_probs(probs.astype(np.float32))
    with pytest.raises(ValueError, match=r"sums to 0\.875; if they are logits"):
        tsmix.logits_from_probs(np.array([0.5, 0.375], jnp.bfloat16))


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_probabilities_given_as_logits_get_one_warning(convert):
    mask = np.arange(200) >= 100
    padded = convert(np.where(mask[:, None], PROBS, np.nan))
    with pytest.warns(UserWarning, match="logits looks like probabilities") as caught:
        nll = tsmix.negative_log_likelihood(padded, LABELS, mask=mask)
    assert [warning.filename for warning in caught] == [__file__]
    assert_allclose(nll, reference.nll(PROBS[100:], LABELS[100:]), rtol=1e-6)


def test_what_gets_no_warning():
    with warnings.catch_warnings(action="error"):
        for logits in (np.abs(LOGITS) / 100, np.log(PROBS), np.vstack([PROBS[:9], LOGITS[9:]])):
            tsmix.negative_log_likelihood(logits, LABELS)
        tsmix.softmax_cross_entropy(jnp.asarray(PROBS), LABELS)  # it would have to wait
    with pytest.warns(UserWarning, match="looks like probabilities"):
        tsmix.softmax_cross_entropy(PROBS, LABELS)
