"""A calibrator as an ONNX model, by running its `apply` on ndonnx's symbolic arrays."""

import json
import os
from typing import Any

import numpy as np

from tsmix import __version__
from tsmix._src.calibrators.calibrator import Calibrator, calibrate
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.stored import from_document, load_calibrator, to_document
from tsmix._src.core.arrays import Array, Arrays
from tsmix._src.core.storage import replacing
from tsmix._src.decisions.rules import apply_rules


def export_onnx(
    calibrator_or_path: Calibrator | str | os.PathLike[str], path: str | os.PathLike[str]
) -> None:
    """Writes a calibrator as an ONNX model, as `tsmix export` does. It needs the extra `onnx`.

    The model maps `logits` to `calibrated_logits`, both float32 `[batch, K]`. Its metadata has
    `method` and, if the calibrator names them, `classes` as a JSON list. A calibrator with rules
    also gives the fields of `Decisions` that it has, and its metadata names the `actions`.

    Args:
      calibrator_or_path: From `fit_calibrator`, or a file from `save_calibrator` or `tsmix fit`.
      path: The model's file, whose name ends in `.onnx`. A failed write keeps the old file.

    Raises:
      ValueError: If the calibrator is damaged, or `path` has another ending.
      ModuleNotFoundError: Without the extra.
      OSError: If a file cannot be read or written.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "calibrator.onnx")
      >>> calibrator = tsmix.fit_calibrator([[4.0, 0.0]] * 4, [0, 0, 0, 1])
      >>> tsmix.serve.export_onnx(calibrator, path)  # doctest: +SKIP
    """
    if not os.fspath(path).lower().endswith(".onnx"):
        raise ValueError(f"{path}: the output is ONNX, so its name must end in .onnx")
    if isinstance(calibrator_or_path, str | os.PathLike):
        calibrator_or_path = load_calibrator(calibrator_or_path)
    # Values that are valid in float64 may overflow in float32, or round to zero.
    document = to_document(calibrator_or_path) | {"dtype": "float32"}
    calibrator = from_document(document, "in float32, this")
    try:
        model = _model(calibrator)
    except ModuleNotFoundError as error:
        message = f"export needs {error.name}; install tsmix with its extra: pip install '.[onnx]'"
        raise ModuleNotFoundError(message, name=error.name) from None
    with replacing(path) as file:
        file.write(model)


def _model(calibrator: Calibrator) -> bytes:
    import ndonnx
    import onnx

    shape = "batch", calibrator.num_classes or "classes"
    logits = ndonnx.argument(shape=shape, dtype=ndonnx.float32)
    params = {
        name: ndonnx.asarray(x if x.dtype.kind == "f" else x.astype(np.int64))
        for name, x in calibrator.params.items()
    }
    xp, method = _OnnxArrays(ndonnx), find_method(calibrator.method)
    with np.errstate(all="ignore"):  # constants are folded, infinite ones too
        outputs = {"calibrated_logits": calibrate(xp, method, params, logits)}
        if calibrator.rules is not None:
            decided = apply_rules(xp, params, outputs["calibrated_logits"], calibrator.multilabel)
            outputs |= {name: x for name, x in vars(decided).items() if x is not None}
    model = ndonnx.build({"logits": logits}, outputs)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)  # inference loses the sizes
    model.producer_name, model.producer_version = "tsmix", __version__
    names = {
        "classes": calibrator.classes,
        "actions": calibrator.rules and calibrator.rules.actions,
    }
    listed = {key: json.dumps(value) for key, value in names.items() if value}
    onnx.helper.set_model_props(model, {"method": calibrator.method} | listed)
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
