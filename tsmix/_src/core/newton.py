"""Newton's method over `xp`. Each fit gives its own loss, gradient and curvature in closed form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import arrays_of

# A point's loss, and a function that gives its gradient and the step from it, if it is accepted.
Expand = Callable[[Array], tuple[Array, Callable[[], tuple[Array, Array]]]]

# From a fit to nearly the same rows, one step nearly always gains less than this share of the loss.
NEARBY = 5e-3
_MAX_PASSES, _MAX_CG_STEPS, _SHORTEST = 150, 100, 2.0**-30
_MAX_DENSE_STEP = 2.0  # the few parameters are logarithms


class Minimum(NamedTuple):
    point: Array
    converged: Array
    loss: Array


class _Descent(NamedTuple):
    point: Array
    loss: Array
    step: Array
    gain: Array  # twice what the whole step promises
    length: Array  # the share of the step to try
    passes: Array


def exact(dtype: Any) -> Array:
    """The tolerance at which the last step leaves nothing but rounding."""
    return np.finfo(dtype).eps ** 0.5 / 32


def minimise(expand: Expand, start: Array, tolerance: Array = None) -> Minimum:
    """Damped Newton steps from `start`.

    A step that promises less than `tolerance` times the loss is the last, and is taken unchecked.
    """
    xp, eps = arrays_of(start), float(np.finfo(start.dtype).eps)
    tolerance = exact(start.dtype) if tolerance is None else tolerance

    def is_near(state: _Descent) -> Array:
        return (state.passes > 0) & (state.gain <= tolerance * state.loss + eps / 8)

    def going(state: _Descent) -> Array:
        can_move = (state.length > _SHORTEST) & (state.passes < _MAX_PASSES)
        return ~is_near(state) & can_move & ~xp.isnan(state.gain)

    def advance(state: _Descent) -> _Descent:
        trial, passes = state.point + state.length * state.step, state.passes + 1
        loss, propose = expand(trial)

        def accept() -> _Descent:
            gradient, step = propose()
            gain = -(gradient * step).sum()
            return _Descent(trial, loss, step, gain, xp.ones_like(state.length), passes)

        def halve() -> _Descent:
            return state._replace(length=state.length / 2, passes=passes)

        enough = loss <= state.loss * (1 + 8 * eps) - 1e-4 * state.length * state.gain
        return xp.usually(enough | (state.passes == 0), accept, halve)

    one = xp.ones((), start.dtype)
    first = _Descent(start, one, xp.zeros_like(start), one, one, np.int32(0))
    last = xp.while_loop(going, advance, first, like=start)
    point = xp.where(is_near(last), last.point + last.step, last.point)
    return Minimum(point, is_near(last), last.loss)


def dense_step(gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """What an `Expand` proposes, for few parameters. The Hessian has no negative eigenvalue."""
    xp, eps = arrays_of(gradient), float(np.finfo(gradient.dtype).eps)
    step = -xp.solve(hessian + xp.diag(eps * (4 + 16 * hessian.diagonal())), gradient)
    return gradient, step / xp.maximum(1, abs(step).max() / _MAX_DENSE_STEP)


def conjugate_gradients(
    matrix_times: Callable[[Array], Array],
    target: Array,
    precondition: Callable[[Array], Array],
    tolerance: float,
) -> Array:
    """Stops by the preconditioned residual, which does not depend on the parameters' units."""
    xp, first = arrays_of(target), precondition(target)
    first_size = (target * first).sum()

    def advance(state: tuple) -> tuple:
        solution, residual, direction, size, steps = state
        product = matrix_times(direction)
        bend = (direction * product).sum()
        length = xp.where(bend > 0, size / bend, 0)
        residual = residual - length * product
        improved = precondition(residual)
        new_size = xp.where(bend > 0, (residual * improved).sum(), 0)
        turned = improved + new_size / size * direction
        return solution + length * direction, residual, turned, new_size, steps + 1

    return xp.while_loop(
        lambda state: (state[3] > tolerance * first_size) & (state[4] < _MAX_CG_STEPS),
        advance,
        (xp.zeros_like(target), target, first, first_size, np.int32(0)),
        like=first_size,
    )[0]
