"""One way to fit and to apply every calibrator."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from tsmix._src.calibrators import kernels
from tsmix._src.calibrators.fits.multilabel import pool
from tsmix._src.calibrators.labels import effective_rows
from tsmix._src.calibrators.methods import METHODS, find_method
from tsmix._src.calibrators.multilabel import SLOPES
from tsmix._src.calibrators.record import Settings
from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import as_scores, prepare
from tsmix._src.checks.faults import checked
from tsmix._src.padding import CHEAP, COSTLY, padded
from tsmix._src.status import FitStatus


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibrator:
    """A fitted calibrator: a pytree whose `method` and `num_classes` are static.

    Attributes:
      params: The fitted arrays by name, such as `"temperature"`.
      status: A `FitStatus` value.
      method: The name given to `fit_calibrator`.
      num_classes: K; or None for a saved `TemperatureFit`, which serves any K.
    """

    params: dict[str, jax.Array]
    status: jax.Array
    method: str = dataclasses.field(metadata={"static": True})
    num_classes: int | None = dataclasses.field(metadata={"static": True})

    @property
    def converged(self) -> jax.Array:
        """Whether a finite optimum was found."""
        return self.status == FitStatus.CONVERGED

    @property
    def multilabel(self) -> bool:
        """Whether it maps the log-odds of `num_classes` labels, and not the logits of classes."""
        return SLOPES in self.params

    @property
    def blend(self) -> dict[str, float]:
        """What `"auto"` chose: each member's share of the probabilities, the largest first.

        A name such as `"curve+vector"` is one method after another. For any other calibrator,
        this is its own method with a share of 1.
        """
        blend = find_method(self.method).blend
        return blend(self.params) if blend else {self.method: 1.0}


def fit_calibrator(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    method: str = "temperature",
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    regularization: jax.typing.ArrayLike = 1.0,
    num_bins: int = 15,
    multilabel: bool = False,
) -> Calibrator:
    """Fits a map from logits to calibrated logits, on rows that the model was not trained on.

    Args:
      logits: `[..., K]`; `-inf` means probability zero.
      labels: Integers `[...]` or soft labels `[..., K]`.
      method: One of `CALIBRATORS`. If in doubt take `"auto"`, which blends the others by
        cross-validation. `"temperature"` divides the logits by one number. `"curve"` bends all
        log-probabilities alike, and keeps the predicted class. `"overlap"` learns which classes
        share their mass. `"temperature_bias"` adds a bias per class, `"vector"` also a scale per
        class, and `"matrix"` also a term per pair of classes. `"isotonic"` regression and
        `"histogram"` binning give each class a free curve.
      mask: Booleans `[...]`; false leaves a row out.
      weights: Non-negative counts `[...]`; their sum sets how much the prior matters.
      regularization: Multiplies the method's prior; 0 removes it. `"temperature"` has none.
      num_bins: The equal-width bins of `"histogram"`.
      multilabel: Whether each column is a yes-or-no forecast of its own. `logits` are then log-odds
        `[..., L]`, here and in `apply_calibrator`, and `labels` are 0 or 1 in the same shape. The
        method is shared by all labels. With any but `"temperature"`, each label first gets its own
        slope and bias, for which a rare label leans on the others.

    Returns:
      The calibrator, for `apply_calibrator` and `save_calibrator`.

    Raises:
      ValueError: For a bad value or no example; with `"temperature"`, also for a true class of
        probability zero. Under a trace the arrays are NaN instead, and the status `INVALID`.
      TypeError: If `"auto"` or several labels are fitted under a trace. They run on the host.

    Warns:
      UserWarning: If the weights are too small to be counts, so that the prior would swamp them.

    Example:
      >>> import jax, tsmix
      >>> logits, labels = [[4.0, 0.0]] * 400, [0, 1, 1, 1] * 100
      >>> calibrator = tsmix.fit_calibrator(logits, labels, method="temperature_bias")
      >>> probs = jax.nn.softmax(tsmix.apply_calibrator(calibrator, [4.0, 0.0]))
      >>> bool(calibrator.converged), round(float(probs[1]), 2)
      (True, 0.75)
    """
    arguments.require_choice("method", method, METHODS)
    record = find_method(method)
    strength = arguments.bounded_scalar("regularization", regularization, 0)
    settings = Settings(strength, arguments.require_int("num_bins", num_bins, 1))
    if multilabel:
        terms, (pairs, outcomes, shares) = pool(
            (logits, labels, mask, weights), record, float(strength)
        )
        options: Any = {"method": method, "regularization": strength, "num_bins": num_bins}
        shared = fit_calibrator(pairs, outcomes, weights=shares, **options)
        params = shared.params | jax.device_put(terms)
        return Calibrator(params, shared.status, method, len(terms[SLOPES]))
    examples = prepare(logits, labels, mask, weights)
    rows = kernels.weighted_rows(padded(examples, CHEAP if method == "temperature" else COSTLY))
    concrete = all(map(arguments.is_concrete, jax.tree.leaves((rows, settings))))
    if record.from_folds is None:
        params, status = kernels.fit(record, rows, settings)
    elif concrete:
        valid_rows = checked((rows, kernels.are_valid(rows, settings)), examples)
        params, status = record.fit(jax.device_get(valid_rows), settings)
    else:
        raise TypeError(
            f"method={method!r} cross-validates on the host, and cannot be fitted under jit, "
            "vmap or grad; fit it outside them, and apply_calibrator will work in all three"
        )
    checked((params, status != FitStatus.INVALID), examples, needs_support=record.needs_support)
    if concrete and arguments.is_concrete(status):
        params = record.compact(params)
        if weights is not None and record.has_prior and strength > 0:
            _warn_unless_counts(np.asarray(rows.weights, np.float64))
    return Calibrator(params, status, method, examples.num_classes)


def apply_calibrator(calibrator: Calibrator, logits: ArrayLike) -> jax.Array:
    """Calibrates logits. It works under `jit` and `vmap` with every method.

    Args:
      calibrator: From `fit_calibrator` or `load_calibrator`.
      logits: `[..., K]`; `-inf` means probability zero.

    Returns:
      The calibrated logits `[..., K]`, in float32 or wider. A row with a bad value becomes NaN.

    Raises:
      ValueError: If K is not the calibrator's.
      TypeError: If `calibrator` is something else.

    Example:
      >>> import tsmix
      >>> calibrator = tsmix.fit_calibrator([[4.0, 0.0]] * 4, [0, 0, 0, 1])
      >>> round(float(tsmix.apply_calibrator(calibrator, [4.0, 0.0])[0]), 3)  # ln 3
      1.099
    """
    require_calibrator(calibrator)
    _, scores = as_scores(logits)
    if calibrator.num_classes not in (None, scores.shape[-1]):
        raise ValueError(
            f"logits has {scores.shape[-1]} classes, but the calibrator was fitted to "
            f"{calibrator.num_classes}"
        )
    return kernels.apply(find_method(calibrator.method), calibrator.params, scores)


def require_calibrator(calibrator: Calibrator) -> None:
    if not isinstance(calibrator, Calibrator):
        raise TypeError(
            f"calibrator must come from fit_calibrator, not be a {type(calibrator).__name__}"
        )
    if calibrator.status.ndim:
        raise ValueError("calibrator is a stack of calibrators; use jax.vmap, or pick one")


def _warn_unless_counts(weights: np.ndarray) -> None:
    total, rows = weights.sum(), np.count_nonzero(weights)
    if total < effective_rows(weights) / 2:
        warnings.warn(
            f"weights are counts, and these {rows:,} rows count as only {total:.3g}, so the prior "
            f"outweighs them; multiply the weights by {rows / total:.3g}, for a mean of 1",
            stacklevel=3,
        )
