"""A temperature, and a bias for each class."""

from tsmix._src.calibrators.methods import _linear

METHOD = _linear.method("temperature_bias", "temperature with class biases", ("bias",), rank=1)
