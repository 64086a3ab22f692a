"""Pickles from release 0.1.0 look for `serving.served.Served` and `serving.pytorch`."""

import sys

from tsmix._src.adapters import served


class TorchCalibrator:
    """It held copies of the arrays, which `Served` makes again."""


sys.modules[f"{__name__}.served"] = served
sys.modules[f"{__name__}.pytorch"] = sys.modules[__name__]
