"""Data parallelism, over devices and over processes.

Every device gets the whole batch, and works on its own share of the rows. Of several processes,
only the first touches files.
"""

import ctypes
import dataclasses
import functools
import json
import math
import platform
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

AXIS = "tsmix_devices"
_ERRORS = (FloatingPointError, OSError, ValueError, MemoryError, KeyboardInterrupt)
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
    has_compiled = False

    def on_each_device(first: Any, rest: tuple, _: jax.Array) -> Any:
        nonlocal has_compiled
        has_compiled = True
        return function(first, *rest)

    mapped = jax.pmap(
        on_each_device,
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

    def call(first: Any, *rest: Any) -> Any:
        nonlocal has_compiled
        results = mapped(replicate(first, devices), jax.tree.map(moved, rest), indices)
        if has_compiled and platform.libc_ver()[0] == "glibc":
            # It keeps what the compiler freed, 0.4 GB for ResNeXt-50, beside a step's work space.
            ctypes.CDLL(None).malloc_trim(0)
        has_compiled = False
        return results

    return call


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
        size = math.ceil(self.count / self.num_devices)
        return jax.lax.axis_index(AXIS) * size + jnp.arange(size)


class Team:
    """The processes that own `devices`, of which the first reads and writes files for all.

    Every process must make the same calls in the same order. In one process they cost nothing.

    Args:
      devices: This process's own devices, or some of every process, such as `jax.devices()`.

    Attributes:
      leads: Whether this process is the one that acts for all.

    Raises:
      ValueError: If `devices` belong to other processes, but not to all of them.

    Example:
      >>> import jax, tsmix
      >>> team = tsmix.training.Team(jax.devices())
      >>> team.leads, team.decide(lambda: {"epochs": 3})
      (True, {'epochs': 3})
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        processes = {device.process_index for device in devices}
        if processes != {jax.process_index()} and len(processes) != jax.process_count():
            raise ValueError("devices must be this process's own, or include some of every process")
        self._alone = len(processes) == 1
        self.leads = self._alone or jax.process_index() == 0

    def decide(self, function: Callable[[], Any]) -> Any:
        """Runs `function` in the leading process alone, while the others wait.

        Args:
          function: Takes nothing, and returns what JSON can hold.

        Returns:
          Its result, in every process.

        Raises:
          Exception: Its `OSError`, `ValueError`, `FloatingPointError`, `MemoryError` or
            `KeyboardInterrupt`, in every process. Any other error is the leader's alone.
        """
        if self._alone:
            return function()
        outcome: dict[str, Any] = {}
        if self.leads:
            try:
                outcome = {"result": function()}
            except _ERRORS as error:
                kind = [isinstance(error, kind) for kind in _ERRORS].index(True)
                _announce(self, {"error": kind, "message": str(error)})
                raise
        outcome = _announce(self, outcome)
        if "error" in outcome:
            raise _ERRORS[outcome["error"]](outcome["message"])
        return outcome["result"]


def is_alone(team: Team) -> bool:
    return team._alone


def from_leader(team: Team, arrays: Any) -> Any:
    return arrays if team._alone else multihost_utils.broadcast_one_to_all(jax.device_get(arrays))


def largest(team: Team, *values: int) -> list[int]:
    if team._alone:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def _announce(team: Team, message: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(message).encode()
    size = 1024 * math.ceil(largest(team, len(text))[0] / 1024)  # few sizes, few compilations
    codes = np.frombuffer(text.ljust(size), np.uint8).astype(np.int32)
    return json.loads(bytes(from_leader(team, codes).tolist()))
