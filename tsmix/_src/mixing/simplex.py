"""Mixing weights: symmetric Dirichlet draws."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core import arguments, validity
from tsmix._src.core.pytrees import STATIC, pytree


def sample_simplex(
    key: jax.Array, d: int, shape: int | Sequence[int] = (), *, alpha: jax.typing.ArrayLike = 1.0
) -> jax.Array:
    """Draws weights over `d + 1` points from Dirichlet(alpha, ..., alpha).

    Args:
      key: A random key.
      d: The dimension of the simplex. At 1, each weight follows Beta(alpha, alpha).
      shape: The shape of the batch of independent draws.
      alpha: The concentration; 1 is uniform. If it is not positive, a concrete value raises and
        a traced one gives NaN.

    Returns:
      Weights `[*shape, d + 1]` that sum to 1 over the last axis.

    Raises:
      ValueError: If `d` or a size is negative, or `alpha` is not positive and finite.
      TypeError: If `d` or a size is no Python integer.

    Example:
      >>> import jax, tsmix
      >>> weights = tsmix.sample_simplex(jax.random.key(0), 2, (4,))
      >>> weights.shape, round(float(weights.sum()), 4)
      ((4, 3), 4.0)
    """
    d = arguments.require_int("d", d, 0)
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    shape = tuple(arguments.require_int("shape", size, 0) for size in sizes)
    return _draw_weights(key, _as_concentration(alpha), (*shape, d + 1))


@pytree
@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options that `mixup`, `cutmix` and `neighbor_mixup` share. Only `alpha` is traced."""

    alpha: jax.Array | None
    d: int = dataclasses.field(metadata=STATIC)
    per_example: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, alpha: jax.typing.ArrayLike, d: int, per_example: bool) -> "Recipe":
        return cls(_as_concentration(alpha), arguments.require_int("d", d, 0), bool(per_example))

    def draw_weights(self, key: jax.Array, count: int) -> jax.Array:
        return _draw_weights(key, self.alpha, (count if self.per_example else 1, self.d + 1))


def _as_concentration(alpha: jax.typing.ArrayLike) -> jax.Array | None:
    """None stands for a known 1, which spares compiling the gamma sampler."""
    value = arguments.positive_scalar("alpha", alpha)
    return None if arguments.is_concrete(value) and value == 1 else value


@functools.partial(jax.jit, static_argnames="shape")
def _draw_weights(key: jax.Array, alpha: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    exponential_key, gamma_key = jax.random.split(key)
    exponentials = jax.random.exponential(exponential_key, shape, dtype) + jnp.finfo(dtype).tiny

    if alpha is None:
        return _normalised(exponentials)
    valid = validity.is_positive(alpha)
    concentration = jnp.where(valid, alpha, 1).astype(dtype)

    def uniform() -> jax.Array:
        return _normalised(_as_gammas(concentration, exponentials))

    def general() -> jax.Array:
        # Gamma(a) = Gamma(a + 1) exp(-E / a). In logs, and shifted, no small alpha underflows.
        log_gammas = jnp.log(jax.random.gamma(gamma_key, concentration + 1, shape, dtype))
        excess = exponentials - exponentials.min(-1, keepdims=True)
        return jax.nn.softmax(log_gammas - excess / concentration)

    return validity.poison(jax.lax.cond(concentration == 1, uniform, general), valid)


def _normalised(gammas: jax.Array) -> jax.Array:
    return gammas / gammas.sum(-1, keepdims=True)


@jax.custom_jvp
def _as_gammas(one: jax.Array, exponentials: jax.Array) -> jax.Array:
    """Exponentials are Gamma(1) draws. As such they move with the concentration."""
    return exponentials


@_as_gammas.defjvp
def _as_gammas_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return primals[1], tangents[0] * jax.lax.random_gamma_grad(*primals) + tangents[1]
