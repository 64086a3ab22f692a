"""Vector scaling: a scale and a bias for each class."""

from tsmix._src.calibrators import linear

METHOD = linear.method("vector", "vector scaling", ("bias", "diagonal"))
