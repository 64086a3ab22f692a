"""A stored calibrator as a function of any library's arrays."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj, is_jax_array

from tsmix._src.blocks import row_blocks
from tsmix._src.calibrators.arrays import Array, Arrays
from tsmix._src.calibrators.methods import find_method
from tsmix._src.io.calibrator_format import CalibratorFile, read_calibrator
from tsmix._src.serving.pytorch import TorchCalibrator


def load(path: str | os.PathLike[str]) -> Callable[[Any], Any]:
    """Reads a calibrator as a function from logits to calibrated logits. It never imports JAX.

    The function takes `[..., K]` logits, in which `-inf` means probability zero. It gives an array
    of the same library, shape and device, in float32, or in float64 if the logits are. Gradients
    pass through it, and it works under `torch.export`, `torch.compile` and `jax.jit`. A row with a
    bad value becomes NaN, and another K than the calibrator's is a `ValueError`.

    Args:
      path: A file from `save_calibrator` or `tsmix fit`, of this or any earlier release.

    Returns:
      The function. Its attribute `classes` is the names of the K columns in order, if the file
      has them, and otherwise None.

    Raises:
      ValueError: If the file is damaged, or of a newer format; the message names the cause.
      OSError: If it cannot be read.

    Example:
      >>> import pathlib, tempfile, numpy as np, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "calibrator.json")
      >>> tsmix.save_calibrator(path, tsmix.fit_calibrator([[4.0, 0.0]] * 4, [0, 0, 0, 1]))
      >>> calibrate = tsmix.serve.load(path)
      >>> calibrate(np.array([[4.0, 0.0]])).round(3)  # ln 3
      array([[1.099, 0.   ]])
    """
    return Served(read_calibrator(path))


class Served:
    def __init__(self, file: CalibratorFile) -> None:
        self.classes = file.classes
        self._method, self._params, self._size = file.method, file.params, file.num_classes
        self._in_torch = TorchCalibrator(file.method, file.params)

    def __repr__(self) -> str:
        return f"<tsmix calibrator {self._method!r} for {self._size or 'any number of'} classes>"

    def __call__(self, logits: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(logits, torch.Tensor):
            self._check(logits, real=not logits.is_complex())
            return self._in_torch(logits)
        if isinstance(logits, np.ndarray | np.generic) or not is_array_api_obj(logits):
            logits = np.asarray(logits)
            self._check(logits, real=np.can_cast(logits.dtype, np.float64, "same_kind"))
            return self._in_numpy(logits)
        xp = Arrays(array_namespace(logits))
        self._check(logits, real=not xp.isdtype(logits.dtype, "complex floating"))
        if is_jax_array(logits):  # so the caller has imported JAX
            kernels = importlib.import_module("tsmix._src.calibrators.kernels")
            return kernels.apply(find_method(self._method), self._params, logits)
        rows = xp.reshape(logits, (-1, logits.shape[-1]))
        return xp.reshape(self._calibrate(xp, rows), logits.shape)

    def _check(self, logits: Array, real: bool) -> None:
        if not real:
            raise TypeError(f"logits must hold real numbers, not {logits.dtype}")
        if logits.ndim == 0 or logits.shape[-1] < 2:
            raise ValueError(
                f"logits must have shape [..., K] with K >= 2, not {tuple(logits.shape)}; "
                "for one binary score z per example, give the two logits (0, z)"
            )
        if self._size is not None and logits.shape[-1] != self._size:
            raise ValueError(
                f"logits has {logits.shape[-1]} classes on its last axis, but the calibrator was "
                f"fitted to {self._size}"
            )

    def _in_numpy(self, logits: np.ndarray) -> np.ndarray:
        rows = logits.reshape(-1, logits.shape[-1])
        wide = logits.dtype.kind == "f" and logits.dtype.itemsize > 4
        calibrated = np.empty(rows.shape, np.float64 if wide else np.float32)
        with np.errstate(all="ignore"):  # infinities are meant
            for block in row_blocks(rows) if rows.size else ():
                calibrated[block] = self._calibrate(_NUMPY, rows[block].astype(calibrated.dtype))
        return calibrated.reshape(logits.shape)

    def _calibrate(self, xp: Arrays, rows: Array) -> Array:
        dtype = xp.float64 if rows.dtype == xp.float64 else xp.float32
        params = {
            name: xp.asarray(x, dtype=dtype if x.dtype.kind == "f" else None, device=rows.device)
            for name, x in self._params.items()
        }
        return xp.calibrate(find_method(self._method), params, xp.astype(rows, dtype, copy=False))


class _NumpyArrays(Arrays):
    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        # `add.at` is quick only along one axis.
        cells = rows[:, None].astype(np.intp) * target.shape[1] + np.arange(target.shape[1])
        flat = target.ravel()
        np.add.at(flat, cells.ravel(), values.ravel())
        return flat.reshape(target.shape)


_NUMPY = _NumpyArrays(array_namespace(np.empty(0)))
