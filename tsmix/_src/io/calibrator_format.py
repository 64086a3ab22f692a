"""What a calibrator's file holds, read and checked in NumPy alone."""

import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.calibrators.methods import METHODS, find_method
from tsmix._src.calibrators.multilabel import BIASES, SLOPES
from tsmix._src.calibrators.record import Params, Stored
from tsmix._src.checks.options import require_choice, require_int
from tsmix._src.io.documents import read_json
from tsmix._src.status import FitStatus, status_name

FORMAT = 2
_STATUSES = {status_name(status): status for status in FitStatus if status != FitStatus.INVALID}
_PER_LABEL = dict.fromkeys((SLOPES, BIASES), Stored(("K",)))
_CLIP = {"clip": Stored(allows=lambda clip: (clip > 0) & (clip < 1))}


class CalibratorFile(NamedTuple):
    method: str
    params: dict[str, np.ndarray]
    status: FitStatus
    num_classes: int | None
    classes: list[str] | None


def read_calibrator(
    path: str | os.PathLike[str], held_as: Callable[[str], np.dtype] = np.dtype
) -> CalibratorFile:
    """`held_as` maps the stored dtype to the one in which the values are checked and kept."""
    document = read_json(path, newest=FORMAT, what="a tsmix calibrator")
    try:
        return _calibrator(document, held_as)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a tsmix calibrator: {error}") from None


def stored_arrays(method: str, names: Collection[str]) -> dict[str, Stored]:
    arrays = dict(find_method(method).stored(names))
    if SLOPES in names or BIASES in names:
        arrays = {name: _of_two_classes(x) for name, x in arrays.items()} | _PER_LABEL
    return arrays | (_CLIP if "clip" in names else {})


def _of_two_classes(array: Stored) -> Stored:
    """With several labels the file's K counts those, and the method's arrays are for no and yes."""
    array = array._replace(shape=tuple(2 if x == "K" else x for x in array.shape))
    return array._replace(allows=lambda x: x < 2) if array.holds_classes else array


def _calibrator(document: dict[str, Any], held_as: Callable[[str], np.dtype]) -> CalibratorFile:
    method: Any = document.get("method")
    require_choice("method", method, METHODS)
    require_choice("status", document.get("status"), _STATUSES)
    require_choice("dtype", document.get("dtype"), ("float32", "float64"))
    arrays, size = stored_arrays(method, document), document.get("num_classes", "missing")
    if size is not None or any(stored.shape for stored in arrays.values()):
        require_int("num_classes", size, 2)
    older = {name: stored for name, stored in arrays.items() if stored.since <= document["format"]}
    wanted = older if older and older.keys() >= arrays.keys() & document else arrays
    params = _params(document, wanted, size, held_as(document["dtype"]))
    classes = _classes(document.get("classes"), size)
    return CalibratorFile(method, params, _STATUSES[document["status"]], size, classes)


def _params(
    document: dict[str, Any], arrays: dict[str, Stored], size: int, dtype: np.dtype
) -> Params:
    params: Params = {}
    lengths: dict[str | int, int] = {"K": size}
    for name, stored in arrays.items():
        if name not in document:
            raise ValueError(f"{name} is missing")
        value = _numbers(name, document[name], dtype)
        for axis, length in zip(stored.shape, value.shape, strict=False):
            if isinstance(axis, str):
                lengths.setdefault(axis, max(length, 1))
        wanted = tuple(lengths.get(axis, axis) for axis in stored.shape)
        if value.shape != wanted:
            raise ValueError(f"{name} must have the shape {wanted}, not {value.shape}")
        allowed = stored.allows(value) & (not stored.holds_classes or np.isin(value, range(size)))
        if not (np.isfinite(value).all() and np.all(allowed)):
            raise ValueError(f"{name} holds an impossible value")
        params[name] = value.astype(np.int32) if stored.holds_classes else value
    return params


def _numbers(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _classes(classes: Any, size: int | None) -> list[str] | None:
    texts = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    if classes is not None and not (texts and len(set(classes)) == len(classes) == size):
        raise ValueError("classes must name each class once")
    return classes
