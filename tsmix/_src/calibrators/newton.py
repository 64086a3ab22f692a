"""Minimises a smooth convex function of a pytree, by Newton steps from conjugate gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from tsmix._src.rowwise import varying_like

_MAX_STEPS, _MAX_CG_STEPS, _MAX_HALVINGS = 100, 100, 40


def minimise(
    objective: Callable[[Any], jax.Array], curvature: Callable[[Any], Any], start: Any
) -> tuple[Any, jax.Array]:
    """The minimiser, and whether it converged. `curvature` gives the Hessian's diagonal."""
    first, unravel = ravel_pytree(start)
    eps = float(jnp.finfo(first.dtype).eps)

    def loss(point: jax.Array) -> jax.Array:
        return objective(unravel(point))

    def advance(state: tuple) -> tuple:
        point, value, _, _, steps = state
        gradient, hessian_times = jax.linearize(jax.grad(loss), point)
        diagonal = ravel_pytree(curvature(unravel(point)))[0] + eps
        direction = _conjugate_gradients(lambda v: hessian_times(v) + eps * v, -gradient, diagonal)
        decrement = -jnp.sum(gradient * direction)  # twice the gain that is left

        def too_long(trial: tuple) -> jax.Array:
            size, reached = trial
            enough = reached <= value - 1e-4 * size * decrement + 8 * eps * jnp.abs(value)
            return ~enough & (size > 2.0**-_MAX_HALVINGS)

        def halve(trial: tuple) -> tuple:
            return trial[0] / 2, loss(point + trial[0] / 2 * direction)

        size, reached = jax.lax.while_loop(
            too_long, halve, (jnp.ones_like(value), loss(point + direction))
        )
        stuck = ~(size > 2.0**-_MAX_HALVINGS) | jnp.isnan(reached)
        point = jnp.where(stuck, point, point + size * direction)
        return point, reached, decrement <= eps, stuck, steps + 1

    value = loss(first)
    point, _, converged, _, _ = jax.lax.while_loop(
        lambda state: ~state[2] & ~state[3] & (state[4] < _MAX_STEPS),
        advance,
        varying_like(value, (first, value, jnp.array(False), jnp.array(False), jnp.int32(0))),
    )
    return unravel(point), converged


def _conjugate_gradients(
    matrix_times: Callable[[jax.Array], jax.Array], target: jax.Array, diagonal: jax.Array
) -> jax.Array:
    """Stops by the preconditioned residual, which does not depend on the parameters' units."""
    size = jnp.sum(target**2 / diagonal)

    def advance(state: tuple) -> tuple:
        solution, residual, direction, size, steps = state
        product = matrix_times(direction)
        bend = jnp.sum(direction * product)
        length = jnp.where(bend > 0, size / bend, 0)
        residual = residual - length * product
        new_size = jnp.where(bend > 0, jnp.sum(residual**2 / diagonal), 0)
        turned = residual / diagonal + new_size / size * direction
        return solution + length * direction, residual, turned, new_size, steps + 1

    return jax.lax.while_loop(
        lambda state: (state[3] > 1e-4 * size) & (state[4] < _MAX_CG_STEPS),
        advance,
        varying_like(size, (jnp.zeros_like(target), target, target / diagonal, size, jnp.int32(0))),
    )[0]
