"""Apply a saved calibrator to NumPy, PyTorch or JAX arrays, or export it. It loads no JAX."""

from tsmix._src.adapters.onnx_graph import export_onnx
from tsmix._src.adapters.pretrained import fold_into
from tsmix._src.adapters.served import Served, load, torch_module

__all__ = ["export_onnx", "fold_into", "load", "torch_module"]

Served.__module__ = __name__  # so that its pickles name no private module
