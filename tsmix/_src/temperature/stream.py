"""Temperature scaling for more logits than memory holds.

The NLL and its derivatives at every temperature go in a table that adds up over blocks of rows.

As in `solver.py`, a gap is `top - z`. For T = 2**(j / 4), the table holds the sums over
the rows of the log normaliser and of the first three cumulants of gap / T. A block is evaluated
only at the temperatures that its own gaps span, since beyond them the cumulants vanish or follow a
series. So nothing depends on the scale of the logits, or on the order of the rows.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.faults import checked, row_name
from tsmix._src.core.formulas import cross_entropy
from tsmix._src.core.jax_arrays import row_sums
from tsmix._src.core.lookalikes import ShortBatches
from tsmix._src.core.padding import block_rows, kept_rows, prepare_view, take_rows
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.status import FitStatus
from tsmix._src.temperature import solver
from tsmix._src.temperature.fit import TemperatureFit

_KEYS = {"logits", "labels", "mask", "weights"}

_PER_OCTAVE, _OCTAVES = 4, 110
_TEMPERATURES = np.exp2(np.arange(-_OCTAVES, _OCTAVES, 1 / _PER_OCTAVE))
# A larger gap, as of a class filled in with the lowest float, counts as infinite.
_LARGEST_GAP = 2.0**100
# At 2**-6 of a gap its class has vanished; at 2**7 times the largest, the series is exact to 1e-6.
_BELOW, _ABOVE = 6, 7

# Above this many classes, a histogram of each row's gaps is cheaper than an exponential for each
# gap and temperature. Its bins are the leading bits of a float, and hold a cubic's four moments.
_FEW_CLASSES = 128
_DIRECT_NODES, _BINNED_NODES = 4 * _PER_OCTAVE, 32 * _PER_OCTAVE
_BIN_BITS, _MOMENTS = 4, 4
_BINS = (_BINNED_NODES // _PER_OCTAVE + _ABOVE) << _BIN_BITS


class _Piece(NamedTuple):
    """Some rows of one batch, and where they came from."""

    rows: Predictions
    batch: int
    batch_shape: tuple[int, ...]
    numbers: np.ndarray


def fit_temperature_from_batches(batches: Iterable[Any]) -> TemperatureFit:
    """`fit_temperature` in one pass and in constant memory. The two agree to 0.1%.

    Batches may differ in length without being compiled again. They are read on the host, so the
    function cannot be traced or differentiated.

    Args:
      batches: Pairs `(logits, labels)`, or dicts of `fit_temperature`'s arguments, such as those
        of `as_rows`. A generator will do.

    Returns:
      A `TemperatureFit`, of the rows of all the batches.

    Raises:
      ValueError: For a bad shape or value, or a true class of probability zero, with the batch
        and the row; or if no example is left.
      TypeError: If a batch is neither a pair nor such a dict.

    Example:
      >>> import tsmix
      >>> batches = (([[4.0, 0.0]] * len(labels), labels) for labels in ([0, 0, 0], [1]))
      >>> round(float(tsmix.fit_temperature_from_batches(batches).temperature), 3)  # 4 / ln 3
      3.641
    """
    total, means, table, dtype = 0.0, np.zeros(4), np.zeros(1), np.dtype(np.float32)
    for pieces, block in _blocks(batches):
        gaps, shares, summary = _survey(block)
        *block_means, smallest, largest, valid = np.asarray(summary, np.float64)
        name_row = functools.partial(_name_row, pieces)
        checked((None, np.bool_(valid)), block, needs_support=True, name_row=name_row)
        weight = block.weights.sum(dtype=np.float64)
        total, means = total + weight, means + weight * np.array(block_means)
        table = table + weight * _tabulate(gaps, shares, smallest, largest)
        dtype = np.promote_types(
            dtype, min(arguments.wide_dtype(block.scores), arguments.jax_float())
        )
    if not total:
        raise ValueError(
            "no example is left: batches is empty or used up, or its masks keep no row"
        )
    temperature, nll, status = _solve(table / total, *means / total)
    return TemperatureFit(dtype.type(temperature), dtype.type(nll), np.int32(status))


def _solve(
    table: np.ndarray, label_gap: float, mean_gap: float, error: float, raw_nll: float
) -> tuple[float, float, FitStatus]:
    survey = solver.Survey(*np.float32([label_gap, mean_gap, error]), np.True_)  # type: ignore
    status = FitStatus(int(solver.classify(survey)))
    if status == FitStatus.AT_INFINITY:
        return label_gap / solver.LIMIT_EXCESS, table[-1, 0], status
    if status != FitStatus.CONVERGED:
        return 1, raw_nll, status
    return *_minimise(table, label_gap), status


@jax.jit
def _survey(block: Predictions) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gaps, the rows' shares, and in one array what does not depend on the temperature."""
    rows = block.logit_rows()
    survey = solver.survey_with_masks(rows)
    logits, shares = arguments.widen(rows.scores), rows.weights / rows.weights.sum()
    gaps = (logits.max(-1, keepdims=True) - logits).astype(jnp.float32)
    gaps = jnp.where(gaps > _LARGEST_GAP, jnp.inf, gaps)
    summary = (
        survey.label_gap,
        jnp.minimum(survey.mean_gap, jnp.finfo(jnp.float32).max / 2),
        survey.error,
        jnp.sum(shares * cross_entropy(logits, rows.labels).astype(shares.dtype)),
        jnp.where(gaps > 0, gaps, jnp.inf).min(),
        jnp.where(gaps < jnp.inf, gaps, 0).max(),
        survey.valid & jnp.isfinite(survey.label_gap),
    )
    return gaps, shares.astype(jnp.float32), jnp.stack([x.astype(shares.dtype) for x in summary])


