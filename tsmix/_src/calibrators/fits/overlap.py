"""The overlap map, from counts of pairs of classes.

The map is counted, not searched for. Each label is credited to its own class and to the row's
likeliest other classes. The counts are smoothed as those of word pairs are in language models,
with a discount that removes the pairs that chance explains. A row's own counts are then easy to
take away, so the few settings, the temperature among them, minimise the leave-one-out NLL.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src import temperature_solver
from tsmix._src.calibrators import tempering
from tsmix._src.calibrators.labels import label_entries, one_row
from tsmix._src.calibrators.newton import minimise_bfgs
from tsmix._src.calibrators.record import Fit, Params, Settings
from tsmix._src.checks.examples import Examples
from tsmix._src.checks.validity import first_status
from tsmix._src.rowwise import map_rows, varying_like
from tsmix._src.status import FitStatus

_SOURCES = 3  # classes of a row that may have handed its label their mass
_MAX_PARTNERS = 16
_MIN_SHARE = 1e-4
_FLOOR = -1e4


class _Knobs(NamedTuple):
    """In logs, or for a share in log-odds."""

    sharpness: Any  # multiplies the tempered logits
    leak: Any  # the share of its mass that a typical class hands on
    leak_rows: Any  # how many rows that typical share is worth
    credit: Any  # how readily a label is credited to another class
    discount: Any  # taken off each pair's count
    spread_rows: Any  # a count that goes to no partner in particular
    symmetry: Any  # what the reverse pair's count is worth


_START = _Knobs(0.3, -2.0, 3.5, -1.0, -1.0, 0.0, -1.0)
_DOUBT = _Knobs(1.0, 3.0, 2.0, 2.0, 2.0, 2.0, 2.0)
_BEND = _Knobs(0.3, 0.03, 1e-3, 3e-3, 3e-3, 3e-3, 1e-3)  # of the mean NLL, roughly


class _Evidence(NamedTuple):
    """Axes: rows N, a label's entries L, and a row's sources S."""

    log_probs: jax.Array  # [N, K]
    labels: jax.Array  # [N, L]
    own: jax.Array  # [N, L], the label's log-probability
    sources: jax.Array  # [N, S]
    of_sources: jax.Array  # [N, S], their log-probabilities
    pairs: jax.Array  # [N, L, S], the number of (source, label); its last bit reverses the pair
    ends: jax.Array  # [2, pairs], the source and the label of each number
    weights: jax.Array  # [N, L]
    left_out: jax.Array  # [N, L], the part of that weight which is one row's


def fit(rows: Examples, settings: Settings) -> Fit:
    possible, _ = tempering.without_impossible(rows, settings)
    temperature, status = tempering.best_unit(possible)
    # Where classes are swapped, the best temperature is infinite, and the map needs a finite one.
    gap = temperature_solver.typical_gap(temperature_solver.survey_rows(possible))
    unit = jnp.where(status == FitStatus.AT_INFINITY, gap / 2, jnp.minimum(temperature, 2 * gap))
    evidence, total = _gather(rows, unit), rows.weights.sum()
    start, doubt = varying_like(unit, [jnp.asarray(x, unit.dtype) for x in (_START, _DOUBT)])
    prior = settings.regularization.astype(unit.dtype) / doubt**2 / total

    def objective(knobs: jax.Array) -> jax.Array:
        nll = -jnp.sum(evidence.weights * jnp.log(_count(evidence, _Knobs(*knobs))[0])) / total
        return nll + jnp.sum(prior * (knobs - start) ** 2) / 2

    best, converged = minimise_bfgs(objective, start, 1 / (jnp.asarray(_BEND, unit.dtype) + prior))
    knobs = _Knobs(*best)
    _, leak, shares = _count(evidence, knobs)
    partners, shares = _largest(evidence.ends[0], evidence.ends[1], shares, rows.num_classes)
    params = {
        "unit": unit * jnp.exp(-knobs.sharpness),
        "partners": partners,
        "shares": shares,
        "spread": jnp.maximum(leak - shares.sum(1), leak * 1e-6),
    }
    return params, first_status((~converged, FitStatus.NOT_CONVERGED), default=FitStatus.CONVERGED)


def _gather(rows: Examples, unit: jax.Array) -> _Evidence:
    log_probs = jnp.maximum(tempering.log_probs(rows.scores, unit), _FLOOR)
    labels, shares = label_entries(rows)
    of_sources, sources = jax.lax.top_k(log_probs, min(_SOURCES, rows.num_classes))
    source, label = (
        x.reshape(-1) for x in jnp.broadcast_arrays(sources[:, None], labels[..., None])
    )
    low, high, order = jax.lax.sort(
        (jnp.minimum(source, label), jnp.maximum(source, label), jnp.arange(len(label))), num_keys=2
    )
    new = (low != jnp.roll(low, 1)) | (high != jnp.roll(high, 1))
    numbers = jnp.zeros_like(label).at[order].set(new.at[0].set(False).cumsum(dtype=label.dtype))
    pairs = 2 * numbers + (source > label).astype(label.dtype)
    size = min(2 * len(pairs), rows.num_classes * (rows.num_classes + 1))
    ends = jnp.zeros((2, size), label.dtype).at[:, pairs].set(jnp.stack([source, label]))
    return _Evidence(
        log_probs,
        labels,
        jnp.take_along_axis(log_probs, labels, axis=1, mode="clip"),
        sources,
        of_sources,
        pairs.reshape(*labels.shape, -1),
        ends.at[:, pairs ^ 1].set(jnp.stack([label, source])),
        rows.weights[:, None] * shares,
        one_row(rows.weights)[:, None] * shares,
    )


def _count(data: _Evidence, knobs: _Knobs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each label's probability with its row left out; each class's leak; each pair's share."""
    size, sharpness = data.log_probs.shape[1], jnp.exp(knobs.sharpness)
    typical, leak_rows = jax.nn.sigmoid(knobs.leak), jnp.exp(knobs.leak_rows)
    discount, symmetry = jnp.exp(knobs.discount), jax.nn.sigmoid(knobs.symmetry)
    norm = _log_normaliser(data.log_probs, sharpness)[:, None]
    own = jnp.exp(sharpness * data.own - norm)
    others = jnp.where(
        data.sources[:, None] == data.labels[..., None],
        0,
        jnp.exp(sharpness * data.of_sources - norm)[:, None],
    )
    odds = jnp.exp(knobs.leak + knobs.credit)
    whole = own + odds * others.sum(-1)
    stays, moves = own / whole, odds * others / whole[..., None]

    counts = (
        jnp.zeros_like(own, shape=data.ends.shape[1])
        .at[data.pairs]
        .add(data.weights[..., None] * moves)
    )
    of_class = functools.partial(jax.ops.segment_sum, segment_ids=data.ends[0], num_segments=size)
    stayed = jnp.zeros_like(own, shape=size).at[data.labels].add(data.weights * stays)
    moved = of_class(counts)
    counts += symmetry * counts.reshape(-1, 2)[:, ::-1].reshape(-1)
    totals = of_class(counts) + jnp.exp(knobs.spread_rows)

    def supported(count: jax.Array) -> jax.Array:
        count = jnp.maximum(count, 0)
        return count + discount * jnp.expm1(-count / discount)

    def leak(stayed: jax.Array, moved: jax.Array) -> jax.Array:
        stayed, moved = jnp.maximum(stayed, 0), jnp.maximum(moved, 0)
        return (moved + typical * leak_rows) / (moved + stayed + leak_rows)

    own_moves = data.left_out[..., None] * moves
    own_moved = own_moves.sum(1, keepdims=True)
    sources = data.sources[:, None]
    pair_counts = counts[data.pairs]
    to_label = supported(pair_counts - own_moves)
    to_partners = of_class(supported(counts))[sources] - (supported(pair_counts) - to_label).sum(
        1, keepdims=True
    )
    total = jnp.maximum(totals[sources] - own_moved, jnp.exp(knobs.spread_rows))
    spread = jnp.maximum(1 - to_partners / total, 1e-6) / (size - 1)
    handed = (
        others * leak(stayed[sources], moved[sources] - own_moved) * (to_label / total + spread)
    )
    kept = own * (1 - leak(stayed[data.labels] - data.left_out * stays, moved[data.labels]))
    leaks = leak(stayed, moved)
    unlikely = jnp.maximum(1 - own - others.sum(-1), 0) * leaks.mean() / (size - 1)
    shares = (leaks / totals)[data.ends[0]] * supported(counts)
    return kept + handed.sum(-1) + unlikely + 1e-30, leaks, shares


