"""The one list of methods: each module here whose name is plain has some records, `METHODS`."""

import importlib
import pkgutil

from tsmix._src.calibrators.method import Method


def find_method(name: str) -> Method:
    return _RECORDS[name]


_RECORDS = {
    method.name: method
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
    for method in importlib.import_module(f"{__name__}.{module.name}").METHODS
}
CALIBRATORS: tuple[str, ...] = tuple(sorted(_RECORDS, key=lambda name: _RECORDS[name].rank))
