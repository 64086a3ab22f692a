"""Tables of costs: `[true class, action]`."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsmix._src.core import arguments, intake
from tsmix._src.core.predictions import Predictions

_LARGEST = 1e30


def as_costs(costs: Any, rows: Predictions) -> tuple[np.ndarray, tuple[str, ...]]:
    """The matrix, in the order of the rows' classes; and the names of its actions."""
    if hasattr(costs, "to_dict") and hasattr(costs, "index"):  # a DataFrame
        costs = costs.to_dict("index")
    actions = None
    if isinstance(costs, Mapping):
        costs, actions = _by_name(costs, rows)
    matrix = np.asarray(arguments.as_array("`costs`", costs), np.float64)
    if matrix.ndim != 2 or len(matrix) != rows.num_classes or matrix.shape[1] < 2:
        raise ValueError(
            f"`costs` must have a row for each of the {rows.num_classes} classes, and a column for "
            f"each of two or more actions, not the shape {matrix.shape}"
        )
    if not (np.abs(matrix) < _LARGEST).all():
        raise ValueError("`costs` must be finite; to forbid an action, give it a large cost")
    return matrix, actions or tuple(map(str, range(matrix.shape[1])))


def _by_name(costs: Mapping, rows: Predictions) -> tuple[Any, tuple[str, ...] | None]:
    names, lines = list(map(str, costs)), list(costs.values())
    order = _order(rows, names)
    if not all(isinstance(line, Mapping) for line in lines):
        return [lines[place] for place in _required(order, rows, names)], None
    if any(line.keys() != lines[0].keys() for line in lines):
        raise ValueError("`costs` must name the same actions for every class")
    keys = list(lines[0]) if lines else []
    matrix = arguments.as_array("`costs`", [[line[key] for key in keys] for line in lines])
    if order is None and _order(rows, list(map(str, keys))) is not None:  # a row for each action
        return matrix.T[_order(rows, list(map(str, keys)))], tuple(names)
    return matrix[_required(order, rows, names)], tuple(map(str, keys))


def _order(rows: Predictions, names: list[str]) -> np.ndarray | None:
    """Where each class is among the names; None unless they are the classes."""
    try:
        order = intake.matching_order(rows.class_names, names)
    except ValueError:
        return None
    return np.arange(len(names)) if order is None else order


def _required(order: np.ndarray | None, rows: Predictions, names: list[str]) -> np.ndarray:
    if order is not None:
        return order
    lacking = [f"lacks the class {x!r}" for x in rows.class_names if x not in names]
    spare = [f"has {x!r}, which is no class" for x in names if x not in rows.class_names]
    remedy = "" if rows.classes else "; the classes have no names, so give them as `classes`"
    raise ValueError(f"`costs` {' and '.join(lacking[:1] + spare[:1])}{remedy}")


def cheapest_ranges(costs: np.ndarray, event: int) -> list[tuple[int, float]]:
    """For two classes: as the event's probability rises, each best action and where it begins."""
    at_zero, slopes = costs[1 - event], costs[event] - costs[1 - event]
    with np.errstate(all="ignore"):
        crossings = np.subtract.outer(at_zero, at_zero) / -np.subtract.outer(slopes, slopes)
    edges = np.unique([0, *crossings[(crossings > 0) & (crossings < 1)], 1])
    ranges: list[tuple[int, float]] = []
    for low, high in itertools.pairwise(edges):
        best = int(np.argmin(at_zero + slopes * (low + high) / 2))
        if not ranges or ranges[-1][0] != best:
            ranges.append((best, float(low)))
    return ranges
