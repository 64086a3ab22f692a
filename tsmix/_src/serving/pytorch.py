"""A calibrator on tensors. Whoever has a tensor has imported PyTorch; we never do."""

import sys

import numpy as np

from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import find_method


class TorchCalibrator:
    def __init__(self, method: str, params: dict[str, np.ndarray]) -> None:
        self._method = method
        self._copies: dict[tuple, Params] = {}
        # A strict export keeps tensors as constants, and loses the values of NumPy's arrays.
        torch = sys.modules.get("torch")
        self._params: Params = params
        if torch is not None:
            with torch.inference_mode(False):
                self._params = {name: torch.from_numpy(x) for name, x in params.items()}

    def __call__(self, logits: Array) -> Array:
        import array_api_compat.torch as namespace

        torch = sys.modules["torch"]
        dtype = torch.float64 if logits.dtype == torch.float64 else torch.float32
        rows = logits.to(dtype).reshape(-1, logits.shape[-1])
        xp, method = _TorchArrays(namespace), find_method(self._method)
        return xp.calibrate(method, self._placed(rows), rows).reshape(logits.shape)

    def _placed(self, rows: Array) -> Params:
        """The parameters are copied to each device once."""
        torch, key = sys.modules["torch"], (rows.device, rows.dtype)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # its tensors are not to keep
            return self._like(rows)
        if key not in self._copies:
            with torch.inference_mode(False):  # or a later call could have no gradient
                params = self._like(rows)
            if any(type(x) is not torch.Tensor for x in params.values()):
                return params
            self._copies[key] = params
        return self._copies[key]

    def _like(self, rows: Array) -> Params:
        torch = sys.modules["torch"]
        tensors = {name: torch.as_tensor(x) for name, x in self._params.items()}
        return {  # cast first, since some devices have no float64
            name: x.to(rows.dtype if x.is_floating_point() else torch.int64).to(rows.device)
            for name, x in tensors.items()
        }


class _TorchArrays(Arrays):
    def stop_gradient(self, values: Array) -> Array:
        return values.detach()

    def log_softmax(self, logits: Array) -> Array:
        return logits.log_softmax(-1)

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        if sys.modules["torch"].jit.is_tracing():  # whose ONNX export drops repeated rows
            return super().add_at(target, rows, values)
        return target.index_add(0, rows, values)

    def expm1(self, values: Array) -> Array:
        if sys.modules["torch"].jit.is_tracing():  # whose ONNX export has no `expm1`
            return (values / 2).tanh() * (values.exp() + 1)
        return values.expm1()

    def take_along_axis(self, values: Array, index: Array, axis: int) -> Array:
        return values.gather(axis, index)  # `take_along_dim` would fix the batch size of an export

    def matmul(self, first: Array, second: Array) -> Array:
        torch, device = sys.modules["torch"], first.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return first @ second
        with torch.autocast(device, enabled=False):  # which would multiply in half precision
            return first @ second
