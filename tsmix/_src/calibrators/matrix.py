"""Matrix scaling, or Dirichlet calibration (Kull et al., arXiv 1910.12656)."""

from tsmix._src.calibrators import linear

METHOD = linear.method("matrix", "matrix scaling", ("bias", "diagonal", "matrix"), max_classes=200)
