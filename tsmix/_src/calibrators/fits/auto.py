"""Which members a blend has, and their shares, by cross-validation."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.folds import FOLDS, Chain, CrossValidation, deal
from tsmix._src.calibrators.labels import label_entries
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.methods.auto import field
from tsmix._src.calibrators.record import Fit, Settings
from tsmix._src.checks.examples import Examples

# Each with the numbers of classes that it is tried at. The first is the one to fall back on.
_MEMBERS = {
    ("temperature",): (2, math.inf),
    ("curve",): (2, math.inf),
    ("curve", "vector"): (31, math.inf),
    ("matrix", "curve"): (2, 30),
    ("curve", "overlap"): (2, math.inf),
    ("isotonic",): (2, 10),
}
_MIN_ROWS = 20
_ENOUGH_HELD = 3500  # a few shares need no more held-out rows than this
# Members that the rows cannot tell apart are averaged, which does better than to pick one.
_PRIOR_ROWS = 0.5  # that speak for each member
_SMALL_SHARE, _SMALL_LOSS = 0.1, 1e-3
_EM_STEPS = 200


def fit(rows: Examples, settings: Settings) -> Fit:
    return from_folds(CrossValidation(rows, settings, deal(rows)), None)


def from_folds(folds: CrossValidation, without: int | None) -> Fit:
    """With a fold left out, the other folds' held-out rows choose the shares."""
    shares = _choose(folds, [fold for fold in range(FOLDS) if fold != without])
    dtype = folds.rows.weights.dtype
    _, smoothing = tempering.without_impossible(folds.rows, folds.settings)
    params = {"smoothing": smoothing}
    for chain, value in shares.items():
        params[field(chain, "share")] = jnp.asarray(value, dtype)
        for name, (arrays, _) in zip(chain, folds.fits(chain, without), strict=True):
            params |= {field(chain, name, key): array for key, array in arrays.items()}
    return params, folds.fits(max(shares, key=shares.__getitem__), without)[0][1]


def _choose(folds: CrossValidation, usable: list[int]) -> dict[Chain, float]:
    total, size = float(folds.held.sum()), folds.rows.num_classes
    chains = [
        chain
        for chain, (fewest, most) in _MEMBERS.items()
        if fewest <= size <= most and all(find_method(x).serves(total, size) for x in chain)
    ]
    rows = np.count_nonzero(folds.held, axis=1)[usable]
    if total < _MIN_ROWS or np.count_nonzero(rows) < 2:
        return {chains[0]: 1.0}
    usable = usable[: np.searchsorted(rows.cumsum(), _ENOUGH_HELD) + 1]
    found = [[_held_out(folds, chain, fold) for fold in usable] for chain in chains]
    probs = np.stack([np.concatenate([x[0] for x in parts]) for parts in found])
    weights = np.concatenate([x[1] for x in found[0]])
    return {chains[member]: value for member, value in _pruned_shares(probs, weights).items()}


def _held_out(folds: CrossValidation, chain: Chain, fold: int) -> tuple[np.ndarray, np.ndarray]:
    """The probability and the weight of each held-out label."""

    def score() -> tuple[np.ndarray, np.ndarray]:
        rows = folds.held_rows(fold)
        held = jax.tree.map(lambda leaf: np.asarray(leaf)[rows], folds.rows)
        logits = folds.predict(chain, fold, held.scores)
        log_probs, shares = map(np.asarray, _at_labels(logits, held))
        weights = shares * folds.held[fold, rows, None]
        return np.exp(log_probs[weights > 0], dtype=np.float64) + 1e-300, weights[weights > 0]

    return folds.once(("labels", chain, fold), score)


@jax.jit
def _at_labels(logits: jax.Array, rows: Examples) -> tuple[jax.Array, jax.Array]:
    labels, shares = label_entries(rows)
    norm = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    return jnp.take_along_axis(logits, labels, axis=1) - norm, shares


def _pruned_shares(probs: np.ndarray, weights: np.ndarray) -> dict[int, float]:
    """Drops the least member for as long as it is small and is not missed."""
    members = [member for member, row in enumerate(probs) if np.isfinite(row).all()]
    shares, nll = _mixture(probs[members], weights)
    while shares.min() < _SMALL_SHARE:
        rest = np.delete(members, shares.argmin()).tolist()
        fewer, reached = _mixture(probs[rest], weights)
        if reached > nll + _SMALL_LOSS:
            break
        members, shares = rest, fewer
    return dict(zip(members, shares, strict=True))


def _mixture(probs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The members' shares, by EM, and the mean NLL that they reach."""
    shares = np.full(len(probs), 1 / len(probs))
    for _ in range(_EM_STEPS):
        counts = shares * (probs @ (weights / (shares @ probs))) + _PRIOR_ROWS
        shares = counts / counts.sum()
    return shares, -np.average(np.log(shares @ probs), weights=weights)
