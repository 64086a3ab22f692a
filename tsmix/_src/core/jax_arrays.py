"""`xp` for JAX. `numpy_arrays.py` says what each operation does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src import rowwise
from tsmix._src.core.arrays import Array, Arrays


class JaxArrays(Arrays):
    stop_gradient: Any = staticmethod(jax.lax.stop_gradient)
    log_softmax: Any = staticmethod(jax.nn.log_softmax)
    softmax: Any = staticmethod(jax.nn.softmax)
    logaddexp: Any = staticmethod(jnp.logaddexp)
    # A GPU's default precision keeps 10 bits, and a TPU's 7.
    matmul = staticmethod(functools.partial(jnp.matmul, precision="highest"))
    take_along_axis = staticmethod(functools.partial(jnp.take_along_axis, mode="clip"))
    cond = staticmethod(jax.lax.cond)
    top_k = staticmethod(jax.lax.top_k)
    solve = staticmethod(jnp.linalg.solve)
    map_rows = staticmethod(rowwise.map_rows)
    sum_rows = staticmethod(rowwise.sum_rows)
    sum_blocks = staticmethod(rowwise.sum_blocks)
    row_sums = staticmethod(rowwise.row_sums)
    row_maxima = staticmethod(rowwise.row_maxima)

    def nan_unless(self, valid: Array, values: Array) -> Array:
        factor = jnp.where(valid, 1, jnp.nan).astype(values.dtype)
        factor = factor.reshape(factor.shape + (1,) * (values.ndim - factor.ndim))
        return values * factor + (factor - 1)  # XLA turns a product with a one-hot 0 into plain 0

    def constant(self, values: Any, like: Array) -> Array:
        return jnp.asarray(values, like.dtype)

    def positions(self, count: int, like: Array) -> Array:
        return jnp.arange(count, dtype=jnp.int32)

    def as_index(self, values: Array) -> Array:
        return values.astype(jnp.int32)

    def temper(self, logits: Array, temperature: Array) -> Array:
        """Keeps infinite and NaN entries, as in masked rows, out of the temperature's gradient."""
        fixed = jax.lax.stop_gradient(temperature)
        quotient = logits / fixed
        finite = jnp.isfinite(quotient)
        # Dividing first keeps the derivative of an entry near the float minimum from overflowing.
        ratio = jnp.exp(jnp.log(fixed) - jnp.log(temperature))
        return jnp.where(finite, jnp.where(finite, quotient, 0) * ratio, quotient)

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        return target.at[rows].add(values)

    def row_sum(self, values: Array) -> Array:
        return rowwise.row_sums(values)[0][..., None]

    def loop(self, count: int, step: Callable[[Any, Array], Array], state: Array) -> Array:
        return jax.lax.scan(lambda x, i: (step(i, x), None), state, np.arange(count, dtype="i4"))[0]

    def while_loop(self, going: Callable, step: Callable, state: Any, like: Array) -> Any:
        return jax.lax.while_loop(going, step, _varying_like(like, state))

    def scan(self, step: Callable, state: Any, count: int, like: Array) -> tuple[Any, Any]:
        return jax.lax.scan(step, _varying_like(like, state), jnp.arange(count, dtype=jnp.int32))

    def map(self, function: Callable, count: int) -> Any:
        return jax.lax.map(function, jnp.arange(count, dtype=jnp.int32))

    def with_derivative(self, function: Callable, rule: Callable) -> Callable:
        differentiable = jax.custom_jvp(function)
        differentiable.defjvp(rule)
        return differentiable

    def root(self, equation: Callable, search: Callable, solve: Callable, start: Array) -> Any:
        def found(_: Any, start: Array) -> tuple[Array, Array]:
            point, flag = search(start)
            return point, flag.astype(point.dtype)  # `custom_root` wants a tangent for it

        def respond(matrix_times: Callable, push: Array) -> Array:
            return jax.lax.custom_linear_solve(matrix_times, push, solve, symmetric=True)

        point, flag = jax.lax.custom_root(equation, start, found, respond, has_aux=True)
        return point, flag > 0

    def row_dot(self, first: Array, second: Array) -> Array:
        return rowwise.row_sums(first * second)[0]

    def column_dot(self, first: Array, second: Array) -> Array:
        return jnp.sum(first * second, axis=0)

    def pick(self, matrix: Array, columns: Array) -> Array:
        return self.take_along_axis(matrix, columns.astype(jnp.int32)[..., None], axis=-1)[..., 0]

    def one_hot(self, labels: Array, size: int, dtype: Any) -> Array:
        return jax.nn.one_hot(labels.astype(jnp.int32), size, dtype=dtype)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        return jnp.zeros_like(values, shape=size).at[segments].add(values)

    def bucket_sums(self, buckets: Array, columns: list[Array], size: int, bound: Array) -> list:
        return list(rowwise.bucket_sums(buckets, jnp.stack(columns, axis=1), size, bound).T)

    def sort_by(self, keys: Array, *others: Array) -> tuple[Array, ...]:
        return tuple(jax.lax.sort((keys, *others), num_keys=1))

    def searchsorted(self, ordered: Array, values: Array) -> Array:
        if jax.export.is_symbolic_dim(ordered.size):  # which JAX's own refuses
            return (ordered[None] < values[:, None]).sum(1)
        unrolled = len(ordered) < 256
        return jnp.searchsorted(ordered, values, method="scan_unrolled" if unrolled else "scan")

    def distinct(self, keys: Array, most: int) -> tuple[Array, Array]:
        whole = _as_integers(jax.lax.stop_gradient(keys))
        ordered = jax.lax.sort(whole, is_stable=False)
        ranks = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0, dtype=jnp.int32)
        places = ranks[jnp.searchsorted(ordered, whole)]
        return jnp.full_like(keys, keys.max(), shape=most).at[places].set(keys), places

    def where_true(self, flags: Array, most: int) -> Array:
        reached = jnp.cumsum(flags, dtype=jnp.int32)
        wanted = jnp.minimum(jnp.arange(1, most + 1, dtype=jnp.int32), reached[-1])
        return jnp.searchsorted(reached, wanted)

    def isotonic(self, means: Array, weights: Array) -> Array:
        """Pools adjacent violators, in linear time."""
        count, kept = len(means), jnp.sum(weights > 0, dtype=jnp.int32)
        singles = jnp.stack([means * weights, weights], axis=1)

        def advance(state: tuple) -> tuple:
            pools, ends, height, current, consumed = state
            pools, ends = pools.at[height].set(current), ends.at[height].set(consumed)
            below = pools[jnp.maximum(height - 1, 0)]
            violates = (height > 0) & (below[0] / below[1] >= current[0] / current[1])
            following = singles[jnp.minimum(consumed + 1, count - 1)]
            step = jnp.where(violates, 0, 1).astype(jnp.int32)
            current = jnp.where(violates, below + current, following)
            return pools, ends, height + 2 * step - 1, current, consumed + step

        zero, places = jnp.int32(0), jnp.arange(count, dtype=jnp.int32)
        start = jnp.zeros_like(singles), places, zero, singles[0], zero
        pools, ends, height, _, _ = self.while_loop(lambda x: x[4] < kept, advance, start, singles)
        own = jnp.searchsorted(jnp.where(places < height - 1, ends, count), places)
        return pools[own, 0] / pools[own, 1]


def _varying_like(reference: Array, tree: Any) -> Any:
    """A loop's first state. Inside `shard_map` it must already vary as the data does."""
    return jax.tree.map(
        lambda leaf: leaf + jnp.zeros_like(reference, jnp.result_type(leaf), shape=()), tree
    )


def _as_integers(values: Array) -> Array:
    """In the same order, with -0 as 0. XLA's CPU sorts lone integers six times as fast."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    integer = jnp.iinfo(f"int{8 * values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(values, integer.dtype)
    return jnp.where(bits < 0, -(bits & integer.max), bits)


JAX = JaxArrays(jnp)
