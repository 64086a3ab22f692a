"""A free curve for each class: isotonic regression, and histogram binning.

The K curves' values are normalised to sum to 1. With few rows a class they are mostly noise, so
they get only the share `trust` of the prediction, which minimises a leave-one-out NLL; the rest is
a temperature's. A small `smoothing` share of the uniform prediction is then mixed in, since an
estimate of exactly 0 makes one new mistake cost an infinite NLL.

An isotonic curve's knots are log-odds, which tell margins apart that float32 probabilities round
to 1. Between knots it is straight in the probability.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from tsmix._src.calibrators.method import Fit, Method, Stored, positive, share, tempered
from tsmix._src.calibrators.sample import Sample
from tsmix._src.core import arguments
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.status import FitStatus

CERTAIN = 1e30  # stands for infinite log-odds, which JSON cannot hold
_BISECTIONS = 20

# From one class's points, outcomes and whether it was seen to its curve; and to a function that
# gives each row's value on that curve, and the weight behind the value.
_FitCurve = Callable[
    [Sample, Array, Array, Array], tuple[Params, Callable[[], tuple[Array, Array]]]
]


def _apply_isotonic(xp: Arrays, params: Params, logits: Array) -> Array:
    points = _log_odds(xp, logits)
    ends = _neighbours(xp, params["knots"], points)
    low, high = (_look_up(xp, params["knots"], end) for end in ends)
    first, last = (_look_up(xp, params["values"], end) for end in ends)
    points = xp.minimum(high, xp.maximum(low, points))
    # (p - p_low) / (p_high - p_low), in a form that is exact near 0 and near 1.
    zero = xp.zeros_like(params["unit"])
    way = xp.exp(xp.logaddexp(-high, zero) - xp.logaddexp(-points, zero))
    way = way * (xp.expm1(low - points) / xp.where(low < high, xp.expm1(low - high), 1.0))
    values = xp.clip(first + way * (last - first), min=0.0)  # rounding can undershoot
    return _blend(xp, params, values, logits)


def _apply_histogram(xp: Arrays, params: Params, logits: Array) -> Array:
    index = _bin_of(xp, _probabilities(xp, logits), params["values"].shape[1])
    return _blend(xp, params, _look_up(xp, params["values"], index), logits)


def _blend(xp: Arrays, params: Params, values: Array, logits: Array) -> Array:
    """The calibrated logits, from the curves' values."""
    probs = _normalised(xp, values, _probabilities(xp, logits))
    plain = xp.exp(tempered(xp, logits, params["unit"]))
    probs, smoothing = params["trust"] * probs + (1 - params["trust"]) * plain, params["smoothing"]
    return xp.log((1 - smoothing) * probs + smoothing / logits.shape[-1])


def _normalised(xp: Arrays, values: Array, otherwise: Array) -> Array:
    total = xp.sum(values, axis=-1, keepdims=True)
    return xp.where_any(total <= 0, lambda: otherwise, values / xp.where(total > 0, total, 1.0))


def _probabilities(xp: Arrays, logits: Array) -> Array:
    """By one formula in every library, so that a fitted row lands in its bin."""
    return Arrays.softmax(xp, logits)


def _look_up(xp: Arrays, table: Array, index: Array) -> Array:
    """For `[N, K]` positions, each class's entry in its own row of a `[K, L]` table."""
    return xp.take_along_axis(table.T, index, axis=0)


def _bin_of(xp: Arrays, probs: Array, count: int) -> Array:
    """A bin is (low, high], and the first includes 0. A bad row's NaN must not become an index."""
    nearest = xp.as_index(xp.round(xp.where(probs > 0, probs, 0.0) * count))
    edges = xp.constant([edge / count for edge in range(count + 1)], probs)
    edge = xp.reshape(xp.take(edges, xp.reshape(nearest, (-1,))), (-1, probs.shape[1]))
    return xp.clip(xp.where(probs > edge, nearest, nearest - 1), min=0, max=count - 1)


