"""Where a step's time goes, and how near it comes to the machine's matrix-product rate."""

import collections
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from experiments._speed.timing import race

# By the names that XLA gives its CPU kernels; the first match counts.
_KINDS = {
    "products and sums": r"dot|ynn|xnn|reduce",
    "copies": r"^(copy|transpose|bitcast|concatenate|pad|slice)",
    "elementwise": r"",
}


def matrix_rate(repeats: int) -> float:
    """The FLOP/s of a large float32 product in XLA."""
    side, product = 3072, jax.jit(jnp.matmul)
    matrix = jnp.ones((side, side))
    timing = race("a matrix product", {"XLA": lambda: product(matrix, matrix)}, repeats)["XLA"]
    return 2 * side**3 / timing.seconds


def product_flops(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            length = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * length * equation.outvars[0].aval.size
        total += sum(map(product_flops, jax.extend.core.jaxprs_in_params(equation.params)))
    return total


def time_by_kind(step: Callable[[], Any]) -> dict[str, float]:
    """Each kind of kernel's share of one profiled step."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [event for plane in profile.planes for line in plane.lines for event in line.events]
    starts = {event.name: event.start_ns for event in events if "hlo_op" in dict(event.stats)}
    totals: dict[str, float] = collections.defaultdict(float)
    for event in events:  # a kernel ends on whichever thread finishes it
        name = event.name.removeprefix("end: ")
        if name != event.name and name in starts:
            kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))
            totals[kind] += event.start_ns - starts[name]
    return {kind: totals[kind] / (sum(totals.values()) or math.nan) for kind in _KINDS}
