"""Newton's method with a line search, for many parameters and for few."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from tsmix._src.rowwise import varying_like

_MAX_STEPS, _MAX_CG_STEPS, _MAX_HALVINGS = 100, 100, 40
_BFGS_TOLERANCE = 4.0
_MAX_DENSE_STEP = 2.0  # the few parameters are logarithms

Loss = Callable[[Any], jax.Array]
Pair = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def minimise(objective: Loss, curvature: Callable[[Any], Any], start: Any) -> tuple[Any, jax.Array]:
    """A convex function's minimiser, and whether it converged.

    `curvature` gives the Hessian's diagonal, as a pytree like `start`. The minimiser is
    differentiated implicitly: the gradient stays zero as what `objective` closes over moves.
    """
    first, unravel = ravel_pytree(start)
    eps = float(jnp.finfo(first.dtype).eps)

    def loss(point: jax.Array) -> jax.Array:
        return objective(unravel(point))

    def diagonal(point: jax.Array) -> jax.Array:
        return ravel_pytree(curvature(unravel(point)))[0] + eps

    def propose(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        def hessian_times(vector: jax.Array) -> jax.Array:
            # `linearize` would keep several arrays as large as the logits.
            return jax.jvp(jax.grad(loss), (point,), (vector,))[1] + eps * vector

        gradient = jax.grad(loss)(point)
        return gradient, _conjugate_gradients(hessian_times, -gradient, diagonal(point))

    def solve(_: Any, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        point, converged = _descend(loss, propose, point)
        return point, converged.astype(point.dtype)  # `custom_root` wants a tangent for it

    def respond(hessian_times: Callable[[jax.Array], jax.Array], push: jax.Array) -> jax.Array:
        exactly = functools.partial(
            _conjugate_gradients, diagonal=diagonal(first), tolerance=eps**1.5
        )
        return jax.lax.custom_linear_solve(
            lambda v: hessian_times(v) + eps * v, push, exactly, symmetric=True
        )

    point, converged = jax.lax.custom_root(jax.grad(loss), first, solve, respond, has_aux=True)
    return unravel(point), converged > 0


def minimise_dense(loss: Loss, derivatives: Pair, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `minimise`, for a vector. `derivatives` gives the gradient, and a Hessian that is >= 0."""

    def propose(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradient, hessian = derivatives(point)
        ridge = jnp.finfo(point.dtype).eps * (1 + 16 * jnp.diag(hessian))
        direction = -jnp.linalg.solve(hessian + jnp.diag(ridge), gradient)
        return gradient, direction / jnp.maximum(1, jnp.abs(direction).max() / _MAX_DENSE_STEP)

    return _descend(loss, propose, start)


def minimise_bfgs(loss: Loss, start: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `minimise_dense`, for a loss that need not be convex. `scales` guesses 1 / curvature."""
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(state: tuple) -> tuple:
        point, value, gradient, inverse, step, _, steps = state
        reached, new_gradient = jax.value_and_grad(loss)(point + step)
        change = new_gradient - gradient
        bend = step @ change
        turn = jnp.eye(len(point), dtype=point.dtype) - jnp.outer(step, change) / bend
        updated = turn @ inverse @ turn.T + jnp.outer(step, step) / bend
        # Where the loss bends downwards, longer steps are safe.
        inverse = jnp.where(bend > 0, updated, jnp.where(bend < 0, 1.5 * inverse, inverse))
        better = (steps == 0) | (reached <= value + 8 * eps * jnp.abs(value))
        point, value, gradient = (
            jnp.where(better, new, old)
            for new, old in ((point + step, point), (reached, value), (new_gradient, gradient))
        )
        direction = -inverse @ gradient
        reach = jnp.where(better, _MAX_DENSE_STEP, jnp.abs(step).max() / 2)
        step = direction / jnp.maximum(1, jnp.abs(direction).max() / reach)
        return point, value, gradient, inverse, step, -(gradient @ direction), steps + 1

    zero = jnp.zeros_like(start)
    point, *_, left, _ = jax.lax.while_loop(
        lambda state: (state[5] > _BFGS_TOLERANCE * eps) & (state[6] < _MAX_STEPS),
        advance,
        varying_like(scales, (start, zero[0], zero, jnp.diag(scales), zero, zero[0] + 1, 0)),
    )
    return point, left <= eps**0.75


def _descend(loss: Loss, propose: Pair, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`propose` gives the gradient and a direction."""
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(state: tuple) -> tuple:
        point, value, _, _, steps = state
        gradient, direction = propose(point)
        decrement = -jnp.sum(gradient * direction)  # twice the gain that is left

        def too_long(trial: tuple) -> jax.Array:
            size, reached = trial
            enough = reached <= value - 1e-4 * size * decrement + 8 * eps * jnp.abs(value)
            return ~enough & (size > 2.0**-_MAX_HALVINGS)

        def halve(trial: tuple) -> tuple:
            return trial[0] / 2, loss(point + trial[0] / 2 * direction)

        # From a failed step of 2, so that the loss is compiled here only once.
        failed = varying_like(decrement, (jnp.full_like(value, 2), jnp.full_like(value, jnp.nan)))
        size, reached = jax.lax.while_loop(too_long, halve, failed)
        stuck = ~(size > 2.0**-_MAX_HALVINGS) | jnp.isnan(reached)
        point = jnp.where(stuck, point, point + size * direction)
        return point, reached, decrement <= eps, stuck, steps + 1

    value = loss(start)
    point, _, converged, _, _ = jax.lax.while_loop(
        lambda state: ~state[2] & ~state[3] & (state[4] < _MAX_STEPS) & ~jnp.isnan(state[1]),
        advance,
        varying_like(value, (start, value, jnp.array(False), jnp.array(False), jnp.int32(0))),
    )
    return point, converged


def _conjugate_gradients(
    matrix_times: Callable[[jax.Array], jax.Array],
    target: jax.Array,
    diagonal: jax.Array,
    tolerance: float = 1e-4,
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
        lambda state: (state[3] > tolerance * size) & (state[4] < _MAX_CG_STEPS),
        advance,
        varying_like(size, (jnp.zeros_like(target), target, target / diagonal, size, jnp.int32(0))),
    )[0]
