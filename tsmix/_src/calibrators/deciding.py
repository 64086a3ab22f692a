"""A calibrator with rules: how it is fitted, and `decide`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tsmix._src.calibrators.calibrator import (
    Calibrator,
    apply_calibrator,
    apply_to_rows,
    class_order,
    gathered_for,
    require_calibrator,
)
from tsmix._src.calibrators.rates import NewRates, with_rates
from tsmix._src.core import arguments, intake
from tsmix._src.core.arrays import Array, Params
from tsmix._src.core.dispatch import array_function, arrays_of, is_jax, to_host
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.decisions.promises import Promises
from tsmix._src.decisions.rules import (
    ARRAYS,
    Decisions,
    Rules,
    apply_rules,
    for_columns,
    in_shape,
    probabilities,
)


def decide(
    calibrator: Calibrator,
    logits: Scores,
    *,
    classes: Sequence[object] | None = None,
    features: Any = None,
    groups: Any = None,
) -> Decisions:
    """Calibrates logits, and applies the calibrator's rules. It works under `jit` and `vmap`.

    Args:
      calibrator: From a fit with `coverage`, `max_error` or `costs`.
      logits, classes, features, groups: The raw model's, as for `apply_calibrator`.

    Returns:
      The `Decisions`. Their classes are in the order of the caller's columns.

    Raises:
      ValueError: If the calibrator has no rule, and as for `apply_calibrator`.

    Example:
      >>> import tsmix
      >>> logits, labels = [[9.0, 0.0]] * 400, [0, 0, 0, 1] * 100
      >>> calibrator = tsmix.fit_calibrator(logits, labels, coverage=0.9, costs=[[0, 1], [5, 0]])
      >>> decisions = tsmix.decide(calibrator, [9.0, 0.0])
      >>> decisions.sets.tolist(), int(decisions.predicted), int(decisions.action)
      ([True, True], 0, 1)
    """
    require_rules(calibrator)
    given = gathered_for(calibrator, logits, classes=classes, features=features, groups=groups)
    return decide_calibrated(calibrator, apply_calibrator(calibrator, given))


def decide_calibrated(calibrator: Calibrator, calibrated: Predictions) -> Decisions:
    """For what `apply_calibrator` gave."""
    order = class_order(calibrator, intake.as_names(calibrated.classes, calibrated.num_classes))
    params = {name: calibrator.params[name] for name in ARRAYS if name in calibrator.params}
    params = params if is_jax(calibrated.scores) else to_host(params)
    if order is not None:
        params = for_columns(arrays_of(*params.values()), params, np.argsort(order))
    return _decide(params, calibrated.scores, calibrator.multilabel)


def require_rules(calibrator: Calibrator) -> None:
    require_calibrator(calibrator)
    if calibrator.rules is None:
        raise ValueError(
            "the calibrator has no rule; fit it with `coverage`, `max_error` or `costs`"
        )


@array_function(like=lambda params, calibrated, multilabel: calibrated, static_argnums=2)
def _decide(params: Params, calibrated: Array, multilabel: bool) -> Decisions:
    xp, flat = arrays_of(calibrated), calibrated.reshape(-1, calibrated.shape[-1])
    params = {name: xp.astype(value, flat.dtype) for name, value in params.items()}

    def of_block(block: Array) -> Decisions:
        return apply_rules(xp, params, block, multilabel)

    found = NUMPY.map_rows(of_block, flat) if xp is NUMPY else of_block(flat)
    return in_shape(xp, found, calibrated.shape[:-1])


def fit_with_rules(
    fit: Callable[[Predictions], Calibrator],
    rows: Predictions,
    rules: Rules | None,
    costs: Params,
    real: NewRates | None,
) -> tuple[Calibrator, Predictions | None]:
    """For admitted rows. With the calibrator come the rows that were kept from its fit, if any."""
    promises = Promises(rows, rules) if rules and rules.has_promise else None
    calibrator = fit(promises.fitted if promises else rows)
    thresholds: Params = {}
    if real is not None:
        calibrator = with_rates(calibrator, real.rates)
    if promises:
        weighted = real.weighted if real else lambda rows: rows
        rules, thresholds = promises.keep(functools.partial(_probabilities, calibrator), weighted)
    dtype = arguments.wide_dtype(*calibrator.params.values())
    arrays = {name: np.asarray(value, dtype) for name, value in (costs | thresholds).items()}
    calibrator = dataclasses.replace(calibrator, params=calibrator.params | arrays, rules=rules)
    return calibrator, promises.spare if promises else None


def _probabilities(calibrator: Calibrator, rows: Predictions) -> np.ndarray:
    with np.errstate(all="ignore"):
        of_block = functools.partial(probabilities, NUMPY, multilabel=rows.multilabel)
        return NUMPY.map_rows(of_block, apply_to_rows(calibrator, rows).scores)
