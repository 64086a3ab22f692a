"""PyTorch tensors as NumPy arrays. Whoever has a tensor has imported PyTorch; we never do."""

import sys
from typing import Any

import ml_dtypes


def to_numpy(name: str, value: Any, *, copy: bool = True) -> Any:
    """Converts a tensor, or a list of them. Anything else is returned as it is.

    JAX reads a tensor's memory in place, and possibly after the call has returned. So only a
    caller that makes its own copy may do without `copy`.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(_first(value), torch.Tensor):
        return value
    if not isinstance(value, torch.Tensor):
        return [to_numpy(name, item, copy=False) for item in value]
    try:
        tensor = value.detach().to_dense().to("cpu", copy=copy)
        if tensor.dtype == torch.bfloat16:  # which NumPy itself does not know
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        if tensor.is_floating_point() and tensor.element_size() == 1:
            tensor = tensor.float()
        return tensor.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{name} is a tensor whose values cannot be read: {error}") from None


def _first(value: Any) -> Any:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value
