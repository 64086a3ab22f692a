"""A calibrator as an ONNX model, by running its `apply` on ndonnx's symbolic arrays."""

import json
from typing import Any

import numpy as np

from tsmix import __version__
from tsmix._src.calibrators.arrays import Array, Arrays
from tsmix._src.calibrators.methods import find_method
from tsmix._src.io.calibrator_format import CalibratorFile

INPUT, OUTPUT = "logits", "calibrated_logits"


def to_onnx(file: CalibratorFile) -> bytes:
    """A model from float32 `[batch, K]` to the same. It needs the extra `onnx`."""
    import ndonnx
    import onnx

    shape = "batch", file.num_classes or "classes"
    logits = ndonnx.argument(shape=shape, dtype=ndonnx.float32)
    params = {
        name: ndonnx.asarray(x.astype(np.float32 if x.dtype.kind == "f" else np.int64))
        for name, x in file.params.items()
    }
    with np.errstate(all="ignore"):  # constants are folded, infinite ones too
        calibrated = _OnnxArrays(ndonnx).calibrate(find_method(file.method), params, logits)
    model = ndonnx.build({INPUT: logits}, {OUTPUT: calibrated})
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)  # inference loses the sizes
    model.producer_name, model.producer_version = "tsmix", __version__
    classes = {"classes": json.dumps(file.classes)} if file.classes else {}
    onnx.helper.set_model_props(model, {"method": file.method} | classes)
    return model.SerializeToString()


class _OnnxArrays(Arrays):
    """ndonnx guards its reductions and products with `If` nodes, which runtimes get wrong."""

    def max(self, values: Array, axis: int, keepdims: bool = False) -> Array:
        axes = self.asarray([axis % values.ndim], dtype=self.int64)
        return self._operator("reduce_max", values, axes, keepdims=int(keepdims))

    def any(self, flags: Array, axis: int, keepdims: bool = False) -> Array:
        return self.max(self.astype(flags, self.float32), axis, keepdims) > 0

    def all(self, flags: Array, axis: int, keepdims: bool = False) -> Array:
        return ~self.any(~flags, axis, keepdims)

    def matmul(self, first: Array, second: Array) -> Array:
        return self._operator("matmul", first, second)

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        return self._operator("scatter_nd", target, rows[:, None], values, reduction="add")

    def _operator(self, name: str, *operands: Array, **attributes: Any) -> Array:
        from spox.opset.ai.onnx import v21

        return self.asarray(getattr(v21, name)(*(x.unwrap_spox() for x in operands), **attributes))
