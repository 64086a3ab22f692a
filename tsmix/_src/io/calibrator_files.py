"""Calibrators as JSON files."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.atomic import write_json
from tsmix._src.calibrators.calibrator import Calibrator, require_calibrator
from tsmix._src.calibrators.methods import find_method
from tsmix._src.checks import arguments
from tsmix._src.io.calibrator_format import FORMAT, read_calibrator, stored_arrays
from tsmix._src.status import FitStatus, status_name
from tsmix._src.temperature import TemperatureFit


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
    file = read_calibrator(path, jax.dtypes.canonicalize_dtype)
    params = {name: jnp.asarray(value) for name, value in file.params.items()}
    return Calibrator(params, jnp.int32(file.status), file.method, file.num_classes), file.classes


def _document(calibrator: Calibrator) -> dict[str, Any]:
    require_calibrator(calibrator)
    if int(calibrator.status) == FitStatus.INVALID:
        raise ValueError("calibrator was fitted to bad values; fit it outside jit to see which")
    params = find_method(calibrator.method).compact(calibrator.params)
    arrays = stored_arrays(calibrator.method, params)
    oldest = max(arrays[name].since for name in params)  # so that older releases open what they can
    return {
        "format": oldest if calibrator.num_classes else FORMAT,
        "method": calibrator.method,
        "num_classes": calibrator.num_classes,
        "status": status_name(calibrator.status),
        "dtype": str(arguments.wide_dtype(*params.values())),
        **{name: np.asarray(value).tolist() for name, value in params.items()},
    }
