"""The processes that share one run, through `jax.distributed`. Only the first touches files."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_ERRORS = (FloatingPointError, OSError, ValueError, MemoryError, KeyboardInterrupt)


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
    size = -(-largest(team, len(text))[0] // 1024) * 1024  # few sizes, few compilations
    codes = np.frombuffer(text.ljust(size), np.uint8).astype(np.int32)
    return json.loads(bytes(from_leader(team, codes).tolist()))
