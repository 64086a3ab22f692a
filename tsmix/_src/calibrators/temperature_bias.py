"""A temperature, and a bias for each class."""

from tsmix._src.calibrators import linear

METHOD = linear.method("temperature_bias", "temperature with class biases", ("bias",))
