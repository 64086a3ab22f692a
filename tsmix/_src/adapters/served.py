"""A stored calibrator as a function of any library's arrays.

Whoever has a tensor has imported PyTorch; we do so only for `torch_module`.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from tsmix._src.calibrators import stored
from tsmix._src.calibrators.calibrator import (
    Calibrator,
    apply_calibrator,
    by_rows,
    calibrate,
    checked_scores,
    class_order,
    require_size,
)
from tsmix._src.calibrators.deciding import decide, require_rules
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.terms import inputs as terms
from tsmix._src.calibrators.terms.inputs import Extra, Inputs
from tsmix._src.core import arguments, intake
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.dispatch import is_jax
from tsmix._src.core.predictions import Predictions
from tsmix._src.decisions.rules import Decisions, apply_rules, for_columns

_SEEN_ROWS = 64  # are copied to the host, to tell probabilities from logits


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """Reads a calibrator as a function from logits to calibrated logits. It never imports JAX.

    The function takes `[..., K]` logits, in which `-inf` means probability zero. It gives an array
    of the same library, shape and device, in float32, or in float64 if the logits are. Gradients
    pass through it, and it works under `torch.export`, `torch.compile` and `jax.jit`. A row with a
    bad value becomes NaN. Another K than the calibrator's is a `ValueError`, and so are
    probabilities in place of logits. Its keywords `classes`, `features` and `groups` are those of
    `apply_calibrator`.

    Args:
      path: A file from `save_calibrator` or `tsmix fit`, of this or any earlier release.

    Returns:
      The function. Its attribute `classes` is the names of the K columns in order, if the file
      has them, and otherwise None. If the calibrator has rules, its method `decide` takes the same
      arguments and gives `Decisions`, and `actions` names the actions.

    Raises:
      ValueError: If the file is damaged, or of a newer format; the message names the cause.
      OSError: If it cannot be read.

    Example:
      >>> import pathlib, tempfile, numpy as np, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "calibrator.json")
      >>> tsmix.save_calibrator(path, tsmix.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]))
      >>> calibrate = tsmix.serve.load(path)
      >>> calibrate(np.array([[4.0, 0.0]])).round(3)  # ln 3
      array([[1.099, 0.   ]])
    """
    return Served(stored.load_calibrator(path))


def torch_module(path: Calibrator | str | os.PathLike[str]) -> Any:
    """Reads a calibrator as a `torch.nn.Module`, to keep inside a model. It imports PyTorch.

    It is called as the function from `load` is. Its arrays are buffers, so they follow `.to()` and
    are part of a `state_dict`. They stay in float32 when the model is cast to half precision.

    Args:
      path: A file from `save_calibrator` or `tsmix fit`; or the calibrator itself.

    Returns:
      The module, with `classes`, `actions` and `decide` as for `load`.

    Raises:
      ValueError: If the file is damaged, or of a newer format.
      OSError: If it cannot be read.

    Example:
      >>> import torch, tsmix  # doctest: +SKIP
      >>> layer = tsmix.serve.torch_module("calibrator.json")  # doctest: +SKIP
      >>> model = torch.nn.Sequential(torch.nn.Linear(16, 3), layer)  # doctest: +SKIP
    """
    return Served(stored.in_float32(stored.as_calibrator(path))).as_module()


class Served:
    def __init__(self, calibrator: Calibrator) -> None:
        self.classes = None if calibrator.classes is None else list(calibrator.classes)
        self.actions = calibrator.rules.actions if calibrator.rules else None
        self._calibrator = calibrator
        self._copies: dict[tuple, Params] = {}
        # A strict export keeps tensors as constants, and loses the values of NumPy's arrays.
        self._tensors = calibrator.params
        torch = sys.modules.get("torch")
        if torch is not None:
            with torch.inference_mode(False):
                self._tensors = {name: torch.from_numpy(x) for name, x in self._tensors.items()}

    def __repr__(self) -> str:
        method, size = self._calibrator.method, self._calibrator.num_classes
        return f"<tsmix calibrator {method!r} for {size or 'any number of'} classes>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a file does, with its format's version."""
        return stored.to_document(self._calibrator)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_params" in state:  # from release 0.1.0, whose arrays may be those of format 1
            head = {"format": 1, "method": state["_method"], "num_classes": state["_size"]}
            dtype = str(arguments.wide_dtype(*state["_params"].values()))
            rest = {"classes": state["classes"], "status": "converged", "dtype": dtype}
            state = head | rest | state["_params"]
        Served.__init__(self, stored.from_document(state, "the pickle"))

    def __call__(self, logits: Any, **known: Any) -> Any:
        placed = self._in_their_library(logits)
        if placed is not None:
            return self._calibrate(*placed, **known)
        calibrated = apply_calibrator(self._calibrator, logits, **known)
        is_wide = not is_jax(calibrated) and getattr(logits, "dtype", np.float64) == np.float64
        return calibrated.astype(np.float64) if is_wide else calibrated

    def decide(self, logits: Any, **known: Any) -> Decisions:
        """As `tsmix.decide`, with arrays of the logits' own library."""
        require_rules(self._calibrator)
        placed = self._in_their_library(logits)
        if placed is None:
            return decide(self._calibrator, logits, **known)
        xp, params, logits = placed
        calibrated, size = self._calibrate(*placed, **known), logits.shape[-1]
        order = class_order(self._calibrator, intake.as_names(known.get("classes"), size))
        if order is not None:
            params = for_columns(xp, params, xp.argsort(xp.asarray(order, device=logits.device)))
        multilabel = self._calibrator.multilabel
        return by_rows(xp, lambda rows: apply_rules(xp, params, rows, multilabel), calibrated)

    def as_module(self) -> Any:
        from tsmix._src.adapters.torch_layer import CalibratorLayer

        return CalibratorLayer(self, self._calibrator.params)

    def _in_their_library(self, logits: Any) -> tuple[Arrays, Params, Array] | None:
        """The library, the parameters and the logits as floats; None for NumPy and JAX."""
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(logits, torch.Tensor):
            return self._in_torch(logits)
        is_ours = is_jax(logits) or isinstance(logits, np.ndarray | np.generic)
        return None if is_ours or not is_array_api_obj(logits) else self._in_the_standard(logits)

    def _in_the_standard(self, logits: Array) -> tuple[Arrays, Params, Array]:
        xp = Arrays(array_namespace(logits))
        self._check(logits, real=not xp.isdtype(logits.dtype, "complex floating"))
        dtype = xp.float64 if logits.dtype == xp.float64 else xp.float32
        wide = xp.astype(logits, dtype, copy=False)
        params = {
            name: xp.asarray(x, dtype=dtype if x.dtype.kind == "f" else None, device=wide.device)
            for name, x in self._calibrator.params.items()
        }
        return xp, params, wide

    def _in_torch(self, logits: Array) -> tuple[Arrays, Params, Array]:
        import array_api_compat.torch as namespace

        torch = sys.modules["torch"]
        self._check(logits, real=not logits.is_complex())
        rows = logits.reshape(-1, logits.shape[-1])
        dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
        wide = rows.to(dtype).reshape(logits.shape)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # its tensors are not to keep
            return _TorchArrays(namespace), self._like(wide), wide
        self._refuse_probabilities(rows)
        return _TorchArrays(namespace), self._placed(wide), wide

    def _check(self, logits: Array, real: bool) -> None:
        """What can be said of an array whose values cannot be seen."""
        if not real:
            raise TypeError(f"logits must hold real numbers, not {logits.dtype}")
        if logits.ndim == 0 or logits.shape[-1] < 2:
            raise ValueError(
                f"logits must have shape [..., K] with K >= 2, not {tuple(logits.shape)}; "
                "for one binary score z per example, give the two logits (0, z)"
            )
        require_size(self._calibrator, logits.shape[-1])

    def _calibrate(
        self,
        xp: Arrays,
        params: Params,
        logits: Array,
        *,
        classes: Sequence[object] | None = None,
        features: Any = None,
        groups: Any = None,
    ) -> Array:
        """For what `_in_their_library` gave."""
        calibrator, method = self._calibrator, find_method(self._calibrator.method)
        terms.require_inputs(calibrator.inputs, features, groups)
        order = class_order(calibrator, intake.as_names(classes, logits.shape[-1]))
        if order is not None:
            columns = xp.asarray(order, device=logits.device)
            logits = xp.take(logits, columns, axis=-1)
        if calibrator.inputs is not None:
            logits = _combined(xp, calibrator.inputs, params, logits, features, groups)
        logits = by_rows(xp, lambda rows: calibrate(xp, method, params, rows), logits)
        return logits if order is None else xp.take(logits, xp.argsort(columns), axis=-1)

    def _refuse_probabilities(self, rows: Array) -> None:
        if rows.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
            return
        try:
            if (rows[:1] < 0).any():  # which clears nearly all real logits
                return
            seen = arguments.from_torch("logits", rows[:_SEEN_ROWS])
        except (RuntimeError, TypeError):  # no values, as on the meta device or under `torch.vmap`
            return
        checked_scores(self._calibrator, Predictions(seen))

    def _placed(self, rows: Array) -> Params:
        """The parameters are copied to each device once."""
        torch, key = sys.modules["torch"], (rows.device, rows.dtype)
        if key not in self._copies:
            with torch.inference_mode(False):  # or a later call could have no gradient
                params = self._like(rows)
            if any(type(x) is not torch.Tensor for x in params.values()):
                return params
            self._copies[key] = params
        return self._copies[key]

    def _like(self, rows: Array) -> Params:
        torch = sys.modules["torch"]
        tensors = {name: torch.as_tensor(x) for name, x in self._tensors.items()}
        return {  # cast first, since some devices have no float64
            name: x.to(rows.dtype if x.is_floating_point() else torch.int64).to(rows.device)
            for name, x in tensors.items()
        }


