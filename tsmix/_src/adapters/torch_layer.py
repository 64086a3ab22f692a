"""A calibrator as a layer of a PyTorch model. This file alone imports PyTorch."""

import re
from collections.abc import Callable
from typing import Any

import torch

from tsmix._src.adapters.served import Served
from tsmix._src.core.arrays import Array, Params
from tsmix._src.decisions.rules import Decisions


class CalibratorLayer(torch.nn.Module):
    def __init__(self, served: Served, params: Params) -> None:
        super().__init__()
        self.classes, self.actions, self._served = served.classes, served.actions, served
        self._names = {name: re.sub(r"\W", "_", name) for name in params}
        for name, buffer in self._names.items():
            self.register_buffer(buffer, torch.tensor(params[name]))

    def forward(self, logits: Array, **known: Any) -> Array:
        return self._with_buffers()(logits, **known)

    def decide(self, logits: Array, **known: Any) -> Decisions:
        return self._with_buffers().decide(logits, **known)

    def extra_repr(self) -> str:
        return repr(self._served)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a pickle names no private class."""
        return self._served.as_module, (), self.__getstate__()

    def _apply(self, fn: Callable[[Array], Array], recurse: bool = True) -> "CalibratorLayer":
        """`half()` leaves the arrays as they are: in 16 bits, knots would merge or overflow."""

        def moved(old: Array) -> Array:
            new = fn(old)
            return old.to(new.device) if new.element_size() < 4 else new

        return super()._apply(moved, recurse)

    def _with_buffers(self) -> Served:
        buffers = {name: getattr(self, buffer) for name, buffer in self._names.items()}
        return _WithBuffers(self._served, buffers)


class _WithBuffers(Served):
    def __init__(self, served: Served, buffers: Params) -> None:
        self._calibrator, self._tensors = served._calibrator, buffers

    def _in_their_library(self, logits: Any) -> Any:
        if not isinstance(logits, torch.Tensor):
            raise TypeError(f"logits must be a tensor, not a {type(logits).__name__}")
        return self._in_torch(logits)

    def _placed(self, rows: Array) -> Params:
        return self._like(rows)
