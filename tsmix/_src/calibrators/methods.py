"""The one list of calibrators. Each name is a module here, whose `METHOD` is its record.

Nothing is imported until a record is asked for, so that `--help` need not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tsmix._src.calibrators.record import Method

# Simplest first: of those that do equally well, `diagnose` names the earliest.
METHODS = (
    "temperature",
    "temperature_bias",
    "curve",
    "vector",
    "overlap",
    "matrix",
    "isotonic",
    "histogram",
    "auto",
)


def find_method(name: str) -> "Method":
    return importlib.import_module(f"{__package__}.{name}").METHOD
