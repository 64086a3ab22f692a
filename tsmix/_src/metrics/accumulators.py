"""Running sums in two words each, since 32 bits run out on a long stream."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The low word leaves room for a psum over 2,048 devices.
_LOW_BITS = 20


class Count(NamedTuple):
    """An exact count, `high * 2**20 + low`."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def of(cls, count: jax.Array) -> "Count":
        return cls(count >> _LOW_BITS, count & (2**_LOW_BITS - 1))

    def plus(self, other: "Count") -> "Count":
        first, second = Count.of(self.low), Count.of(other.low)
        carry, low = Count.of(first.low + second.low)
        return Count(self.high + other.high + first.high + second.high + carry, low)

    def value(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        return self.high.astype(dtype) * 2**_LOW_BITS + self.low.astype(dtype)

    def exact(self) -> np.ndarray:
        return (np.asarray(self.high, np.int64) << _LOW_BITS) + np.asarray(self.low)


class Total(NamedTuple):
    """A sum, `high + low`, where `low` keeps what rounding took from `high`."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def of(cls, value: jax.Array) -> "Total":
        return cls(value, jnp.zeros_like(value))

    def plus(self, other: "Total") -> "Total":
        high, lost = _two_sum(self.high, other.high.astype(self.high.dtype))
        return Total(*_two_sum(high, lost + self.low + other.low.astype(self.low.dtype)))

    def value(self) -> jax.Array:
        return self.high + self.low


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error (Knuth)."""
    # The barrier keeps XLA from cancelling (a + b) - a when `a` is a constant.
    total = jax.lax.optimization_barrier(a + b)
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    return total, jnp.where(jnp.isfinite(total), error, 0)
