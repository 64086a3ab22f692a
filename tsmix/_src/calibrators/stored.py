"""Calibrators as JSON files."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

import numpy as np

from tsmix._src.calibrators.calibrator import Calibrator, require_calibrator
from tsmix._src.calibrators.method import Stored, positive, share
from tsmix._src.calibrators.methods import CALIBRATORS, find_method
from tsmix._src.calibrators.methods.per_class import CERTAIN
from tsmix._src.calibrators.multilabel import BIASES, SLOPES
from tsmix._src.calibrators.summary import RATE_SCALE, RATE_SHIFT, Summary
from tsmix._src.calibrators.terms.inputs import as_inputs, stored_arrays
from tsmix._src.core.arguments import as_array, require_choice, require_int, wide_dtype
from tsmix._src.core.arrays import Params
from tsmix._src.core.dispatch import to_host
from tsmix._src.core.status import FitStatus, status_name
from tsmix._src.core.storage import read_json, require_format, write_json
from tsmix._src.decisions import rules as decisions
from tsmix._src.decisions.rules import Rules, as_share
from tsmix._src.temperature.fit import TemperatureFit

FORMAT = 3
_STATUSES = {status_name(status): status for status in FitStatus if status != FitStatus.INVALID}
_PER_LABEL = dict.fromkeys((SLOPES, BIASES), Stored(("K",)))
_ADAPTED = {RATE_SCALE: Stored(allows=positive), RATE_SHIFT: Stored(("K",))}
_OPTIONAL = {
    "clip": Stored(allows=lambda clip: (clip > 0) & (clip < 1)),
    "mask_gap": Stored(allows=positive),
    decisions.ABSENT: Stored(allows=lambda flag: flag == 1),
}


def save_calibrator(path: str | os.PathLike[str], calibrator: Calibrator | TemperatureFit) -> None:
    """Writes a calibrator as versioned JSON, without loss. A failed write keeps the old file.

    Args:
      path: The file.
      calibrator: From `fit_calibrator` or `fit_temperature`. The latter loads as a calibrator for
        any number of classes.

    Raises:
      ValueError: If it was fitted to bad values under a trace, or is a stack from `vmap`.
      OSError: If the file cannot be written.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "calibrator.json")
      >>> tsmix.save_calibrator(path, tsmix.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]))
      >>> round(float(tsmix.load_calibrator(path).params["temperature"]), 3)
      3.641
    """
    if isinstance(calibrator, TemperatureFit):
        params = {"temperature": calibrator.temperature}
        calibrator = Calibrator(params, calibrator.status, "temperature", None)
    write_json(path, to_document(calibrator), indent=None)


def load_calibrator(path: str | os.PathLike[str]) -> Calibrator:
    """Reads a file from `save_calibrator` or `tsmix fit`, of this or any earlier release.

    Args:
      path: The file.

    Returns:
      The calibrator, with NumPy arrays, for `apply_calibrator`.

    Raises:
      ValueError: If the file is damaged, or of a newer format; the message names the cause.
      OSError: If it cannot be read.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "calibrator.json")
      >>> calibrator = tsmix.fit_calibrator([[4.0, 0.0]] * 4, [0, 0, 0, 1], classes=["cat", "dog"])
      >>> tsmix.save_calibrator(path, calibrator)
      >>> tsmix.load_calibrator(path).classes
      ('cat', 'dog')
    """
    return from_document(read_json(path, newest=FORMAT, what="a tsmix calibrator"), path)


def as_calibrator(calibrator_or_path: Calibrator | str | os.PathLike[str]) -> Calibrator:
    if isinstance(calibrator_or_path, str | os.PathLike):
        return load_calibrator(calibrator_or_path)
    require_calibrator(calibrator_or_path)
    return calibrator_or_path


def in_float32(calibrator: Calibrator) -> Calibrator:
    """Values that are valid in float64 may overflow in float32, or round to zero."""
    return from_document(to_document(calibrator) | {"dtype": "float32"}, "in float32, this")


def from_document(document: dict[str, Any], source: str | os.PathLike[str]) -> Calibrator:
    require_format(source, document, "a tsmix calibrator", FORMAT)
    try:
        return _calibrator(document)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} is not a tsmix calibrator: {error}") from None


def migrated(method: str, params: dict[str, Any]) -> dict[str, Any]:
    """The arrays of format 1, with those that came later set so that they change nothing."""
    if method in ("temperature_bias", "vector", "matrix"):
        return {"smoothing": 0.0} | params
    if method not in ("isotonic", "histogram") or "trust" in params or "unit" in params:
        return params
    if "knots" in params:  # they were probabilities
        probs = _numbers("knots", params["knots"], np.dtype(np.float64))
        with np.errstate(all="ignore"):
            params = params | {"knots": (np.log(probs) - np.log1p(-probs)).clip(-CERTAIN, CERTAIN)}
    return params | {"unit": 1.0, "trust": 1.0}


def to_document(calibrator: Calibrator) -> dict[str, Any]:
    require_calibrator(calibrator)
    if int(calibrator.status) == FitStatus.INVALID:
        raise ValueError("calibrator was fitted to bad values; fit it outside jit to see which")
    params = find_method(calibrator.method).compact(to_host(calibrator.params))
    if params.get("mask_gap") == np.inf:  # a trace cannot leave it out
        del params["mask_gap"]
    return {
        "format": FORMAT,
        "method": calibrator.method,
        "num_classes": calibrator.num_classes,
        "classes": calibrator.classes,
        "positive_class": calibrator.positive_class,
        "unseen": calibrator.unseen,
        "status": status_name(calibrator.status),
        "dtype": str(wide_dtype(*params.values())),
        **({} if calibrator.rules is None else {"rules": dataclasses.asdict(calibrator.rules)}),
        **({} if calibrator.inputs is None else {"inputs": dataclasses.asdict(calibrator.inputs)}),
        **params,
        **({} if calibrator.summary is None else {"summary": vars(calibrator.summary)}),
    }


def _stored_arrays(method: str, names: Collection[str]) -> dict[str, Stored]:
    arrays = dict(find_method(method).stored(names))
    if SLOPES in names or BIASES in names:
        arrays = {name: _of_two_classes(x) for name, x in arrays.items()} | _PER_LABEL
    if RATE_SCALE in names or RATE_SHIFT in names:
        arrays |= _ADAPTED
    return arrays | {name: stored for name, stored in _OPTIONAL.items() if name in names}


def _of_two_classes(array: Stored) -> Stored:
    """With several labels the file's K counts those, and the method's arrays are for no and yes."""
    array = array._replace(shape=tuple(2 if x == "K" else x for x in array.shape))
    return array._replace(allows=lambda x: x < 2) if array.holds_classes else array


def _calibrator(document: dict[str, Any]) -> Calibrator:
    method: Any = document.get("method")
    require_choice("method", method, CALIBRATORS)
    require_choice("status", document.get("status"), _STATUSES)
    require_choice("dtype", document.get("dtype"), ("float32", "float64"))
    if document["format"] == 1:
        document = migrated(method, document)
    rules, size = _rules(document.get("rules")), document.get("num_classes", "missing")
    arrays = _stored_arrays(method, document) | _arrays_of(rules)
    inputs = as_inputs(document["inputs"]) if "inputs" in document else None
    arrays |= {} if inputs is None else stored_arrays(inputs, document)
    if size is not None or any(stored.shape for stored in arrays.values()):
        require_int("num_classes", size, 2)
    params = _params(document, arrays, size, np.dtype(document["dtype"]))
    event, unseen = document.get("positive_class"), tuple(document.get("unseen", ()))
    columns = [*unseen, *(rules.pooled if rules else ()), *([] if event is None else [event])]
    if not all(type(column) is int and 0 <= column < (size or 0) for column in columns):
        raise ValueError("positive_class, unseen and pooled must be numbers of its classes")
    status = np.int32(_STATUSES[document["status"]])
    classes = _names("classes", document.get("classes"), size)
    summary = _summary(document.get("summary"), size)
    return Calibrator(params, status, method, size, classes, event, unseen, rules, inputs, summary)


def _summary(fields: Any, size: int) -> Summary | None:
    if fields is None:
        return None
    return Summary(**_params(dict(fields), Summary.stored(size), size, np.dtype(np.float64)))


def _rules(fields: Any) -> Rules | None:
    if fields is None:
        return None
    rules = Rules(**fields)
    return Rules(
        as_share("coverage", rules.coverage),
        bool(rules.per_class),
        tuple(rules.pooled),
        as_share("max_error", rules.max_error),
        _names("actions", rules.actions, len(rules.actions or ())),
    )


def _arrays_of(rules: Rules | None) -> dict[str, Stored]:
    arrays, rules = {}, rules or Rules()
    if rules.per_class:
        arrays[decisions.CLASS_THRESHOLDS] = Stored(("K",), share)
    elif rules.coverage is not None:
        arrays[decisions.SET_THRESHOLD] = Stored(allows=share)
    if rules.max_error is not None:
        arrays[decisions.MIN_CONFIDENCE] = Stored(allows=share)
    if rules.actions is not None:
        arrays[decisions.COSTS] = Stored(("K", len(rules.actions)))
    return arrays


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
    with np.errstate(over="ignore"):
        return as_array(name, value).astype(dtype)


def _names(key: str, names: Any, size: int | None) -> tuple[str, ...] | None:
    texts = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if names is not None and not (texts and len(set(names)) == len(names) == size):
        raise ValueError(f"{key} must name each {'class' if key == 'classes' else 'action'} once")
    return None if names is None else tuple(names)
