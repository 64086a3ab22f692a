"""A calibrator as an ONNX model, by running its `apply` on ndonnx's symbolic arrays."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from tsmix import __version__
from tsmix._src.calibrators.calibrator import Calibrator, calibrate
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.stored import as_calibrator, in_float32
from tsmix._src.calibrators.terms.inputs import Inputs, combine, own_terms
from tsmix._src.core.arguments import require_int
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.storage import replacing
from tsmix._src.decisions.rules import apply_rules

_OPSET = 21  # ndonnx's own


def export_onnx(
    calibrator_or_path: Calibrator | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    onto: str | os.PathLike[str] | None = None,
    opset: int | None = None,
) -> None:
    """Writes a calibrator as an ONNX model, as `tsmix export` does. It needs the extra `onnx`.

    The model maps `logits` to `calibrated_logits`, both float32 `[batch, K]`. Its metadata has
    `method` and, if the calibrator names them, `classes` as a JSON list. A calibrator with rules
    also gives the fields of `Decisions` that it has, and its metadata names the `actions`. One
    with other inputs takes `features`, and `groups` as places in its metadata's list of them.

    Args:
      calibrator_or_path: From `fit_calibrator`, or a file from `save_calibrator` or `tsmix fit`.
      path: The model's file, whose name ends in `.onnx`. A failed write keeps the old file.
      onto: An ONNX model, to which the calibrator is appended. `calibrated_logits` then takes the
        place of its output of logits or probabilities. Its inputs and other outputs stay.
      opset: From 17 on. By default that of `onto`, or else 21. `onto` is converted to another.

    Raises:
      ValueError: If the calibrator is damaged, `path` has another ending, or the scores of `onto`
        are not of the calibrator's classes.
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
    if onto is not None and Path(path).exists() and Path(path).samefile(onto):
        raise ValueError(f"{path} is also an input; choose another name")
    calibrator = in_float32(as_calibrator(calibrator_or_path))
    if onto is not None and calibrator.inputs is not None:
        raise ValueError("`onto` gives the calibrator one model's logits, and this one needs more")
    try:
        model = _model(calibrator, onto, opset)
    except ModuleNotFoundError as error:
        message = f"export needs {error.name}; install tsmix with its extra: pip install '.[onnx]'"
        raise ModuleNotFoundError(message, name=error.name) from None
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _model(calibrator: Calibrator, onto: str | os.PathLike[str] | None, opset: int | None) -> Any:
    import onnx

    from tsmix._src.adapters import onnx_edits as edits

    if opset is not None:
        edits.require_opset(require_int("opset", opset, 1))
    if onto is None:
        shape = "batch", calibrator.num_classes or "classes"
        scores = onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, shape)
        model = _graph(calibrator, scores, opset or _OPSET, is_probs=False)
    else:
        try:
            model, opset = edits.load_model(onto, opset)
            scores, is_probs = edits.find_scores(model)
            edits.append(model, scores.name, _graph(calibrator, scores, opset, is_probs=is_probs))
        except ValueError as error:
            raise ValueError(f"{onto}: {error}") from error
    model.producer_name, model.producer_version = "tsmix", __version__
    names = {
        "classes": calibrator.classes,
        "actions": calibrator.rules and calibrator.rules.actions,
        "groups": calibrator.inputs and calibrator.inputs.groups,
    }
    listed = {key: json.dumps(value) for key, value in names.items() if value}
    old = {entry.key: entry.value for entry in model.metadata_props if onto}
    onnx.helper.set_model_props(model, old | {"method": calibrator.method} | listed)
    return model


def _graph(calibrator: Calibrator, scores: Any, opset: int, *, is_probs: bool) -> Any:
    """From an input of the type and the shape that `scores` describes."""
    import ndonnx
    import onnx

    from tsmix._src.adapters import onnx_edits as edits

    described = scores.type.tensor_type
    shape = [x.dim_value or x.dim_param or None for x in described.shape.dim]
    axis = _class_axis(shape, calibrator, scores.name)
    dtype = ndonnx.from_numpy_dtype(onnx.helper.tensor_dtype_to_np_dtype(described.elem_type))
    xp, given = _OnnxArrays(ndonnx), ndonnx.argument(shape=tuple(shape), dtype=dtype)
    logits = xp.astype(given, xp.float32, copy=False)
    if is_probs:
        is_odds = calibrator.multilabel or axis is None or shape[axis] == 1
        logits = xp.log(logits) - xp.log1p(-logits) if is_odds else xp.log(logits)
    with np.errstate(all="ignore"):  # constants are folded, infinite ones too
        inputs = {"logits": given}
        if calibrator.inputs is not None:
            inputs, logits = _with_terms(xp, calibrator, calibrator.inputs)
        model = ndonnx.build(inputs, _outputs(xp, calibrator, logits, axis))
        edits.simplify(model)
    edits.set_opset(model, opset)
    rows = [size for index, size in enumerate(shape) if index != axis]
    for output in model.graph.output:  # inference loses the sizes
        kind, sizes = output.type.tensor_type.elem_type, rows
        if output.name == edits.CALIBRATED or (output.name == "sets" and axis is not None):
            sizes = shape
        if output.name == "sets" and (axis is None or shape[axis] == 1):
            sizes = [*rows[:axis], 2, *rows[len(rows) if axis is None else axis :]]
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, sizes))
    return model


