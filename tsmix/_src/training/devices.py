"""Data parallelism. Every device gets the whole batch, and works on its own share of the rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

AXIS = "tsmix_devices"
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def as_devices(devices: Sequence[jax.Device] | None) -> tuple[jax.Device, ...]:
    chosen = tuple(jax.local_devices() if devices is None else devices)
    if not chosen:
        raise ValueError("devices is empty; leave it out to use every local device")
    return chosen


def replicated_map(
    function: Callable[..., Any], devices: tuple[jax.Device, ...], *, donate_first: bool = False
) -> Callable[..., Any]:
    """Runs `function` on every device with the same arguments. The results must agree."""
    mapped = jax.pmap(
        lambda first, rest, _: function(first, *rest),
        axis_name=AXIS,
        in_axes=(None, None, 0),
        out_axes=None,
        devices=devices,
        donate_argnums=(0,) if donate_first else (),
    )
    indices = np.arange(len(_local(devices)), dtype=np.int32)

    def moved(leaf: Any) -> Any:
        on_a_mesh = isinstance(getattr(leaf, "sharding", None), jax.sharding.NamedSharding)
        return replicate(leaf, devices) if on_a_mesh else leaf

    return lambda first, *rest: mapped(
        replicate(first, devices), jax.tree.map(moved, rest), indices
    )


def outside_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`pmap` brings its own mesh, so this leaves the caller's, and puts the results back on it."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if jax.sharding.get_abstract_mesh().empty:
            return function(*args, **kwargs)
        with jax.set_mesh(None):
            results = function(*args, **kwargs)
        everywhere = jax.sharding.PartitionSpec()
        return jax.tree.map(
            lambda x: jax.device_put(x, everywhere) if isinstance(x, jax.Array) else x, results
        )

    return call


def replicate(tree: Any, devices: tuple[jax.Device, ...]) -> Any:
    """Places arrays as `replicated_map` returns them; otherwise a first call compiles apart."""
    mesh = jax.sharding.Mesh(np.array(_local(devices)), (AXIS,))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    if all(getattr(leaf, "sharding", None) == sharding for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.device_put(tree, sharding)


def _local(devices: tuple[jax.Device, ...]) -> list[jax.Device]:
    return [device for device in devices if device.process_index == jax.process_index()]


@dataclasses.dataclass(frozen=True)
class Share:
    """One device's part of a batch of `count` rows, inside `replicated_map`."""

    count: int
    num_devices: int

    @property
    def axis_name(self) -> str | None:
        return AXIS if self.num_devices > 1 else None

    @property
    def mask(self) -> jax.Array | None:
        """Which of this device's rows are not padding; None if the batch divides evenly."""
        return self._positions() < self.count if self.count % self.num_devices else None

    def take(self, batch: Any) -> Any:
        """This device's rows. Padding repeats real rows, so that no model chokes on it."""
        if self.num_devices == 1:
            return batch
        return jax.tree.map(lambda leaf: leaf[self._positions() % self.count], batch)

    def gather(self, rows: jax.Array) -> jax.Array:
        """Every device's rows, without the padding."""
        if self.num_devices == 1:
            return rows
        return jax.lax.all_gather(rows, AXIS, tiled=True)[: self.count]

    def total(self, tree: Any) -> Any:
        return tree if self.num_devices == 1 else jax.lax.psum(tree, AXIS)

    def average(self, tree: Any) -> Any:
        """The mean of floating leaves over the devices. Counters agree already."""
        if self.num_devices == 1:
            return tree
        return jax.tree.map(
            lambda x: jax.lax.pmean(x, AXIS) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
        )

    def _positions(self) -> jax.Array:
        size = -(-self.count // self.num_devices)
        return jax.lax.axis_index(AXIS) * size + jnp.arange(size)
