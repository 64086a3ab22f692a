"""The NLL and its derivatives at every temperature, in a table that adds up over blocks of rows.

As in `solver.py`, a gap is `top - z`. For T = 2**(j / 4), the table holds the sums over
the rows of the log normaliser and of the first three cumulants of gap / T. A block is evaluated
only at the temperatures that its own gaps span, since beyond them the cumulants vanish or follow a
series. So nothing depends on the scale of the logits, or on the order of the rows.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core.jax_arrays import row_sums

_PER_OCTAVE, _OCTAVES = 4, 110
TEMPERATURES = np.exp2(np.arange(-_OCTAVES, _OCTAVES, 1 / _PER_OCTAVE))
# A larger gap, as of a class filled in with the lowest float, counts as infinite.
LARGEST_GAP = 2.0**100
# At 2**-6 of a gap its class has vanished; at 2**7 times the largest, the series is exact to 1e-6.
_BELOW, _ABOVE = 6, 7

# Above this many classes, a histogram of each row's gaps is cheaper than an exponential for each
# gap and temperature. Its bins are the leading bits of a float, and hold a cubic's four moments.
FEW_CLASSES = 128
_DIRECT_NODES, _BINNED_NODES = 4 * _PER_OCTAVE, 32 * _PER_OCTAVE
_BIN_BITS, _MOMENTS = 4, 4
_BINS = (_BINNED_NODES // _PER_OCTAVE + _ABOVE) << _BIN_BITS


def tabulate(gaps: jax.Array, shares: jax.Array, smallest: float, largest: float) -> np.ndarray:
    """`[temperatures, 4]` for a block's gaps, of which those are the positive, finite extremes."""
    if not largest:
        smallest = largest = 1
    first = max(0, math.floor((math.log2(smallest) - _BELOW + _OCTAVES) * _PER_OCTAVE))
    last = max(0, math.ceil((math.log2(largest) + _ABOVE + _OCTAVES) * _PER_OCTAVE))
    if gaps.shape[1] <= FEW_CLASSES:
        window, size = _direct, _DIRECT_NODES
    else:
        window, size = functools.partial(_binned, _bin_series()), _BINNED_NODES  # type: ignore
    coldest = TEMPERATURES[first : last + 1 : size].astype(np.float32)
    found = np.concatenate([window(gaps, shares, temperature) for temperature in coldest])
    found = found[: last + 1 - first]

    table = np.zeros((len(TEMPERATURES), 4))
    table[:first, 0] = found[0, 0]
    table[first : last + 1] = found
    log_norm, mean, variance, third = table[last]
    ratio = TEMPERATURES[last] / TEMPERATURES[last + 1 :]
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


def minimise(table: np.ndarray, label_gap: float) -> tuple[float, float] | None:
    """The best temperature and its NLL, from a table of means. None if it is off the table."""
    from scipy import interpolate, optimize

    reached = TEMPERATURES * table[:, 1] >= label_gap
    above = int(reached.argmax())
    if not above or table[above - 1, 1] < 1e-25 or TEMPERATURES[above] > LARGEST_GAP / 2**_ABOVE:
        return None
    # The log of the expected gap over the labels' is nearly straight in log T. Two derivatives
    # at each end give a quintic.
    ends = np.log(TEMPERATURES[above - 1 : above + 1])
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


def _cumulants(shares: jax.Array, norm: jax.Array, *moments: jax.Array) -> jax.Array:
    mean, second, third = (moment / norm for moment in moments)
    variance = second - mean**2
    cumulants = jnp.log(norm), mean, variance, third - 3 * mean * variance - mean**3
    return jnp.stack([jnp.sum(shares * values, axis=0) for values in cumulants], axis=-1)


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
