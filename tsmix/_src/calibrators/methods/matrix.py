"""Matrix scaling, or Dirichlet calibration (Kull et al., arXiv 1910.12656)."""

from tsmix._src.calibrators.methods import _linear

METHOD = _linear.method(
    "matrix", "matrix scaling", ("bias", "diagonal", "matrix"), rank=5, max_classes=200
)