def _combined(
    xp: Arrays, inputs: Inputs, params: Params, logits: Array, features: Any, groups: Any
) -> Array:
    """The sum of the terms."""
    members = None
    if inputs.num_members:
        terms.require_members(inputs, tuple(logits.shape), inputs.member_axis)
        members = xp.moveaxis(logits, inputs.member_axis, -2)
        logits = xp.mean_of_members(members)
    if features is not None and not isinstance(features, type(logits)):
        features = xp.asarray(features, device=logits.device)
    if isinstance(groups, type(logits)):
        groups = terms.places_of_numbers(xp, inputs, groups)
    elif groups is not None:
        places = np.asarray(terms.places_of_groups(inputs, groups), np.int64)
        groups = xp.asarray(places, device=logits.device)
    extra = Extra(features, groups, members)
    terms.require_shapes(inputs, tuple(logits.shape[:-1]), extra)
    combine = functools.partial(terms.combine, xp, terms.own_terms(params))
    return by_rows(xp, combine, logits, **extra._asdict())


class _TorchArrays(Arrays):
    def stop_gradient(self, values: Array) -> Array:
        return values.detach()

    def log_softmax(self, logits: Array) -> Array:
        return logits.log_softmax(-1)

    def add_at(self, target: Array, rows: Array, values: Array) -> Array:
        if sys.modules["torch"].jit.is_tracing():  # whose ONNX export drops repeated rows
            return super().add_at(target, rows, values)
        return target.index_add(0, rows, values)

    def expm1(self, values: Array) -> Array:
        if sys.modules["torch"].jit.is_tracing():  # whose ONNX export has no `expm1`
            return (values / 2).tanh() * (values.exp() + 1)
        return values.expm1()

    def take_along_axis(self, values: Array, index: Array, axis: int) -> Array:
        return values.gather(axis, index)  # `take_along_dim` would fix the batch size of an export

    def matmul(self, first: Array, second: Array) -> Array:
        torch, device = sys.modules["torch"], first.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return first @ second
        with torch.autocast(device, enabled=False):  # which would multiply in half precision
            return first @ second
