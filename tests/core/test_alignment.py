"""Labels that are one position off their logits are refused, and no others."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import tsmix
from tsmix._src.core.lookalikes import require_aligned


def causal_model(sequences=8, length=40, classes=50, seed=0):
    """Tokens of a Markov chain, and the chain's own logits for the token after each."""
    rng = np.random.default_rng(seed)
    table = 2.5 * rng.standard_normal((classes, classes), np.float32)
    tokens = rng.integers(0, classes, (sequences, length))
    for position in range(1, length):
        noise = rng.gumbel(size=(sequences, classes))
        tokens[:, position] = (table[tokens[:, position - 1]] + noise).argmax(-1)
    return table[tokens], tokens


def test_the_remedy_passes():
    logits, tokens = causal_model()
    with pytest.raises(ValueError, match=r"next position's.*logits\[..., :-1, :\] with labels"):
        require_aligned(logits, tokens, None)
    require_aligned(logits[..., :-1, :], tokens[..., 1:], None)
    with pytest.raises(ValueError, match="once too often"):
        require_aligned(logits[:, :-2], tokens[:, 2:], None)


@pytest.mark.parametrize("by_label", [False, True])
def test_masked_rows_may_hold_anything(by_label):
    logits, tokens = causal_model()
    mask = np.broadcast_to(np.arange(40) > 15, tokens.shape)
    logits[~mask] = np.nan
    labels, mask = (np.where(mask, tokens, -100), None) if by_label else (tokens, mask)
    with pytest.raises(ValueError, match="one position off"):
        require_aligned(logits, labels, mask)
    require_aligned(logits, labels, np.zeros(tokens.shape, bool))


def test_what_is_no_sequence_of_integers_passes():
    logits, tokens = causal_model()
    require_aligned(logits.reshape(-1, 50), tokens.ravel(), None)
    require_aligned(logits, np.eye(50)[tokens], None)
    require_aligned(logits[:, :1], tokens[:, :1], None)
    require_aligned(logits[:0], tokens[:0], None)


def test_a_trillion_logits_are_not_read():
    logits, tokens = causal_model(1, 200)
    with pytest.raises(ValueError, match="one position off"):
        require_aligned(
            np.broadcast_to(logits, (10**8, 200, 50)), np.broadcast_to(tokens, (10**8, 200)), None
        )


@pytest.mark.parametrize("place", [np.asarray, lambda x: jax.device_put(x).block_until_ready()])
@pytest.mark.parametrize(
    "call",
    [
        tsmix.as_rows,
        lambda logits, labels: tsmix.as_rows(logits.swapaxes(1, 2), labels, class_axis=1),
        lambda logits, labels: tsmix.fit_temperature_from_batches([(logits, labels)]),
        lambda logits, labels: tsmix.update_metrics(tsmix.init_metrics(), logits, labels),
    ],
)
def test_every_way_in_refuses(call, place):
    logits, tokens = causal_model()
    with pytest.raises(ValueError, match="one position off"):
        call(place(logits), place(tokens))
    call(place(logits[:, :-1]), place(tokens[:, 1:]))


@pytest.mark.parametrize("sequences", [12, 40])
def test_batches_too_short_to_tell_are_judged_together(sequences):
    logits, tokens = (list(x[:, None]) for x in causal_model(sequences, 12))
    require_aligned(logits[0], tokens[0])
    with pytest.raises(ValueError, match="one position off"):
        tsmix.as_rows(logits, tokens)
    with pytest.raises(ValueError, match="one position off"):
        tsmix.fit_temperature_from_batches(zip(logits, tokens, strict=True))


def previous(labels):
    return np.pad(labels[:, :-1], ((0, 0), (1, 0)))


def rightly_aligned(kind, rng):
    classes = rng.choice([2, 3, 9, 50])
    shape = rng.choice([1, 2, 16, 64]), rng.choice([2, 3, 8, 32, 64])
    noise, labels = rng.standard_normal((*shape, classes)), rng.integers(0, classes, shape)
    skill, one_hot = rng.choice([0, 0.5, 2, 6]), np.eye(classes)
    if kind == "tagging":
        labels *= rng.random(shape) < 0.3
    elif kind == "segmentation":
        labels = ndimage.gaussian_filter(rng.standard_normal(noise.shape), (3, 3, 0)).argmax(-1)
        noise = 10 * ndimage.gaussian_filter(noise, (3, 3, 0))
    elif kind == "copies":
        labels, noise = labels[[0] * shape[0]], noise[[0] * shape[0]]
    elif kind == "constant":
        labels, noise, skill = np.sort(labels), 0 * noise + np.arange(classes), 0
    elif kind == "no change":
        for position in range(1, shape[1]):
            stays = rng.random(shape[0]) < 0.3
            labels[stays, position] = labels[stays, position - 1]
        return noise + skill * one_hot[previous(labels)], labels
    elif kind == "untrained echo":
        return 0.1 * (noise + skill * one_hot[previous(labels)]), labels
    return noise + skill * one_hot[labels], labels


KINDS = ["plain", "tagging", "segmentation", "copies", "constant", "no change", "untrained echo"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_false_alarms(kind):
    rng = np.random.default_rng(0)
    for _ in range(60):
        logits, labels = rightly_aligned(kind, rng)
        require_aligned(logits, labels, None)
        tsmix.as_rows(list(logits[:, None]), list(labels[:, None]))
