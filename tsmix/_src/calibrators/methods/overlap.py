"""Tempered probabilities, then a map that says which classes share their mass.

An interpolating network is sure of one class of an overlapping pair, and ranks the other with all
the rest. No function of the logits' sizes repairs that, but the labels show the partner. Class j
keeps a share of its probability, hands `shares[j]` to `partners[j]`, and spreads `spread[j]` over
all classes: a sparse form of the transition matrix of learning with noisy labels.

The map is counted, not searched for. Each label is credited to its own class and to the row's
likeliest other classes. The counts are smoothed as those of word pairs are in language models,
with a discount that removes the pairs that chance explains. A row's own counts are then easy to
take away, so the few settings, the temperature among them, minimise the leave-one-out NLL.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.calibrators.method import Fit, Method, Stored, positive, share, status_of, tempered
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core import newton
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.status import FitStatus
from tsmix._src.temperature import solver

_SOURCES = 3  # classes of a row that may have handed its label their mass
_MAX_PARTNERS = 16
_DENSE_CLASSES = 128  # up to which a product with the whole map is quicker than a scatter
_MIN_SHARE = 1e-4
_FLOOR, _LEAST_LOG_PROB = -1e4, -70.0
_NUDGE, _TOLERANCE = 1e-2, 5e-4
_DAMPING = 3e-4  # the rows' slopes miss some of the curvature, and long steps would swing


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


class _Evidence(NamedTuple):
    """Axes: a row's sources S, its label's entries L, and the rows N."""

    labels: Array  # [L, N]
    own: Array  # [L, N], how far the label's logit lies below the top
    sources: Array  # [S, 1, N]
    of_sources: Array  # [S, L, N], likewise; at the floor for the label itself
    pairs: Array  # [S, L, N], the number of (source, label); the second half reverses the first
    ends: Array  # [2, pairs], the source and the label of each number
    weights: Array  # [L, N]
    left_out: Array  # [L, N], the part of that weight which is one observation's


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    probs = xp.exp(tempered(xp, logits, params["unit"])).T
    partners, shares, spread = params["partners"], params["shares"], params["spread"][:, None]
    kept = xp.clip(1 - xp.sum(shares, axis=1, keepdims=True) - spread, min=0.0)
    spilt, others = spread * probs, shares.shape[0] - 1
    mapped = kept * probs + (xp.sum(spilt, axis=0, keepdims=True) - spilt) / others

    def hand_on(column: int, mapped: Array) -> Array:
        return xp.add_at(mapped, partners[:, column], shares[:, column][:, None] * probs)

    if shares.shape[0] <= _DENSE_CLASSES:
        classes = xp.positions(shares.shape[0], shares)[None, None, :]
        is_partner = xp.astype(xp.as_index(partners)[..., None] == classes, shares.dtype)
        handed = xp.matmul(shares[:, None, :], is_partner)[:, 0, :]
        mapped = mapped + xp.matmul(probs.T, handed).T
    else:
        mapped = xp.loop(shares.shape[1], hand_on, mapped)
    return xp.log(xp.clip(mapped.T, min=float(xp.finfo(mapped.dtype).smallest_normal)))


def _fit(sample: Sample) -> Fit:
    xp, rows, size, total = sample.xp, sample.rows, sample.num_classes, sample.total
    # Where classes are swapped, the best temperature is infinite, and the map needs a finite one.
    plain, gap = sample.temperature, solver.typical_gap(sample.survey)
    unit = xp.where(
        plain.status == FitStatus.AT_INFINITY, gap / 2, xp.minimum(plain.temperature, 2 * gap)
    )
    gaps = xp.map_rows(lambda x: _gaps(sample, x, unit), rows.scores)
    data = _gather(sample, gaps)
    start = xp.constant(_START, unit) + 0 * unit
    prior = sample.strength / xp.constant(_DOUBT, unit) ** 2 / total
    shares = data.weights.reshape(-1) / total

    def expand(point: Array) -> tuple[Array, Callable]:
        def losses(knobs: Array) -> Array:
            moved = norm + norm_slope * (knobs[0] - point[0])
            counts = _Counts(xp, data, _Knobs(*knobs), moved, size)
            return -xp.log(counts.left_out_probs()).reshape(-1)

        def propose() -> tuple[Array, Array]:
            """The mean square of the rows' slopes stands for the Hessian (Berndt et al., 1974)."""
            nudged = point[None] + _NUDGE * xp.eye(len(point), dtype=point.dtype)
            slopes = (xp.map(lambda knob: losses(nudged[knob]), len(point)) - here[None]) / _NUDGE
            hessian = xp.matmul(slopes * shares[None], slopes.T) + xp.diag(prior + _DAMPING)
            return newton.dense_step(xp.matmul(slopes, shares) + prior * (point - start), hessian)

        norm, norm_slope = _log_normaliser(xp, gaps, point[0])
        here = losses(point)
        return (shares * here).sum() + (prior * (point - start) ** 2).sum() / 2, propose

    best, converged, _ = newton.minimise(expand, start, _TOLERANCE)
    knobs, (norm, _) = _Knobs(*best), _log_normaliser(xp, gaps, best[0])

    def params_of(data: _Evidence) -> Params:
        handed = _Counts(xp, data, knobs, norm, size).map()
        return handed | {"unit": unit * xp.exp(-knobs.sharpness)}

    return Fit(
        params_of(data),
        status_of(converged),
        lambda kept: params_of(data._replace(weights=data.weights * kept)),
    )


