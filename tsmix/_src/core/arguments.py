"""Conversion of arguments, and the checks that need no look at an array's values."""

import math
import numbers
import sys
from collections.abc import Collection
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tsmix._src.core.dispatch import is_concrete as is_concrete, is_jax, on_host

# An array of NumPy, JAX or PyTorch, or a nested list.
ArrayLike: TypeAlias = Any
INT32 = np.iinfo(np.int32)


def as_array(name: str, value: Any, *, copy: bool = True) -> Any:
    """A JAX or NumPy array of real numbers or booleans. Host data stays on the host.

    `copy` is that of `from_torch`.
    """
    if not is_jax(value):
        value = from_torch(name, value, copy=copy)
        try:
            value = np.asarray(value)
        except TypeError:
            if is_concrete(value):
                raise
            return sys.modules["jax"].numpy.asarray(value)  # a list that holds tracers
        except ValueError as error:
            batches = isinstance(value, list | tuple) and getattr(value[0], "ndim", 0) > 1
            cause = "tsmix.as_rows joins a list of batches" if batches else error
            raise ValueError(f"{name} must be a rectangular array: {cause}") from None
        if not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder("="))
    if not (is_floating(value) or is_integral(value)):
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}")
    return value


def from_torch(name: str, value: Any, *, copy: bool = True) -> Any:
    """A PyTorch tensor, or a list of them, in NumPy. Anything else is returned as it is.

    JAX reads a tensor's memory in place, and possibly after the call has returned. So only a
    caller that makes its own copy may do without `copy`.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(_first(value), torch.Tensor):
        return value
    if not isinstance(value, torch.Tensor):
        return [from_torch(name, item, copy=False) for item in value]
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


def as_floats(name: str, value: Any) -> Any:
    """As `as_array`, with integers made floating before JAX could wrap them to 32 bits."""
    array = as_array(name, value)
    return array if is_floating(array) else array.astype(np.float32)


def as_indices(array: Any) -> Any:
    """Saturates wide host integers: converted by JAX, 2**32 + 1 would become a valid 1."""
    if is_jax(array) or np.can_cast(array.dtype, np.int32):
        return array
    return np.clip(array, max(INT32.min, np.iinfo(array.dtype).min), INT32.max).astype(np.int32)


def as_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    if mask is None:
        return None
    mask = as_array("mask", mask)
    if mask.dtype != np.bool_ and is_jax(mask):  # its values may be unknown
        raise TypeError(
            f"mask must be boolean (True keeps an example), not {mask.dtype}, "
            "when it is a JAX array; for 0s and 1s, pass mask == 1"
        )
    require_shape("mask", mask, shape)
    if mask.dtype == np.bool_:
        return mask
    if (others := mask[(mask != 0) & (mask != 1)]).size:
        raise ValueError(
            f"mask must be boolean, or hold only 0 and 1 (1 keeps an example), but has {others[0]}"
        )
    return np.asarray(mask == 1)


def is_floating(array: Any) -> bool:
    kind = getattr(array.dtype, "kind", None)
    return kind == "f" or (kind == "V" and "float" in array.dtype.name)  # such as bfloat16


def is_integral(array: Any) -> bool:
    kind = getattr(array.dtype, "kind", "key")
    return kind in "biu" or (kind == "V" and "int" in array.dtype.name)


def wide_dtype(*arrays: Any) -> np.dtype:
    """Float32, or the widest floating dtype among the arrays, as their library computes it."""
    if not any(is_floating(array) and array.dtype.itemsize > 4 for array in arrays):
        return np.dtype(np.float32)
    return np.dtype(np.float64) if on_host(arrays) else jax_float()


def jax_float() -> np.dtype:
    """What JAX makes of a float64."""
    jax = sys.modules.get("jax")
    return np.dtype(np.float64 if jax is not None and jax.enable_x64.value else np.float32)


def widen(array: Any) -> Any:
    dtype = wide_dtype(array)
    return array if array.dtype == dtype and not is_jax(array) else array.astype(dtype)


def require_int(name: str, value: Any, minimum: float = -math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer (static under jit), not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, one value per example, not {array.shape}"
        )


def positive_scalar(name: str, value: Any) -> Any:
    """Raises for a concrete value that is not positive; a traced one is the kernel's job."""
    value = as_scalar(name, value)
    if is_concrete(value):
        limits = np.finfo(min(wide_dtype(value), jax_float()))
        if not float(limits.tiny) <= float(value) <= float(limits.max):
            raise ValueError(f"{name} must be positive and finite in {limits.dtype}, not {value}")
    return value


def bounded_scalar(name: str, value: Any, low: float, high: float = math.inf) -> Any:
    """As `positive_scalar`, for a finite value within `[low, high]`."""
    value = as_scalar(name, value)
    if is_concrete(value) and not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], not {value}")
    return value


def as_scalar(name: str, value: Any) -> Any:
    array = as_floats(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, not of shape {array.shape}; see jax.vmap")
    return array
