"""What a calibrator is asked to decide, and how its probabilities become those decisions.

The rules' arrays are among the calibrator's `params`, so they go wherever its own do.
"""

import dataclasses
import math
from typing import Any

from tsmix._src.core import arguments
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.pytrees import pytree
from tsmix._src.decisions.costs import as_costs

SET_THRESHOLD, CLASS_THRESHOLDS = "set_threshold", "class_thresholds"
MIN_CONFIDENCE, COSTS = "min_confidence", "costs"
ABSENT = "absent_options"  # marks a calibrator for which -inf is an option that the row lacks
THRESHOLDS = SET_THRESHOLD, CLASS_THRESHOLDS, MIN_CONFIDENCE
ARRAYS = *THRESHOLDS, COSTS, ABSENT
BY_CLASS = CLASS_THRESHOLDS, COSTS  # their first axis is the classes


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a calibrator decides, and what it promises. What was not asked for is None.

    Attributes:
      coverage: How often a set holds the true class.
      per_class: Whether that holds within each class.
      pooled: With `per_class`, the columns that had too few rows for a promise of their own.
      max_error: The share of the answers that may be wrong.
      actions: The names of the columns of the costs.
    """

    coverage: float | None = None
    per_class: bool = False
    pooled: tuple[int, ...] = ()
    max_error: float | None = None
    actions: tuple[str, ...] | None = None

    @property
    def has_promise(self) -> bool:
        """Whether some rows must be kept from the fit, to set a threshold."""
        return self.coverage is not None or self.max_error is not None


@pytree
@dataclasses.dataclass(frozen=True)
class Decisions:
    """The result of `decide`. The field of a rule that the calibrator lacks is None.

    A row with a bad value is predicted as -1. Its set is empty, it is not answered, and its action
    is -1.

    Attributes:
      predicted: Integers `[...]`: the likeliest class after calibration. None with `multilabel`.
      sets: Booleans `[..., K]`: the classes in each row's set.
      answered: Booleans `[...]`: whether to answer with `predicted`, or else to abstain.
      action: Integers `[...]`: the action of the least expected cost, as a column of the costs.
    """

    predicted: Array = None
    sets: Array = None
    answered: Array = None
    action: Array = None


def as_rules(
    rows: Predictions, coverage: Any, per_class: bool, max_error: Any, costs: Any
) -> tuple[Rules | None, Params]:
    """A caller's arguments, checked; and the costs, in the order of the rows' classes."""
    if per_class and coverage is None:
        raise ValueError("`per_class` needs `coverage`")
    for name, value in ("max_error", max_error), ("costs", costs):
        if rows.multilabel and value is not None:
            raise ValueError(
                f"`{name}` is for one answer a row, which `multilabel` rows do not have; give "
                "`coverage` for sets of labels, or fit one label alone"
            )
    matrix, actions = (None, None) if costs is None else as_costs(costs, rows)
    coverage, max_error = as_share("coverage", coverage), as_share("max_error", max_error)
    rules = Rules(coverage, bool(per_class), (), max_error, actions)
    return None if rules == Rules() else rules, {} if matrix is None else {COSTS: matrix}


def as_share(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not 0 < arguments.as_scalar(name, value) < 1:
        raise ValueError(f"`{name}` must be a share between 0 and 1, not {value}")
    return float(str(value))  # as it was typed, if it is a float32


def probabilities(xp: Arrays, calibrated: Array, multilabel: bool) -> Array:
    return 1 / (1 + xp.exp(-calibrated)) if multilabel else xp.softmax(calibrated)


def apply_rules(xp: Arrays, params: Params, calibrated: Array, multilabel: bool) -> Decisions:
    """In any array library, on `[N, K]` calibrated logits. A bad row's are all NaN."""
    probs = probabilities(xp, calibrated, multilabel)
    found = {}

    def largest(values: Array) -> Array:
        return xp.where(probs[:, 0] >= 0, xp.argmax(values, axis=1), -1)

    if not multilabel:
        found["predicted"] = largest(calibrated)
    if SET_THRESHOLD in params:
        found["sets"] = probs >= params[SET_THRESHOLD]
    if CLASS_THRESHOLDS in params:
        found["sets"] = probs >= params[CLASS_THRESHOLDS][None, :]
    if "sets" in found and ABSENT in params:  # a threshold may be 0
        found["sets"] = found["sets"] & (calibrated > -math.inf)
    if MIN_CONFIDENCE in params:
        found["answered"] = xp.any(probs >= params[MIN_CONFIDENCE], axis=1)
    if COSTS in params:
        found["action"] = largest(-xp.matmul(probs, params[COSTS]))
    return Decisions(**found)


def for_columns(xp: Arrays, params: Params, classes: Array) -> Params:
    """For columns that hold those of the calibrator's classes."""
    return params | {x: xp.take(params[x], classes, axis=0) for x in BY_CLASS if x in params}
