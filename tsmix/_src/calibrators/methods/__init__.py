"""The one list of calibrators: each module here whose name is plain has a record, `METHOD`.

No array library is imported here, so that `--help` is quick and `tsmix.serve` needs no JAX.
"""

import importlib
import pkgutil

from tsmix._src.calibrators.record import Method


def find_method(name: str) -> Method:
    return _RECORDS[name]


_NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
_RECORDS = {name: importlib.import_module(f"{__name__}.{name}").METHOD for name in _NAMES}
METHODS: tuple[str, ...] = tuple(sorted(_NAMES, key=lambda name: _RECORDS[name].rank))