def _log_odds(xp: Arrays, logits: Array) -> Array:
    gaps = logits - xp.max(logits, axis=-1, keepdims=True)
    classes = xp.positions(logits.shape[-1], logits)
    first = classes[None, :] == xp.as_index(xp.argmax(gaps, axis=-1, keepdims=True))
    gaps = xp.clip(gaps, min=-CERTAIN)
    behind = xp.where(first, -math.inf, gaps)
    second = xp.stop_gradient(xp.max(behind, axis=-1, keepdims=True))
    rest = xp.log(xp.sum(xp.exp(behind - second), axis=-1, keepdims=True)) + second
    others = xp.clip(xp.exp(rest) - xp.exp(gaps), min=0.0)
    return xp.where(first, -rest, gaps - xp.log1p(others))


def _neighbours(xp: Arrays, knots: Array, points: Array) -> tuple[Array, Array]:
    """The positions of the knots on each side. The standard's search takes one class at a time."""
    last = int(knots.shape[1]) - 1  # under `torch.jit.trace` a length is a tensor
    steps = last.bit_length()

    def halve(step: int, passed: Array) -> Array:
        trial = xp.clip(passed + (2**steps >> (step + 1)), max=last)
        return xp.where(_look_up(xp, knots, trial - 1) <= points, trial, passed)

    passed = xp.loop(steps, halve, xp.as_index(knots[:, 0][None, :] <= points))
    above = xp.clip(passed, min=min(1, last), max=last)
    return xp.clip(above - 1, min=0), above


def _fit(points_of: Callable, fit_curve: _FitCurve, sample: Sample) -> Fit:
    xp, unit, prior = sample.xp, sample.temperature.temperature, sample.strength
    points = xp.map_rows(lambda x: points_of(xp, _among_seen(sample, x)), sample.rows.scores)
    points = points.T.copy()

    def of_class(column: Array) -> tuple[Params, Array]:
        """With its curve, each row's value had it been left out."""
        outcomes = _outcomes(sample, column)
        curve, at_rows = fit_curve(sample, points[column], outcomes, sample.seen[column])
        values, support = at_rows()
        own = sample.left_out / xp.maximum(support, 1e-30)
        return curve, xp.maximum(values + own * (values * (1 - outcomes) - outcomes), 0)

    curves, left_out = xp.map(of_class, sample.num_classes)
    trust = _best_trust(sample, left_out.T, unit)
    blend = {
        "smoothing": prior / (sample.total + prior),
        "unit": unit,
        "trust": xp.where(prior > 0, trust / (trust + prior * (1 - trust)), 1),
    }

    def refit(kept: Array) -> Params:
        part, rows = sample.part(kept), np.flatnonzero(kept)

        def curve(column: Array) -> Params:
            outcomes = _outcomes(part, column)
            return fit_curve(part, points[column][rows], outcomes, part.seen[column])[0]

        return xp.map(curve, sample.num_classes) | blend

    return Fit(curves | blend, np.int32(FitStatus.CONVERGED), refit)


def _outcomes(sample: Sample, column: Array) -> Array:
    xp, labels = sample.xp, sample.rows.labels
    outcomes = labels[:, column] if arguments.is_floating(labels) else xp.as_index(labels) == column
    return xp.astype(outcomes, sample.dtype)


def _among_seen(sample: Sample, logits: Array) -> Array:
    return sample.among_seen(sample.xp.below_top(logits), -CERTAIN)


def _best_trust(sample: Sample, left_out: Array, unit: Array) -> Array:
    xp, (labels, shares) = sample.xp, sample.entries
    floor = 1 / (sample.total + 1) / sample.num_classes

    def at_labels(logits: Array, left_out: Array, labels: Array, units: Array) -> list[Array]:
        plain = xp.exp(tempered(xp, _among_seen(sample, logits), units))
        both = _normalised(xp, left_out, plain), plain
        return [xp.take_along_axis(probs, labels, axis=1) for probs in both]

    units = xp.broadcast_to(unit, sample.rows.weights.shape)[:, None]
    rival, plain = xp.map_rows(at_labels, sample.rows.scores, left_out, labels, units)
    plain, gains = plain + floor, rival - plain
    weighted = sample.rows.weights[:, None] * shares * gains

    def halve(state: tuple[Array, Array], _: Array) -> tuple[tuple[Array, Array], None]:
        low, step = state
        is_rising = (weighted / (plain + (low + step) * gains)).sum() > 0
        return (xp.where(is_rising, low + step, low), step / 2), None

    zero = xp.zeros_like(unit)
    return xp.scan(halve, (zero, zero + 0.5), _BISECTIONS, like=unit)[0][0]


