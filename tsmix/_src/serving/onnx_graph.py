"""A calibrator as an ONNX model, by running its `apply` on ndonnx's symbolic arrays."""

import json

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
    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        from spox.opset.ai.onnx import v21

        operands = (x.unwrap_spox() for x in (target, rows[:, None], values))
        return self.asarray(v21.scatter_nd(*operands, reduction="add"))
