"""Calibrators as JSON files."""

import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from tsmix._src.atomic import write_json
from tsmix._src.calibrators import linear, per_class
from tsmix._src.calibrators.calibrator import METHODS, Calibrator, require_calibrator
from tsmix._src.checks import arguments
from tsmix._src.io.documents import read_document
from tsmix._src.status import FitStatus, status_name

_FORMAT = 1
_STATUSES = {status_name(status): status for status in FitStatus if status != FitStatus.INVALID}


def save_calibrator(path: str | os.PathLike[str], calibrator: Calibrator) -> None:
    """Writes the calibrator as versioned JSON, without loss. A failed write keeps the old file."""
    write_json(path, _document(calibrator), indent=None)


def load_calibrator(path: str | os.PathLike[str]) -> Calibrator:
    """Reads a file from `save_calibrator`.

    Raises:
      ValueError: If the file is damaged, or of a newer format; the message names the cause.
    """
    return load_with_classes(path)[0]


def save_with_classes(path: str, calibrator: Calibrator, classes: list[str] | None) -> None:
    write_json(path, _document(calibrator) | {"classes": classes}, indent=None)


def load_with_classes(path: str | os.PathLike[str]) -> tuple[Calibrator, list[str] | None]:
    """Also the names of the classes, in order, if the command line knew them."""
    document = read_document(path, "a tsmix calibrator", _FORMAT)
    calibrator, classes = _calibrator(path, document), document.get("classes")
    texts = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    if classes is not None and not (
        texts and len(set(classes)) == len(classes) == calibrator.num_classes
    ):
        raise ValueError(f"{path} is not a tsmix calibrator: classes must name each class once")
    return calibrator, classes


def _document(calibrator: Calibrator) -> dict[str, Any]:
    require_calibrator(calibrator)
    if int(calibrator.status) == FitStatus.INVALID:
        raise ValueError("calibrator was fitted to bad values; fit it outside jit to see which")
    params = calibrator.params
    if calibrator.method == "isotonic":
        params = per_class.trimmed(params)
    return {
        "format": _FORMAT,
        "method": calibrator.method,
        "num_classes": calibrator.num_classes,
        "status": status_name(calibrator.status),
        "dtype": str(arguments.wide_dtype(*params.values())),
        **{name: np.asarray(value).tolist() for name, value in params.items()},
    }


def _calibrator(path: str | os.PathLike[str], document: dict[str, Any]) -> Calibrator:
    try:
        method: Any = document.get("method")
        arguments.require_choice("method", method, METHODS)
        arguments.require_choice("status", document.get("status"), _STATUSES)
        arguments.require_choice("dtype", document.get("dtype"), ("float32", "float64"))
        num_classes = arguments.require_int("num_classes", document.get("num_classes"), 2)
        params = _params(document, method, num_classes, document["dtype"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a tsmix calibrator: {error}") from None
    return Calibrator(params, jnp.int32(_STATUSES[document["status"]]), method, num_classes)


def _params(document: dict[str, Any], method: str, num_classes: int, dtype: str) -> dict[str, Any]:
    names = _shapes(method, num_classes, 1)
    if missing := [name for name in names if name not in document]:
        raise ValueError(f"{missing[0]} is missing")
    with np.errstate(over="ignore"):
        params = {
            name: jnp.asarray(arguments.as_floats(name, document[name]).astype(dtype))
            for name in names
        }
    found = {name: value.shape for name, value in params.items()}
    wanted = _shapes(method, num_classes, max((1, *found.get("values", ())[-1:])))
    if found != wanted:
        raise ValueError(f"its arrays must have the shapes {wanted}, not {found}")
    for name, value in params.items():
        if not _in_range(name, np.asarray(value)):
            raise ValueError(f"{name} holds an impossible value")
    return params


def _shapes(method: str, num_classes: int, length: int) -> dict[str, tuple[int, ...]]:
    if method == "temperature":
        return {"temperature": ()}
    if method in linear.TERMS:
        return linear.shapes(method, num_classes)
    curves = ("knots", "values") if method == "isotonic" else ("values",)
    return {"smoothing": (), **dict.fromkeys(curves, (num_classes, length))}


def _in_range(name: str, value: np.ndarray) -> bool:
    allowed = np.isfinite(value)
    if name in ("temperature", "unit"):
        allowed &= value > 0
    if name in ("smoothing", "values", "knots"):
        allowed &= (value >= 0) & (value <= 1.01)  # soft labels may sum to slightly over 1
    return bool(allowed.all()) and (name != "knots" or bool((np.diff(value) >= 0).all()))
