"""Refuses input that is valid but mistaken. A small sample clears good input, in NumPy alone.

Probabilities may be given as logits, and a sequence's labels may be one position off its logits.
"""

import math
from typing import Any

import numpy as np

from tsmix._src.core.dispatch import is_concrete, is_jax
from tsmix._src.core.validity import simplex_tolerance

_ROWS = 64
# By chance, real logits pass for a few rows of rounded probabilities, and for a few sigmoids.
_ENOUGH_ROWS, _ENOUGH_SCORES = 4, 10

_LABELS_READ, _PAIRS_COMPARED = 2**14, 2**11
_LOGITS_READ, _LEAST_ROWS_READ = 2**24, 128
_LOG_ODDS_AGAINST_CHANCE = 18  # under 2e-8, since a stream is checked at every batch
_LEAST_DISTINCT_HITS = 6
_PAIRS_POOLED = 192

Places = tuple[np.ndarray, ...]

_SHIFT_THE_LABELS = (
    "A causal language model's position i predicts token i + 1, and Hugging Face's labels are not "
    "shifted: give logits[..., :-1, :] with labels[..., 1:], and cut a mask as the labels are cut"
)
_UNDO_THE_SHIFT = (
    "The labels seem to be shifted once too often: those of an encoder-decoder, a masked language "
    "model or a tagger need no shift, and those of a causal model need just one"
)


def refuse_probabilities(logits: Any, mask: Any = None) -> None:
    """For `[..., K]` logits. It waits for arrays on a device, and passes those under a trace."""
    rows = _rows_from_0_to_1(logits, mask)
    if rows is not None and are_probabilities(rows, simplex_tolerance(logits.dtype)):
        raise ValueError(
            "logits holds probabilities: its rows are non-negative and sum to 1. Give their "
            "logarithms, as tsmix.logits_from_probs does; if they are logits, subtract 1 from all"
        )


def refuse_sigmoids(name: str, log_odds: Any, remedy: str, mask: Any = None) -> None:
    """For `[..., L]` log-odds, each of a yes-or-no forecast of its own."""
    rows = _rows_from_0_to_1(log_odds, mask)
    if rows is None or rows.size < _ENOUGH_SCORES:
        return
    values = np.asarray(log_odds)[... if mask is None else np.asarray(mask)]
    if 0 <= values.min() < values.max() <= 1:
        raise ValueError(
            f"{name} must be log-odds, but all lie from 0 to 1, as probabilities do; {remedy}"
        )


def are_probabilities(rows: np.ndarray, tolerance: float) -> bool:
    """For `[N, K]` values from 0 to 1. The fewer the rows, the more exactly they must sum to 1."""
    off = np.abs(rows.sum(-1) - 1).max()
    if len(np.unique(rows, axis=0)) >= _ENOUGH_ROWS:
        return bool(off <= tolerance)
    are_round = (rows * 2**12 % 1 == 0).all()  # as logits in 16 bits are, and [1, 0]
    are_typed = len(rows) < _ENOUGH_ROWS and np.allclose(rows, rows.round(1), 0, 1e-7)
    return bool(off <= 1e-6 and not (are_round or are_typed))


def _rows_from_0_to_1(scores: Any, mask: Any) -> np.ndarray | None:
    """The first rows, if all their values are so."""
    if not all(is_concrete(x) and getattr(x, "is_fully_addressable", True) for x in (scores, mask)):
        return None
    mask = None if mask is None else np.asarray(mask)
    if is_jax(scores):
        shard = scores.addressable_shards[0]
        mask = None if mask is None else mask[shard.index[:-1]]
        scores = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data
    # One row clears nearly all real logits.
    for count in (1, _ROWS):
        rows = _first_rows(scores, mask, count)
        if not (rows.size and rows.min() >= 0 and rows.max() <= 1.001):
            return None
    return rows


