"""The compiled fit and apply of any method: one program each for a method and a shape."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src import temperature_solver
from tsmix._src.calibrators.arrays import Array, Arrays
from tsmix._src.calibrators.record import Fit, Method, Params, Settings
from tsmix._src.checks import arguments, validity
from tsmix._src.checks.examples import Examples
from tsmix._src.checks.validity import first_status
from tsmix._src.rowwise import row_sums
from tsmix._src.sharding import kernel
from tsmix._src.status import FitStatus
from tsmix._src.temperature import divide_logits

jax.tree_util.register_dataclass(Settings)  # here, since records load no JAX


@kernel(like=lambda examples: examples.scores)
def weighted_rows(examples: Examples) -> Examples:
    """Apart from the fits, so that one compiled fit serves any mask, weights and narrow dtype."""
    rows = examples.rows()
    return dataclasses.replace(rows, scores=arguments.widen(rows.scores))


@kernel()
def are_valid(rows: Examples, settings: Settings) -> jax.Array:
    strength = settings.regularization
    allowed = (strength == 0) | validity.is_positive(strength)
    return allowed & temperature_solver.survey_rows(rows).valid


@kernel(static_argnums=0)
def fit(method: Method, rows: Examples, settings: Settings) -> Fit:
    valid = are_valid(rows, settings)
    with jax.default_matmul_precision("highest"):  # a GPU's default keeps 10 bits, a TPU's 7
        params, status = method.fit(rows, settings)
    for value in params.values():
        valid &= ~jnp.isnan(value).any()
    status = first_status((~valid, FitStatus.INVALID), default=status)
    return validity.poison(params, status != FitStatus.INVALID), status


@kernel(like=lambda method, params, logits: logits, static_argnums=0)
def apply(method: Method, params: Params, logits: jax.Array) -> jax.Array:
    logits = arguments.widen(logits)
    params = {
        name: value.astype(logits.dtype) if arguments.is_floating(value) else value
        for name, value in params.items()
    }
    rows = logits.reshape(-1, logits.shape[-1])
    return Arrays.calibrate(JAX, method, params, rows).reshape(logits.shape)


class _JaxArrays(Arrays):
    calibrate = staticmethod(apply)
    stop_gradient: Any = staticmethod(jax.lax.stop_gradient)
    temper = staticmethod(divide_logits)
    log_softmax: Any = staticmethod(jax.nn.log_softmax)
    logaddexp: Any = staticmethod(jnp.logaddexp)
    matmul = staticmethod(functools.partial(jnp.matmul, precision="highest"))

    def nan_unless(self, valid: Array, values: Array) -> Array:
        return validity.poison(values, valid)

    def constant(self, values: list[float], like: Array) -> Array:
        return jnp.asarray(values, like.dtype)

    def positions(self, count: int, like: Array) -> Array:
        return jnp.arange(count, dtype=jnp.int32)

    def as_index(self, values: Array) -> Array:
        return values.astype(jnp.int32)

    def loop(self, count: int, step: Callable[[Any, Array], Array], state: Array) -> Array:
        return jax.lax.scan(lambda x, i: (step(i, x), None), state, np.arange(count, dtype="i4"))[0]

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        return target.at[rows].add(values)

    def row_sum(self, values: Array) -> Array:
        return row_sums(values)[0][..., None]


JAX = _JaxArrays(jnp)
