"""Calibrators as JSON files."""

import os
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from tsmix._src.atomic import write_json
from tsmix._src.calibrators.calibrator import Calibrator, require_calibrator
from tsmix._src.calibrators.methods import METHODS, find_method
from tsmix._src.calibrators.record import Params, Stored
from tsmix._src.checks import arguments
from tsmix._src.io.documents import read_json
from tsmix._src.status import FitStatus, status_name
from tsmix._src.temperature import TemperatureFit

_FORMAT = 2
_STATUSES = {status_name(status): status for status in FitStatus if status != FitStatus.INVALID}
_CLIP = {"clip": Stored(allows=lambda clip: (clip > 0) & (clip < 1))}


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
    write_json(path, _document(calibrator), indent=None)


def load_calibrator(path: str | os.PathLike[str]) -> Calibrator:
    """Reads a file from `save_calibrator` or `tsmix fit`, of this or any earlier release.

    Args:
      path: The file.

    Returns:
      The calibrator, for `apply_calibrator`.

    Raises:
      ValueError: If the file is damaged, or of a newer format; the message names the cause.
      OSError: If it cannot be read.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "calibrator.json")
      >>> tsmix.save_calibrator(path, tsmix.fit_calibrator([[4.0, 0.0]] * 4, [0, 0, 0, 1]))
      >>> tsmix.load_calibrator(path).method
      'temperature'
    """
    return load_with_classes(path)[0]


def save_with_classes(path: str, calibrator: Calibrator, classes: list[str] | None) -> None:
    write_json(path, _document(calibrator) | {"classes": classes}, indent=None)


def load_with_classes(path: str | os.PathLike[str]) -> tuple[Calibrator, list[str] | None]:
    """Also the names of the classes, in order, if the command line knew them."""
    document = read_json(path, newest=_FORMAT, what="a tsmix calibrator")
    try:
        calibrator = _calibrator(document)
        return calibrator, _classes(document.get("classes"), calibrator.num_classes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a tsmix calibrator: {error}") from None


def _document(calibrator: Calibrator) -> dict[str, Any]:
    require_calibrator(calibrator)
    if int(calibrator.status) == FitStatus.INVALID:
        raise ValueError("calibrator was fitted to bad values; fit it outside jit to see which")
    params = find_method(calibrator.method).compact(calibrator.params)
    arrays = _arrays(calibrator.method, params)
    oldest = max(arrays[name].since for name in params)  # so that older releases open what they can
    return {
        "format": oldest if calibrator.num_classes else _FORMAT,
        "method": calibrator.method,
        "num_classes": calibrator.num_classes,
        "status": status_name(calibrator.status),
        "dtype": str(arguments.wide_dtype(*params.values())),
        **{name: np.asarray(value).tolist() for name, value in params.items()},
    }


def _arrays(method: str, names: Collection[str]) -> dict[str, Stored]:
    return {**find_method(method).stored(names), **(_CLIP if "clip" in names else {})}


def _calibrator(document: dict[str, Any]) -> Calibrator:
    method: Any = document.get("method")
    arguments.require_choice("method", method, METHODS)
    arguments.require_choice("status", document.get("status"), _STATUSES)
    arguments.require_choice("dtype", document.get("dtype"), ("float32", "float64"))
    arrays, size = _arrays(method, document), document.get("num_classes", "missing")
    if size is not None or any(stored.shape for stored in arrays.values()):
        arguments.require_int("num_classes", size, 2)
    older = {name: stored for name, stored in arrays.items() if stored.since <= document["format"]}
    params = _params(
        document, older if older and older.keys() >= arrays.keys() & document else arrays, size
    )
    return Calibrator(params, jnp.int32(_STATUSES[document["status"]]), method, size)


def _params(document: dict[str, Any], arrays: dict[str, Stored], size: int) -> Params:
    params: Params = {}
    lengths: dict[str | int, int] = {"K": size}
    for name, stored in arrays.items():
        if name not in document:
            raise ValueError(f"{name} is missing")
        with np.errstate(over="ignore"):
            value = jnp.asarray(arguments.as_floats(name, document[name]).astype(document["dtype"]))
        for axis, length in zip(stored.shape, value.shape, strict=False):
            if isinstance(axis, str):
                lengths.setdefault(axis, max(length, 1))
        wanted = tuple(lengths.get(axis, axis) for axis in stored.shape)
        if value.shape != wanted:
            raise ValueError(f"{name} must have the shape {wanted}, not {value.shape}")
        found = np.asarray(value)
        allowed = np.isin(found, np.arange(size)) if stored.holds_classes else stored.allows(found)
        if not (np.isfinite(found).all() and np.all(allowed)):
            raise ValueError(f"{name} holds an impossible value")
        params[name] = value.astype(jnp.int32) if stored.holds_classes else value
    return params


def _classes(classes: Any, size: int | None) -> list[str] | None:
    texts = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    if classes is not None and not (texts and len(set(classes)) == len(classes) == size):
        raise ValueError("classes must name each class once")
    return classes
