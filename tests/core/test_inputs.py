"""The forms that arguments come in: `as_rows`, masks, narrow probabilities and lookalikes."""

from functools import partial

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
@pytest.mark.parametrize(
    "name",
    [
        "negative_log_likelihood",
        "evaluate",
        "fit_temperature",
        "fit_calibrator",
        "audit",
        "diagnose",
    ],
)
def test_probabilities_given_as_logits_are_refused(name, convert):
    mask = np.arange(200) >= 100
    padded = convert(np.where(mask[:, None], PROBS, np.nan))
    with pytest.raises(ValueError, match=r"logits holds probabilities.*logits_from_probs"):
        getattr(tsmix, name)(padded, LABELS, mask=mask)


def test_even_one_row_of_probabilities_is_not_calibrated_as_logits():
    calibrator = tsmix.fit_calibrator(LOGITS, LABELS, method="temperature")
    for apply in (
        partial(tsmix.apply_calibrator, calibrator),
        partial(tsmix.apply_temperature, temperature=2),
    ):
        with pytest.raises(ValueError, match="logits holds probabilities"):
            apply(PROBS[0])


def test_what_is_not_taken_for_probabilities():
    for logits in (
        np.abs(LOGITS) / 100,
        np.log(PROBS),
        np.vstack([PROBS[:9], LOGITS[9:]]),
        PROBS - 1,
    ):
        assert_allclose(
            tsmix.negative_log_likelihood(logits, LABELS), reference.nll(logits, LABELS), rtol=1e-5
        )
    tsmix.softmax_cross_entropy(jnp.asarray(PROBS), LABELS)  # it would have to wait
    with pytest.raises(ValueError, match="holds probabilities"):
        tsmix.softmax_cross_entropy(PROBS, LABELS)


def test_a_sigmoids_outputs_are_sent_the_way_of_probabilities():
    probs, labels = PROBS[:, 1], np.int32(LABELS == 1)
    with pytest.raises(ValueError, match=r"sigmoid's output, use logits_from_probs"):
        tsmix.evaluate(probs[:, None], labels)
    with pytest.raises(ValueError, match=r"all lie from 0 to 1.*logits_from_probs"):
        tsmix.logits_from_binary(probs)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    "name", ["accuracy", "negative_log_likelihood", "brier_score", "kl_divergence"]
)
def test_every_score_takes_probabilities_and_predictions(name, convert):
    score = getattr(tsmix, name)
    expected = score(np.log(PROBS), LABELS)
    assert_allclose(score(tsmix.Probabilities(convert(PROBS)), LABELS), expected, rtol=1e-5)
    assert_allclose(
        score(tsmix.Predictions(convert(PROBS), LABELS, kind="probs")), expected, rtol=1e-5
    )
    with pytest.raises(ValueError, match="must sum to 1, but row 0"):
        score(tsmix.Probabilities(convert(PROBS / 2)), LABELS)


def test_fits_and_analyses_take_probabilities():
    probs, logits = tsmix.Probabilities(PROBS), np.log(PROBS)
    assert_allclose(
        *(tsmix.fit_temperature(x, LABELS).temperature for x in (probs, logits)), rtol=1e-5
    )
    first, second = (
        tsmix.apply_calibrator(tsmix.fit_calibrator(x, LABELS, method="vector"), x)
        for x in (probs, logits)
    )
    assert_allclose(reference.softmax(first), reference.softmax(second), atol=1e-4)
    nlls = (tsmix.diagnose(x, LABELS).candidates["raw"].nll for x in (probs, logits))
    assert_allclose(*nlls, rtol=1e-5)
    with pytest.raises(TypeError, match="needs every class's logit or probability"):
        tsmix.fit_calibrator(tsmix.Confidences(PROBS[:, 0]), LABELS == 0)
