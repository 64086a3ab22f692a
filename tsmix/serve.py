"""Apply a saved calibrator to NumPy, PyTorch or JAX arrays, or export it. It loads no JAX."""

from tsmix._src.adapters.onnx_graph import export_onnx
from tsmix._src.adapters.served import Served, load

__all__ = ["export_onnx", "load"]

Served.__module__ = __name__  # so that its pickles name no private module