@jax.custom_jvp
def _log_normaliser(log_probs: jax.Array, sharpness: jax.Array) -> jax.Array:
    return _normaliser_and_slope(log_probs, sharpness)[0]


@_log_normaliser.defjvp
def _log_normaliser_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """One pass over the classes, however many directions are asked for."""
    norm, slope = _normaliser_and_slope(*primals)
    return norm, slope * tangents[1]


def _normaliser_and_slope(log_probs: jax.Array, sharpness: jax.Array) -> tuple[jax.Array, ...]:
    def of_block(log_probs: jax.Array, sharpness: jax.Array) -> tuple[jax.Array, ...]:
        top = log_probs.max(1, keepdims=True)
        masses = jnp.exp(sharpness[:, None] * (log_probs - top))
        total = masses.sum(1)
        return sharpness * top[:, 0] + jnp.log(total), jnp.sum(masses * log_probs, axis=1) / total

    return map_rows(of_block, log_probs, jnp.broadcast_to(sharpness, log_probs.shape[:1]))


def _largest(
    sources: jax.Array, labels: jax.Array, shares: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    """Each class's partners and their shares, `[K, P]`, the largest first."""
    sources, negated, labels = jax.lax.sort((sources, -shares, labels), num_keys=2)
    rank = jnp.arange(len(sources)) - jnp.searchsorted(sources, jnp.arange(size))[sources]
    shape = size, min(size - 1, _MAX_PARTNERS)

    def table(values: jax.Array) -> jax.Array:
        values = jnp.where(-negated >= _MIN_SHARE, values, 0)
        return jnp.zeros_like(values, shape=shape).at[sources, rank].set(values, mode="drop")

    return table(labels), table(-negated)


def compact(params: Params) -> Params:
    width = max(1, np.count_nonzero(params["shares"], axis=1).max())
    return params | {name: params[name][:, :width] for name in ("partners", "shares")}
