"""Vector scaling: a scale and a bias for each class."""

from tsmix._src.calibrators.methods import _linear

METHOD = _linear.method("vector", "vector scaling", ("bias", "diagonal"), rank=3)