def _blocks(batches: Iterable[Any]) -> Iterator[tuple[list[_Piece], Predictions]]:
    """The rows that count, packed across batches into blocks of one size."""
    pieces: list[_Piece] = []
    size = filled = 0
    for number, examples in _checked_batches(batches):
        if pieces and _layout(examples) != _layout(pieces[0].rows):
            yield pieces, _joined(pieces, size)
            pieces, filled = [], 0
        few = examples.num_classes <= _FEW_CLASSES
        size = block_rows(examples.num_classes, 2**16 if few else 2**20)
        left = kept_rows(examples)
        if examples.weights is not None:
            left = left[examples.weights.ravel()[left] != 0]
        while len(left):
            chosen, left = left[: size - filled], left[size - filled :]
            rows = take_rows(examples, chosen)
            pieces.append(_Piece(rows, number, examples.batch_shape, chosen.copy()))
            filled += len(chosen)
            if filled == size:
                yield pieces, _joined(pieces, size)
                pieces, filled = [], 0
    if pieces:
        yield pieces, _joined(pieces, size)


def _checked_batches(batches: Iterable[Any]) -> Iterator[tuple[int, Predictions]]:
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of batches, not a {type(batches).__name__}")
    num_classes, short = None, ShortBatches()
    for number, batch in enumerate(batches):
        try:
            examples = _on_host(batch)
            num_classes = num_classes or examples.num_classes
            if examples.num_classes != num_classes:
                raise ValueError(f"logits has {examples.num_classes} classes, not {num_classes}")
            short.add(examples.scores, examples.labels, examples.mask)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in batch {number}, {error}") from None
        yield number, examples
    short.require_aligned()


def _on_host(batch: Any) -> Predictions:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        batch = {"logits": batch[0], "labels": batch[1]}
    if not (isinstance(batch, Mapping) and {"logits", "labels"} <= set(batch) <= _KEYS):
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise TypeError(
            "expected a pair (logits, labels), or a dict of logits, labels and perhaps mask and "
            f"weights, not {found}"
        )
    if not all(map(arguments.is_concrete, batch.values())):
        raise TypeError("the arrays are traced; under jax.jit and its like, use fit_temperature")
    return prepare_view(
        **{key: np.asarray(x) if isinstance(x, jax.Array) else x for key, x in batch.items()}
    )


