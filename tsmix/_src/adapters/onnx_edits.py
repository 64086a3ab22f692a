"""Changes to ONNX graphs: fewer nodes, another opset, and one graph after another."""

import os
import re
from typing import Any

import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OLDEST_OPSET = 17
CALIBRATED = "calibrated_logits"
_PREFIX = "tsmix_"
_MOST_BYTES = 2**31 - 2**24
Model = Any


def simplify(model: Model) -> None:
    """Computes what depends on no input, and keeps one of each constant and of each equal node."""
    graph, outputs = model.graph, {x.name for x in model.graph.output}
    constants: dict[str, Any] = {}
    first: dict[Any, str] = {}
    renamed: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        (name,), known = node.output, {x: constants.get(x) for x in node.input if x}
        key: Any = node.op_type, *node.input, *(x.SerializeToString() for x in node.attribute)
        if name not in outputs and all(x is not None for x in known.values()):
            (value,) = ReferenceEvaluator(node).run(None, known)
            constants[name], key = value, (value.dtype, value.shape, value.tobytes())
        if name not in outputs and first.setdefault(key, name) != name:
            renamed[name] = first[key]
        elif name not in constants:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    graph.initializer.extend(
        numpy_helper.from_array(constants[x], x) for x in constants if x in used
    )
    _replace(graph.node, nodes)
    del graph.value_info[:]


def set_opset(model: Model, opset: int) -> None:
    """For our own graphs, whose operators have changed in only two ways since the oldest."""
    constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Cast":
            _replace(node.attribute, [x for x in node.attribute if x.name == "to"])
        if node.op_type == "ReduceMax" and opset < 18:
            axes = helper.make_attribute("axes", constants[node.input.pop()].tolist())
            _replace(node.attribute, [axes, *(x for x in node.attribute if x.name == "keepdims")])
    used = {name for node in model.graph.node for name in node.input}
    _replace(model.graph.initializer, [x for x in model.graph.initializer if x.name in used])
    _replace(model.opset_import, [helper.make_opsetid("", opset)])
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)


def require_opset(opset: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise ValueError(f"`opset` must be from {OLDEST_OPSET} to {newest}, not {opset}")


def load_model(path: str | os.PathLike[str], opset: int | None) -> tuple[Model, int]:
    """With its opset, to which it is converted if one is given."""
    try:
        model = onnx.load(path, format="protobuf")
        (own,) = {x.version for x in model.opset_import if x.domain in ("", "ai.onnx")}
    except OSError:
        raise
    except Exception as error:  # protobuf's and the checker's own
        raise ValueError(f"it is not a whole ONNX model ({error})") from error
    if sum(len(x.raw_data) for x in model.graph.initializer) > _MOST_BYTES:
        raise ValueError("it is over 2 GB, which one file cannot hold; export the calibrator alone")
    if opset is None and own < OLDEST_OPSET:
        raise ValueError(f"its opset is {own}; to convert it, give `opset={OLDEST_OPSET}`")
    try:
        model = (
            model if opset in (None, own) else onnx.version_converter.convert_version(model, opset)
        )
    except Exception as error:
        cause = str(error).splitlines()[0]
        raise ValueError(
            f"export it again at opset {opset}; converting failed ({cause})"
        ) from error
    return model, opset or own


def find_scores(model: Model) -> tuple[Any, bool]:
    """The output to calibrate, and whether it holds probabilities."""
    outputs = list(model.graph.output)
    if any(x.name == CALIBRATED for x in outputs):
        raise ValueError("it is calibrated already; give the raw model")
    kinds = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE
    found = [x for x in outputs if x.type.tensor_type.elem_type in kinds]
    for pattern in ("logits?", ".*logit.*", ".*(prob|score).*"):
        found = [x for x in found if re.fullmatch(pattern, x.name, re.IGNORECASE)] or found
    if len(found) != 1:
        raise ValueError(
            f"cannot tell which of its outputs {[x.name for x in outputs]} has the scores; export "
            "it with a tensor of floats named logits (with skl2onnx, set zipmap to False)"
        )
    makers, name = {x: node for node in model.graph.node for x in node.output}, found[0].name
    moves = "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose"
    while name in makers and makers[name].op_type in moves:
        name = makers[name].input[0]
    last = makers[name].op_type if name in makers else ""
    is_named = re.search(r"(?i)(?<!log)(?<!log_)prob", found[0].name) and last != "LogSoftmax"
    return found[0], bool(is_named) or last in ("Softmax", "Sigmoid")


def append(model: Model, scores: str, calibrator: Model) -> None:
    """The calibrator's outputs take the place of the `scores`, which are its input."""
    own, outputs = calibrator.graph, list(model.graph.output)
    taken = {name for node in model.graph.node for name in node.output}
    taken |= {x.name for x in (*model.graph.input, *model.graph.initializer)}
    names = {x.name: _PREFIX * (x.name in taken) + x.name for x in own.output}
    names |= {own.input[0].name: scores, "": ""}
    for node in own.node:
        node.name = _PREFIX + node.name
        for edges in (node.input, node.output):
            edges[:] = [names.get(name, _PREFIX + name) for name in edges]
    for value in (*own.initializer, *own.output):
        value.name = names.get(value.name, _PREFIX + value.name)
    model.graph.node.extend(own.node)
    model.graph.initializer.extend(own.initializer)
    place = [x.name for x in outputs].index(scores)
    outputs[place] = own.output[0]
    _replace(model.graph.output, [*outputs, *own.output[1:]])
    model.ir_version = max(model.ir_version, calibrator.ir_version)


def _replace(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)
