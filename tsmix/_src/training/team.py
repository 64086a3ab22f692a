"""The processes that share one run, through `jax.distributed`. Only the first touches files."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_ERRORS = (FloatingPointError, OSError, ValueError, KeyboardInterrupt)


@dataclasses.dataclass(frozen=True)
class Team:
    """Every process must make the same calls in the same order. Alone, they cost nothing."""

    alone: bool

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Team":
        processes = {device.process_index for device in devices}
        if processes != {jax.process_index()} and len(processes) != jax.process_count():
            raise ValueError("devices must be this process's own, or include some of every process")
        return cls(len(processes) == 1)

    @property
    def leads(self) -> bool:
        return self.alone or jax.process_index() == 0

    def decide(self, function: Callable[[], Any]) -> Any:
        """Runs `function` on the leader. All get its JSON result, or all raise its error."""
        if self.alone:
            return function()
        outcome: dict[str, Any] = {}
        if self.leads:
            try:
                outcome = {"result": function()}
            except _ERRORS as error:
                kind = [isinstance(error, kind) for kind in _ERRORS].index(True)
                self._announce({"error": kind, "message": str(error)})
                raise
        outcome = self._announce(outcome)
        if "error" in outcome:
            raise _ERRORS[outcome["error"]](outcome["message"])
        return outcome["result"]

    def share(self, arrays: Any) -> Any:
        """The leader's arrays."""
        if self.alone:
            return arrays
        return multihost_utils.broadcast_one_to_all(jax.device_get(arrays))

    def largest(self, *values: int) -> list[int]:
        if self.alone:
            return list(values)
        return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()

    def _announce(self, message: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(message).encode()
        size = -(-self.largest(len(text))[0] // 1024) * 1024  # few sizes, few compilations
        codes = np.frombuffer(text.ljust(size), np.uint8).astype(np.int32)
        return json.loads(bytes(self.share(codes).tolist()))