def _with_terms(xp: Arrays, calibrator: Calibrator, inputs: Inputs) -> tuple[Params, Array]:
    """The graph's inputs, and the sum of their terms. Members come first, or after the rows."""
    shape, are_first = ["batch", calibrator.num_classes], inputs.member_axis in (0, -3)
    if inputs.num_members:
        shape.insert(0 if are_first else 1, inputs.num_members)
    given = {"logits": xp.argument(shape=tuple(shape), dtype=xp.float32)}
    if inputs.num_features:
        given["features"] = xp.argument(shape=("batch", inputs.num_features), dtype=xp.float32)
    if inputs.groups:
        given["groups"] = xp.argument(shape=("batch",), dtype=xp.int64)
    extra = dict(given)
    logits = extra.pop("logits")
    if inputs.num_members:
        extra["members"] = xp.moved(logits, 0 if are_first else 1, 1)
        logits = xp.mean_of_members(extra["members"])
    own = {name: xp.asarray(x) for name, x in own_terms(calibrator.params).items()}
    return given, combine(xp, own, logits, **extra)


def _class_axis(shape: list[Any], calibrator: Calibrator, name: str) -> int | None:
    """The last; or the second, of images. None if each value is a lone score."""
    size = calibrator.num_classes
    fits = [size, *([1] if size in (2, None) and not calibrator.multilabel else [])]
    if len(shape) == 1 and 1 in fits:
        return None
    places = [len(shape) - 1, 1][: 1 + (len(shape) > 2)] if len(shape) > 1 else []
    known = [x for x in places if isinstance(shape[x], int)]
    found = [x for x in known if size is None or shape[x] in fits]
    if len(shape) < 4:  # [batch, length, K], where K need not be written down
        is_open = places[:1] != known[:1] and (size is None or not found)
        found = places[:1] if is_open else [x for x in found[:1] if x == known[0]]
    if len(found) != 1:
        raise ValueError(
            f"its output {name!r} has the shape {shape}, where just the last axis or the second "
            f"must be the calibrator's {size or 'fixed number of'} classes"
        )
    return found[0]


def _outputs(xp: Arrays, calibrator: Calibrator, logits: Array, axis: int | None) -> Params:
    """They have their classes on the same axis. A lone score stays one."""
    params = {
        name: xp.asarray(x if x.dtype.kind == "f" else x.astype(np.int64))
        for name, x in calibrator.params.items()
    }
    last = logits[..., None] if axis is None else xp.moved(logits, axis, -1)
    is_lone, rows = last.shape[-1] == 1, last
    size = 1 if is_lone else calibrator.num_classes or last.shape[-1]
    is_reshaped = last.ndim > 2 or size != last.shape[-1]
    if is_reshaped:
        sizes = xp.concat([xp.asarray([-1]), last.dynamic_shape[-1:]])
        rows = xp.reshape(last, (-1, size) if isinstance(size, int) else sizes)
    if is_lone:
        rows = xp.concat([xp.minimum(-rows, 0.0), xp.minimum(rows, 0.0)], axis=1)
    calibrated = calibrate(xp, find_method(calibrator.method), params, rows)
    found = {"calibrated_logits": calibrated[:, 1:] - calibrated[:, :1] if is_lone else calibrated}
    if calibrator.rules is not None:
        decided = apply_rules(xp, params, calibrated, calibrator.multilabel)
        found |= {name: x for name, x in vars(decided).items() if x is not None}
    if is_reshaped:  # which fails, as it should, if the scores had another number of classes
        for name, flat in found.items():
            whole = xp.reshape(flat, xp.concat([last.dynamic_shape[:-1], flat.dynamic_shape[1:]]))
            found[name] = xp.moved(whole, -1, axis) if flat.ndim > 1 else whole
    if axis is None:
        found["calibrated_logits"] = found["calibrated_logits"][:, 0]
    return found


class _OnnxArrays(Arrays):
    """ndonnx guards its reductions and products with `If` nodes, which runtimes get wrong."""

    is_graph = True

    def max(self, values: Array, axis: int, keepdims: bool = False) -> Array:
        axes = self.asarray([axis % values.ndim], dtype=self.int64)
        return self._operator("reduce_max", values, axes, keepdims=int(keepdims))

    def any(self, flags: Array, axis: int, keepdims: bool = False) -> Array:
        return self.max(self.astype(flags, self.float32), axis, keepdims) > 0

    def all(self, flags: Array, axis: int, keepdims: bool = False) -> Array:
        return ~self.any(~flags, axis, keepdims)

    def softmax(self, logits: Array) -> Array:
        return self._operator("softmax", logits)

    def log_softmax(self, logits: Array) -> Array:
        return self._operator("log_softmax", logits)

    def nan_unless(self, valid: Array, values: Array) -> Array:
        return self.where(valid, values, np.nan)

    def moved(self, values: Array, source: int, target: int) -> Array:
        is_there = source % values.ndim == target % values.ndim
        return values if is_there else self.moveaxis(values, source, target)

    def matmul(self, first: Array, second: Array) -> Array:
        return self._operator("matmul", first, second)

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        return self._operator("scatter_nd", target, rows[:, None], values, reduction="add")

    def _operator(self, name: str, *operands: Array, **attributes: Any) -> Array:
        from spox.opset.ai.onnx import v21

        return self.asarray(getattr(v21, name)(*(x.unwrap_spox() for x in operands), **attributes))