def _layout(examples: Predictions) -> tuple:
    return examples.kind, examples.scores.dtype, examples.labels.dtype


def _joined(pieces: list[_Piece], size: int) -> Predictions:
    """Short of `size`, the last row is repeated with weight 0."""
    parts = [piece.rows for piece in pieces]
    weights = [np.ones(len(x.scores)) if x.weights is None else x.weights for x in parts]
    if missing := size - sum(map(len, weights)):
        parts.append(take_rows(parts[-1], np.full(missing, len(weights[-1]) - 1)))
    return dataclasses.replace(
        parts[0],
        scores=np.concatenate([part.scores for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        mask=None,
        weights=np.concatenate([*weights, np.zeros(missing)], dtype=np.float64),
    )


def _name_row(pieces: list[_Piece], index: tuple[int, ...]) -> str:
    origins = [(piece, number) for piece in pieces for number in piece.numbers]
    piece, number = origins[index[0]]
    place = np.unravel_index(number, piece.batch_shape or (1,))
    return f"{row_name(tuple(map(int, place)))} of batch {piece.batch}"


def _tabulate(gaps: jax.Array, shares: jax.Array, smallest: float, largest: float) -> np.ndarray:
    """`[temperatures, 4]` for a block's gaps, of which those are the positive, finite extremes."""
    if not largest:
        smallest = largest = 1
    first = max(0, math.floor((math.log2(smallest) - _BELOW + _OCTAVES) * _PER_OCTAVE))
    last = max(0, math.ceil((math.log2(largest) + _ABOVE + _OCTAVES) * _PER_OCTAVE))
    if gaps.shape[1] <= _FEW_CLASSES:
        window, size = _direct, _DIRECT_NODES
    else:
        window, size = functools.partial(_binned, _bin_series()), _BINNED_NODES  # type: ignore
    coldest = _TEMPERATURES[first : last + 1 : size].astype(np.float32)
    found = np.concatenate([window(gaps, shares, temperature) for temperature in coldest])
    found = found[: last + 1 - first]

    table = np.zeros((len(_TEMPERATURES), 4))
    table[:first, 0] = found[0, 0]
    table[first : last + 1] = found
    log_norm, mean, variance, third = table[last]
    ratio = _TEMPERATURES[last] / _TEMPERATURES[last + 1 :]
    step = 1 - ratio
    table[last + 1 :] = np.transpose(
        [
            log_norm + step * (mean + step * (variance / 2 + step * third / 6)),
            ratio * (mean + step * (variance + step * third / 2)),
            ratio**2 * (variance + step * third),
            ratio**3 * third,
        ]
    )
    return table


def _minimise(table: np.ndarray, label_gap: float) -> tuple[float, float]:
    """The best temperature and its NLL, from a table of means. Raises if it is off the table."""
    from scipy import interpolate, optimize

    reached = _TEMPERATURES * table[:, 1] >= label_gap
    above = int(reached.argmax())
    if not above or table[above - 1, 1] < 1e-25 or _TEMPERATURES[above] > _LARGEST_GAP / 2**_ABOVE:
        raise ValueError(
            "the best temperature is too near 0 or infinity to be found in one pass; "
            "give an impossible class the logit -inf, and leave rows with its label out with mask"
        )
    # The log of the expected gap over the labels' is nearly straight in log T. Two derivatives
    # at each end give a quintic.
    ends = np.log(_TEMPERATURES[above - 1 : above + 1])
    log_norm, mean, variance, third = table[above - 1 : above + 1].T
    slope = variance / mean
    derivatives = np.log(mean / label_gap) + ends, slope, (third - variance) / mean - slope**2
    residual = interpolate.BPoly.from_derivatives(ends, np.transpose(derivatives))
    crosses = residual(ends[0]) < 0 < residual(ends[1])  # unless it lies on an end
    best = optimize.brentq(residual, *ends) if crosses else ends[np.abs(derivatives[0]).argmin()]
    derivatives = log_norm, mean, variance - mean
    normaliser = interpolate.BPoly.from_derivatives(ends, np.transpose(derivatives))
    return math.exp(best), float(normaliser(best)) + label_gap / math.exp(best)


@jax.jit
def _direct(gaps: jax.Array, shares: jax.Array, coldest: jax.Array) -> jax.Array:
    def at(inverse: jax.Array) -> jax.Array:
        scaled = jnp.minimum(gaps * inverse, 1e4)
        masses = jnp.exp(-scaled)
        moments = row_sums(masses, masses * scaled, masses * scaled**2, masses * scaled**3)
        return _cumulants(shares, *moments)

    return jax.lax.map(at, _inverses(_DIRECT_NODES).astype(np.float32) / coldest)


@jax.jit
def _binned(series: jax.Array, gaps: jax.Array, shares: jax.Array, coldest: jax.Array) -> jax.Array:
    scaled = jnp.minimum(gaps * (1 / coldest), 2.0 ** (_BINS >> _BIN_BITS))
    shift = 23 - _BIN_BITS
    rank = jax.lax.bitcast_convert_type(scaled + 1, jnp.int32) >> shift
    index = rank - (127 << _BIN_BITS)  # the rank of 1.0; past the last bin is one that is dropped
    middle = jax.lax.bitcast_convert_type((2 * rank + 1) << (shift - 1), jnp.float32)
    offset = jnp.where(index == 0, scaled, (scaled + 1 - middle) / middle)
    powers = jnp.stack([offset**power for power in range(_MOMENTS)], axis=-1)
    index += (_BINS + 1) * jax.lax.broadcasted_iota(jnp.int32, gaps.shape, 0)
    sums = jax.ops.segment_sum(
        powers.reshape(-1, _MOMENTS), index.ravel(), len(gaps) * (_BINS + 1), mode="clip"
    )
    sums = sums.reshape(len(gaps), -1)[:, : _BINS * _MOMENTS]
    moments = jnp.matmul(sums, series, precision="highest").reshape(len(gaps), 4, -1)
    return _cumulants(shares[:, None], *jnp.unstack(moments, axis=1))


def _cumulants(shares: jax.Array, *sums: jax.Array) -> jax.Array:
    return jnp.stack([jnp.sum(shares * x, axis=0) for x in solver.cumulants(*sums)], axis=-1)


@functools.cache
def _bin_series() -> jax.Array:
    """The Taylor coefficients of x**p exp(-x), at x = gap / T, in a gap's offset within its bin."""
    octave, part = np.divmod(np.arange(_BINS), 2**_BIN_BITS)
    middle = 2.0**octave * (1 + (part + 0.5) / 2**_BIN_BITS)
    middle[0] = 1  # the first bin expands around a gap of 0, so that the top class is exact
    x, reach = (np.outer(values, _inverses(_BINNED_NODES)) for values in (middle - 1, middle))
    decay = np.exp(-np.minimum(x, 200))
    series = np.zeros((_BINS, _MOMENTS, 4, _BINNED_NODES))
    for power in range(4):
        factor = np.polynomial.Polynomial.basis(power)
        for order in range(_MOMENTS):
            series[:, order, power] = factor(x) * decay * reach**order / math.factorial(order)
            factor = factor.deriv() - factor
    series = np.where(x[:, None, None] < 75, series, 0)
    return jax.device_put(series.reshape(_BINS * _MOMENTS, -1).astype(np.float32))


def _inverses(count: int) -> np.ndarray:
    return np.exp2(-np.arange(count) / _PER_OCTAVE)
