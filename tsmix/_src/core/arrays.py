"""The `xp` that formulas are written against, so that each is written once.

It is an array library's namespace, as the array API standard has it, and the few operations that
the standard lacks. Those that a calibrator's `apply` needs are written here in the standard's
terms. A library that has a faster or a safer one of its own puts that in a subclass.

Fits and metrics run on NumPy and JAX alone. `numpy_arrays.py` and `jax_arrays.py` add the loops and
the sums that they need.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any
Params: TypeAlias = dict[str, Array]

# Up to this many columns a row is too short for vector kernels, in NumPy and in XLA alike.
FEW_COLUMNS = 32


class Arrays:
    is_graph = False  # whether each operation becomes a node of a stored graph

    def __init__(self, namespace: Any) -> None:
        self.namespace = namespace

    def __getattr__(self, name: str) -> Any:
        return getattr(self.namespace, name)

    def nan_unless(self, valid: Array, values: Array) -> Array:
        """By a product, so that gradients are NaN too."""
        ones = self.ones_like(valid, dtype=values.dtype)
        return values * self.where(valid, ones, math.nan)

    def where_any(self, holds: Array, make: Callable[[], Any], otherwise: Array) -> Array:
        """`where`, for values that are costly to make and seldom needed."""
        return self.where(holds, make(), otherwise)

    def between(self, values: Array, low: Array, high: Array) -> Array:
        """`clip`, for bounds that are arrays of no axes."""
        return self.minimum(high, self.maximum(low, values))

    def constant(self, values: Any, like: Array) -> Array:
        return self.asarray(values, dtype=like.dtype, device=like.device)

    def positions(self, count: int, like: Array) -> Array:
        return self.arange(count, device=like.device)

    def as_index(self, values: Array) -> Array:
        return self.astype(values, self.int64)

    def stop_gradient(self, values: Array) -> Array:
        return values

    def temper(self, logits: Array, temperature: Array) -> Array:
        return logits / temperature

    def loop(self, count: int, step: Callable[[Any, Array], Array], state: Array) -> Array:
        for index in range(count):
            state = step(index, state)
        return state

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        """Adds `values[i]` to `target[rows[i]]`, where `rows` may repeat. It may reuse `target`."""
        hits = self.positions(target.shape[0], rows)[:, None] == self.as_index(rows)[None, :]
        return target + self.matmul(self.astype(hits, values.dtype), values)

    def row_sum(self, values: Array) -> Array:
        return self.sum(values, axis=-1, keepdims=True)

    def below_top(self, logits: Array) -> Array:
        return logits - self.stop_gradient(self.max(logits, axis=-1, keepdims=True))

    def masked(self, logits: Array, gap: Array) -> Array:
        """With `-inf` for those that lie `gap` or more below their row's top."""
        return self.where(self.below_top(logits) <= -gap, -math.inf, logits)

    def log_softmax(self, logits: Array) -> Array:
        gaps = self.below_top(logits)
        return gaps - self.log(self.row_sum(self.exp(gaps)))

    def softmax(self, logits: Array) -> Array:
        masses = self.exp(self.below_top(logits))
        return masses * (1 / self.row_sum(masses))

    def mean_of_members(self, members: Array) -> Array:
        """The logits of the mean probabilities of `[..., M, K]` logits."""
        count = int(members.shape[-2])
        each = [self.log_softmax(members[..., index, :]) for index in range(count)]
        return self.log_sum_exp(each) - math.log(count)

    def logaddexp(self, first: Array, second: Array) -> Array:
        """ONNX's own underflows, and PyTorch's has a NaN gradient where both are `-inf`."""
        return self.log_sum_exp([first, second])

    def log_sum_exp(self, terms: list[Array]) -> Array:
        top = self.stop_gradient(functools.reduce(self.maximum, terms))
        empty = top == -math.inf
        shift = self.where_any(empty, lambda: 0.0, top)
        total = functools.reduce(operator.add, [self.exp(term - shift) for term in terms])
        return top + self.log(self.where_any(empty, lambda: 1.0, total))
