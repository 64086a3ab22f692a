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
MEMBERS = tuple(name for name, method in _RECORDS.items() if method.blend is None)
CALIBRATORS: tuple[str, ...] = tuple(
    x.name for x in sorted(_RECORDS.values(), key=lambda x: x.rank) if x.stands_alone
)