def _rising_curve(sample: Sample, odds: Array, outcomes: Array, seen: Array) -> tuple:
    """Pools adjacent violators. Each pool gives a knot at both of its ends."""
    xp, weights, count = sample.xp, sample.rows.weights, len(odds)
    points, places = xp.distinct(xp.where_any(weights == 0, lambda: np.inf, odds), count)
    hits, masses = (xp.segment_sum(x, places, len(points)) for x in (weights * outcomes, weights))
    rising = xp.isotonic(hits / xp.maximum(masses, 1e-30), masses)
    edge, is_used = xp.ones(1, bool), masses > 0
    steps = (rising[1:] != rising[:-1]) | ~is_used[1:]
    is_first, is_last = xp.concat([edge, steps]), xp.concat([steps, edge])
    # Of hard labels, every pool but the first and the last has both a hit and a miss.
    most = count if arguments.is_floating(sample.rows.labels) else count // 2 + 2
    ends = xp.where_true((is_first | is_last) & is_used, 2 * most)

    def at_rows() -> tuple[Array, Array]:
        pools = xp.cumsum(xp.as_index(is_first)) - 1
        return rising[places], xp.segment_sum(masses, pools, len(points))[pools][places]

    # An unseen class's curve runs straight from (0, 0) to (1, 1).
    ends = xp.concat([ends, ends[-1:]])
    is_later = xp.astype(xp.positions(len(ends), odds) > 0, odds.dtype)
    knots = xp.where(seen, points[ends], CERTAIN * (2 * is_later - 1))
    curve = {"knots": knots, "values": xp.where(seen, rising[ends], is_later)}
    return curve, at_rows


def _binned_curve(sample: Sample, probs: Array, outcomes: Array, seen: Array) -> tuple:
    xp, weights, num_bins = sample.xp, sample.rows.weights, sample.settings.num_bins
    index, prior = _bin_of(xp, probs[:, None], num_bins)[:, 0], sample.strength
    columns = [weights, weights * probs, weights * outcomes]
    count, forecast, hits = xp.bucket_sums(index, columns, num_bins, weights.max())
    forecast = forecast / xp.maximum(count, 1e-30)
    # The prior is extra rows that bear out the bin's own mean forecast.
    estimate = (hits + prior * forecast) / xp.maximum(count + prior, 1e-30)
    centres = xp.constant((np.arange(num_bins) + 0.5) / num_bins, probs)
    curve = {"values": xp.where(seen & (count > 0), estimate, centres)}
    return curve, lambda: (estimate[index], count[index] + prior)


def _compact(params: Params) -> Params:
    """The padding repeats each curve's last knot."""
    knots = np.asarray(params["knots"])
    length = max(np.sum(knots < knots[:, -1:], axis=1).max() + 1, 2)
    return params | {name: params[name][:, :length] for name in ("knots", "values")}


def _serves(rows: float, classes: int) -> bool:
    return classes <= min(rows / 2, 200)


_BLEND = {
    "smoothing": Stored(allows=share),
    "unit": Stored(allows=positive),
    "trust": Stored(allows=share),
}
METHODS = [
    Method(
        "isotonic",
        "isotonic regression",
        functools.partial(_fit, _log_odds, _rising_curve),
        _apply_isotonic,
        {
            "knots": Stored(("K", "knots"), lambda knots: knots[:, 1:] >= knots[:, :-1]),
            "values": Stored(("K", "knots"), share),
            **_BLEND,
        },
        rank=6,
        serves=_serves,
        compact=_compact,
    ),
    Method(
        "histogram",
        "histogram binning",
        functools.partial(_fit, _probabilities, _binned_curve),
        _apply_histogram,
        {"values": Stored(("K", "bins"), share), **_BLEND},
        rank=7,
        serves=_serves,
    ),
]
