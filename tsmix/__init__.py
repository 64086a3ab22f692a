"""Calibration in JAX: d-Mixup, temperature scaling, calibrators and metrics.

Each name imports only what it needs, when it is first used. So do the modules `data`, `models`,
`plot`, `serve`, `sklearn`, `storage`, `theory` and `training`.
"""

import importlib as _importlib
import typing as _typing

import lazy_loader as _lazy_loader

__version__ = "0.2.0"
_MODULES = ("data", "models", "plot", "serve", "storage", "theory", "training")
_OPTIONAL = ("sklearn",)  # kept out of dir(), or help(tsmix) would need them installed
_find, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> _typing.Any:
    if name in _MODULES + _OPTIONAL:
        return _importlib.import_module(f"{__name__}.{name}")
    return _find(name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
