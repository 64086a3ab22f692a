"""One way to fit and to apply every calibrator."""

import dataclasses
import functools
from typing import Literal, TypeAlias, get_args

import jax

from tsmix._src.calibrators import linear, per_class
from tsmix._src.checks import arguments, validity
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Examples, as_scores, prepare
from tsmix._src.checks.faults import checked
from tsmix._src.status import FitStatus, first_status
from tsmix._src.temperature import apply_temperature, fit_rows

Method: TypeAlias = Literal[
    "temperature", "temperature_bias", "vector", "matrix", "isotonic", "histogram"
]
METHODS = get_args(Method)
_PER_CLASS = ("isotonic", "histogram")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibrator:
    """A fitted calibrator: a pytree whose `method` and `num_classes` are static.

    Attributes:
      params: The fitted arrays by name, such as `"temperature"`.
      status: A `FitStatus` value.
      method: The name given to `fit_calibrator`.
      num_classes: K.
    """

    params: dict[str, jax.Array]
    status: jax.Array
    method: Method = dataclasses.field(metadata={"static": True})
    num_classes: int = dataclasses.field(metadata={"static": True})

    @property
    def converged(self) -> jax.Array:
        """Whether a finite optimum was found."""
        return self.status == FitStatus.CONVERGED


def fit_calibrator(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    method: Method = "temperature",
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    regularization: jax.typing.ArrayLike = 1.0,
    num_bins: int = 15,
) -> Calibrator:
    """Fits a map from logits to calibrated logits, on held-out rows.

    Args:
      logits: `[..., K]`; `-inf` means probability zero.
      labels: Integers `[...]` or soft labels `[..., K]`.
      method: `"temperature"`; `"temperature_bias"`, which adds a bias per class; `"vector"`, which
        also adds a scale per class; `"matrix"` (Dirichlet calibration), which also adds a term per
        pair of classes; `"isotonic"` regression; or `"histogram"` binning.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative counts `[...]`; their sum sets how much the prior matters.
      regularization: Multiplies the method's prior; 0 removes it. `"temperature"` has none.
      num_bins: The equal-width bins of `"histogram"`.

    >>> import jax, tsmix
    >>> logits, labels = [[4.0, 0.0]] * 400, [0, 1, 1, 1] * 100
    >>> calibrator = tsmix.fit_calibrator(logits, labels, method="temperature_bias")
    >>> probs = jax.nn.softmax(tsmix.apply_calibrator(calibrator, [4.0, 0.0]))
    >>> bool(calibrator.converged), round(float(probs[1]), 2)
    (True, 0.75)
    """
    arguments.require_choice("method", method, METHODS)
    arguments.require_int("num_bins", num_bins, 1)
    strength = arguments.bounded_scalar("regularization", regularization, 0)
    examples = prepare(logits, labels, mask, weights)
    calibrator = checked(
        _fit(examples, strength, method, num_bins), examples, needs_support=method not in _PER_CLASS
    )
    if method == "isotonic" and arguments.is_concrete(calibrator.params["knots"]):
        return dataclasses.replace(calibrator, params=per_class.trimmed(calibrator.params))
    return calibrator


def apply_calibrator(calibrator: Calibrator, logits: ArrayLike) -> jax.Array:
    """The calibrated logits `[..., K]`. A row with a bad value becomes NaN.

    >>> import tsmix
    >>> calibrator = tsmix.fit_calibrator([[4.0, 0.0]] * 4, [0, 0, 0, 1])
    >>> round(float(tsmix.apply_calibrator(calibrator, [4.0, 0.0])[0]), 3)  # ln 3
    1.099
    """
    require_calibrator(calibrator)
    _, scores = as_scores(logits)
    if scores.shape[-1] != calibrator.num_classes:
        raise ValueError(
            f"logits has {scores.shape[-1]} classes, but the calibrator was fitted to "
            f"{calibrator.num_classes}"
        )
    return _apply(calibrator, scores)


def require_calibrator(calibrator: Calibrator) -> None:
    if not isinstance(calibrator, Calibrator):
        raise TypeError(
            f"calibrator must come from fit_calibrator, not be a {type(calibrator).__name__}"
        )
    if calibrator.status.ndim:
        raise ValueError("calibrator is a stack of calibrators; use jax.vmap, or pick one")


@functools.partial(jax.jit, static_argnums=(2, 3))
def _fit(
    examples: Examples, regularization: jax.Array, method: Method, num_bins: int
) -> tuple[Calibrator, jax.Array]:
    rows = examples.rows()
    if method == "temperature":
        fit = fit_rows(rows)
        params, status = {"temperature": fit.temperature}, fit.status
    elif method == "isotonic":
        params, status = per_class.fit_isotonic(rows, regularization)
    elif method == "histogram":
        params, status = per_class.fit_histogram(rows, regularization, num_bins)
    else:
        params, status = linear.fit(method, rows, regularization)
    allowed = (regularization == 0) | validity.is_positive(regularization)
    status = first_status((~allowed, FitStatus.INVALID), default=status)
    valid = status != FitStatus.INVALID
    return Calibrator(validity.poison(params, valid), status, method, rows.num_classes), valid


@jax.jit
def _apply(calibrator: Calibrator, logits: jax.Array) -> jax.Array:
    logits = arguments.widen(logits)
    params = jax.tree.map(lambda leaf: leaf.astype(logits.dtype), calibrator.params)
    if calibrator.method == "temperature":
        calibrated = apply_temperature(logits, params["temperature"])
    elif calibrator.method in _PER_CLASS:
        calibrated = per_class.apply(params, logits)
    else:
        calibrated = linear.apply(params, logits)
    return validity.poison(calibrated, validity.valid_logits(logits))