def _first_rows(logits: Any, mask: np.ndarray | None, count: int) -> np.ndarray:
    if logits.ndim == 1:
        logits, mask = logits[None], None if mask is None else mask[None]
    if not logits.size:
        return np.empty(0)
    start = 0 if mask is None else int(mask.argmax())
    numbers = np.arange(start, min(start + count, logits.size // logits.shape[-1]))
    index = np.unravel_index(numbers, logits.shape[:-1])
    rows = np.asarray(logits[index], np.float64)
    return rows if mask is None else rows[mask[index]]


def require_aligned(logits: Any, labels: Any, mask: Any = None) -> None:
    """Raises `ValueError` if `[..., T, K]` logits fit the labels far better one position away.

    It reads a bounded sample, and only by indexing. Labels outside 0..K-1 count as masked. Soft
    labels, fewer than three axes, and shapes that do not fit are left to the other checks.
    """
    if not _are_sequences(logits, labels, mask):
        return
    labels = np.asarray(labels)
    earlier, later = _neighbouring_places(labels, mask, logits.shape[-1])
    _compare(logits, earlier, labels[earlier], labels[later], ahead=True)
    _compare(logits, later, labels[later], labels[earlier], ahead=False)


class ShortBatches:
    """Judges the first batches of a stream together, where each is too short to show a shift."""

    def __init__(self) -> None:
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self._wanted = _PAIRS_POOLED

    def add(self, logits: Any, labels: Any, mask: Any = None) -> None:
        if not self._wanted or not _are_sequences(logits, labels, mask):
            return
        labels = np.asarray(labels)
        earlier, later = _neighbouring_places(labels, mask, logits.shape[-1])
        both = tuple(np.stack(axis, 1)[: self._wanted] for axis in zip(earlier, later, strict=True))
        self._pairs.append((np.asarray(logits[both]), labels[both]))
        self._wanted -= len(both[0])
        if not self._wanted:
            self.require_aligned()

    def require_aligned(self) -> None:
        pairs, self._pairs = self._pairs, []
        if len(pairs) > 1:
            require_aligned(*map(np.concatenate, zip(*pairs, strict=True)))


def _are_sequences(logits: Any, labels: Any, mask: Any) -> bool:
    if np.ndim(logits) < 3:
        return False
    labels = np.asarray(labels)
    fits = labels.shape == tuple(logits.shape[:-1]) and (
        mask is None or np.shape(mask) == labels.shape
    )
    return fits and labels.dtype.kind in "iu" and labels.size > 0 and labels.shape[-1] > 1


def _neighbouring_places(labels: np.ndarray, mask: Any, num_classes: int) -> tuple[Places, Places]:
    """Some positions that count, in random order, and their successors, which count too."""
    shape = (*labels.shape[:-1], labels.shape[-1] - 1)
    total = math.prod(shape)
    numbers = np.random.default_rng(0).choice(total, min(total, _LABELS_READ), replace=False)
    earlier = np.unravel_index(numbers, shape)
    later = (*earlier[:-1], earlier[-1] + 1)
    counts = np.ones(len(numbers), bool)
    for places in (earlier, later):
        found = labels[places]
        counts &= (found >= 0) & (found < num_classes)
        if mask is not None:
            counts &= np.asarray(mask)[places] != 0
    kept = np.flatnonzero(counts)[:_PAIRS_COMPARED]
    return _take(earlier, kept), _take(later, kept)


def _compare(
    logits: Any, places: Places, own: np.ndarray, other: np.ndarray, *, ahead: bool
) -> None:
    # Two logits a row clear nearly all data, so whole rows are read only after that.
    if not _prefers_other_labels(logits, places, own, other):
        return
    first = slice(max(_LEAST_ROWS_READ, _LOGITS_READ // logits.shape[-1]))
    places, own, other = _take(places, first), own[first], other[first]
    rows = np.asarray(logits[places], np.float32)
    predicted = rows.argmax(-1)
    accuracy, shifted_accuracy = np.mean(predicted == own), np.mean(predicted == other)
    gained = (predicted == other) & (predicted != own)
    if len(set(zip(places[-1][gained], other[gained], strict=True))) < _LEAST_DISTINCT_HITS:
        return
    if shifted_accuracy < 2 * accuracy:
        return
    if not ahead and _may_echo_its_input(rows, accuracy, shifted_accuracy):
        return
    neighbour, remedy = ("next", _SHIFT_THE_LABELS) if ahead else ("previous", _UNDO_THE_SHIFT)
    raise ValueError(
        f"labels are one position off the logits: the top class is the {neighbour} position's "
        f"label in {shifted_accuracy:.0%} of {len(rows):,} sampled rows, and the row's own in "
        f"{accuracy:.0%}. {remedy}. If they are rightly aligned, flatten the logits to [N, K]"
    )


def _prefers_other_labels(logits: Any, places: Places, own: np.ndarray, other: np.ndarray) -> bool:
    """A sign test of whether the neighbour's label gets the higher logit."""
    own_logit, other_logit = (np.asarray(logits[(*places, x)], np.float64) for x in (own, other))
    signs = (other_logit > own_logit).astype(int) - (other_logit < own_logit)
    if signs.sum() <= 0:
        return False
    # Repeated sequences and the lines of an image are not independent, so alike pairs vote once.
    _, alike = np.unique(np.stack([places[-1], own, other], 1), axis=0, return_inverse=True)
    votes = np.bincount(alike.ravel(), signs)
    wins, losses = int(np.sum(votes > 0)), int(np.sum(votes < 0))
    # Chernoff's bound on a fair coin's chance of so uneven a result.
    log_odds = sum(n * math.log(2 * n / (wins + losses)) for n in (wins, losses) if n)
    return wins > losses and log_odds >= _LOG_ODDS_AGAINST_CHANCE


def _may_echo_its_input(rows: np.ndarray, accuracy: float, previous_accuracy: float) -> bool:
    """Whether a rightly aligned model could name the previous label so often.

    A forecast of "no change" does, and so does an untrained model with tied embeddings. These echo
    nearly always, or with little confidence, or are often right all the same. A few rows
    cannot rule that out.
    """
    if len(rows) < _LEAST_ROWS_READ:
        return True
    with np.errstate(all="ignore"):
        confidence = np.mean(1 / np.exp(rows - rows.max(-1, keepdims=True)).sum(-1))
    is_confident = confidence >= previous_accuracy / 2
    return previous_accuracy > 0.9 or not is_confident or previous_accuracy < 8 * accuracy


def _take(places: Places, which: np.ndarray | slice) -> Places:
    return tuple(axis[which] for axis in places)