def _gaps(sample: Sample, logits: Array, unit: Array) -> Array:
    xp = sample.xp
    gaps = xp.maximum(xp.below_top(logits) / unit, _FLOOR)
    return xp.below_top(sample.among_seen(gaps, 2 * _FLOOR))


def _gather(sample: Sample, gaps: Array) -> _Evidence:
    xp, size, (labels, shares) = sample.xp, sample.num_classes, sample.entries
    if size**2 > np.iinfo(labels.dtype).max:
        raise ValueError(f"an overlap map of {size:,} classes needs NumPy arrays, or JAX's x64")
    own = xp.take_along_axis(gaps, labels, axis=1).T
    of_sources, sources = xp.map_rows(lambda x: tuple(xp.top_k(x, min(_SOURCES, size))), gaps)
    labels, sources = labels.T, xp.as_index(sources.T)[:, None]
    keys = xp.minimum(sources, labels[None]) * size + xp.maximum(sources, labels[None])
    distinct, numbers = xp.distinct(keys.reshape(-1), min(keys.size, size * (size + 1) // 2))
    low, high = distinct // size, distinct % size
    return _Evidence(
        labels,
        own,
        sources,
        xp.where(sources == labels[None], 2 * _FLOOR, of_sources.T[:, None]),
        numbers.reshape(keys.shape) + len(distinct) * xp.as_index(sources > labels[None]),
        xp.stack([xp.concat([low, high]), xp.concat([high, low])]),
        sample.rows.weights[None] * shares.T,
        sample.left_out[None] * shares.T,
    )


def _log_normaliser(xp: Any, gaps: Array, log_sharpness: Array) -> tuple[Array, Array]:
    """Each row's, and its slope in `log_sharpness`."""

    def of_block(gaps: Array) -> tuple[Array, Array]:
        sharpened = xp.maximum(xp.exp(log_sharpness) * gaps, _LEAST_LOG_PROB)
        masses = xp.exp(sharpened)
        (total,) = xp.row_sums(masses)
        return xp.log(total), xp.row_dot(masses, sharpened) / total

    return xp.map_rows(of_block, gaps)


class _Counts:
    """Each label credited to its own class and to its row's sources, and the sums of that."""

    def __init__(self, xp: Any, data: _Evidence, knobs: _Knobs, norm: Array, size: int) -> None:
        def probability(gaps: Array) -> Array:
            logs = xp.exp(knobs.sharpness) * gaps - xp.broadcast_to(norm, gaps.shape)
            return xp.exp(xp.maximum(logs, _LEAST_LOG_PROB / 2))

        self.xp, self.data, self.knobs, self.size = xp, data, knobs, size
        self.own, self.others = probability(data.own), probability(data.of_sources)
        self.others = self.others * xp.astype(data.sources != data.labels[None], norm.dtype)
        odds, self.of_others = xp.exp(knobs.leak + knobs.credit), self.others.sum(0)
        per_whole = 1 / (self.own + odds * self.of_others)
        self.stays, self.moves = self.own * per_whole, self.others * (odds * per_whole)[None]

        counts = xp.segment_sum(data.weights[None] * self.moves, data.pairs, data.ends.shape[1])
        self.stayed = xp.segment_sum(data.weights * self.stays, data.labels, size)
        self.moved = self._of_class(counts)
        reverse = xp.concat([counts[len(counts) // 2 :], counts[: len(counts) // 2]])
        self.counts = counts + reverse / (1 + xp.exp(-knobs.symmetry))
        self.totals = self._of_class(self.counts) + xp.exp(knobs.spread_rows)
        self.supported = self._supported(self.counts)
        self.leaks = self._leak(self.stayed, self.moved)

    def left_out_probs(self) -> Array:
        """Each label's probability, with its own observation's counts taken away."""
        xp, data, sources, rest = self.xp, self.data, self.data.sources, self.size - 1
        own_moves = data.left_out[None] * self.moves
        own_moved = own_moves.sum(1, keepdims=True)
        to_label = self._supported(xp.take(self.counts, data.pairs) - own_moves)
        lost = (xp.take(self.supported, data.pairs) - to_label).sum(1, keepdims=True)
        to_partners = xp.take(self._of_class(self.supported), sources) - lost
        total = xp.maximum(
            xp.take(self.totals, sources) - own_moved, xp.exp(self.knobs.spread_rows)
        )
        spread = xp.maximum(1 - to_partners / total, 1e-6) / rest
        leaks = self._leak(xp.take(self.stayed, sources), xp.take(self.moved, sources) - own_moved)
        handed = self.others * leaks * (to_label / total + spread)
        stayed = xp.take(self.stayed, data.labels) - data.left_out * self.stays
        kept = self.own * (1 - self._leak(stayed, xp.take(self.moved, data.labels)))
        unlikely = xp.maximum(1 - self.own - self.of_others, 0) * (self.leaks.mean() / rest)
        return kept + handed.sum(0) + unlikely + 1e-30

    def map(self) -> Params:
        """Each class's partners and their shares, `[K, P]`, the largest first; and its spread."""
        xp, (sources, labels) = self.xp, self.data.ends
        shares = xp.take(self.leaks / self.totals, sources) * self.supported
        order = xp.lexsort((-shares, sources))
        classes = xp.positions(self.size, shares)
        ranks = xp.positions(min(self.size - 1, _MAX_PARTNERS), shares)
        places = xp.as_index(xp.searchsorted(sources[order], classes))[:, None] + ranks[None]
        chosen = xp.take(order, places, mode="clip")
        is_own = (places < len(order)) & (sources[chosen] == classes[:, None])
        shares = xp.where(is_own & (shares[chosen] >= _MIN_SHARE), shares[chosen], 0)
        return {
            "partners": xp.astype(xp.where(shares > 0, labels[chosen], 0), np.int32),
            "shares": shares,
            "spread": xp.maximum(self.leaks - shares.sum(1), self.leaks * 1e-6),
        }

    def _of_class(self, counts: Array) -> Array:
        return self.xp.segment_sum(counts, self.data.ends[0], self.size)

    def _supported(self, counts: Array) -> Array:
        xp = self.xp
        counts, discount = xp.maximum(counts, 0), xp.exp(self.knobs.discount)
        return xp.maximum(counts + discount * (xp.exp(xp.maximum(-counts / discount, -30)) - 1), 0)

    def _leak(self, stayed: Array, moved: Array) -> Array:
        xp = self.xp
        typical, rows = 1 / (1 + xp.exp(-self.knobs.leak)), xp.exp(self.knobs.leak_rows)
        stayed, moved = xp.maximum(stayed, 0), xp.maximum(moved, 0)
        return (moved + typical * rows) / (moved + stayed + rows)


def _compact(params: Params) -> Params:
    width = max(1, np.count_nonzero(params["shares"], axis=1).max())
    return params | {name: params[name][:, :width] for name in ("partners", "shares")}


METHODS = [
    Method(
        "overlap",
        "an overlap map",
        _fit,
        _apply,
        {
            "unit": Stored(allows=positive),
            "partners": Stored(("K", "partners"), holds_classes=True),
            "shares": Stored(
                ("K", "partners"), lambda x: share(x) & share(x.sum(1, keepdims=True))
            ),
            "spread": Stored(("K",), share),
        },
        compact=_compact,
        rank=4,
    )
]
