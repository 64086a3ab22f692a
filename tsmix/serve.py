"""Apply a saved calibrator to NumPy, PyTorch or JAX arrays. It loads no JAX."""

from tsmix._src.serving.served import load

__all__ = ["load"]
