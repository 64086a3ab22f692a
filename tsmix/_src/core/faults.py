"""Finds and names the bad value behind a kernel's validity flag, on the host."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import ml_dtypes
import numpy as np

from tsmix._src.core import lookalikes
from tsmix._src.core.arguments import INT32, is_floating, wide_dtype
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import (
    arrays_of,
    is_concrete,
    jax_leaves,
    on_host,
    on_one_device,
    to_host,
)
from tsmix._src.core.formulas import LEAST_MASK_GAP, without_masks
from tsmix._src.core.predictions import Predictions, blank_masked
from tsmix._src.core.pytrees import tree_map
from tsmix._src.core.validity import simplex_tolerance

Result = TypeVar("Result")
Index = tuple[int, ...]
Fault = tuple[np.ndarray | np.bool_, Callable[[Index, str], str]]

_USE_MASK = "fix it, or leave the row out with mask"


def row_name(index: Index) -> str:
    return f"row {index if len(index) > 1 else sum(index)}"


def checked(
    outcome: tuple[Result, Array],
    examples: Predictions,
    *,
    needs_support: bool = False,
    name_row: Callable[[Index], str] = row_name,
    otherwise: str = "the values overflow the floating-point range; rescale logits or weights",
) -> Result:
    """Unpacks a kernel's `(result, valid)`. Raises when the flag is concrete and false.

    `needs_support` makes it a fault that a label's class has probability zero.
    """
    result, valid = outcome
    if not is_concrete(valid):
        return result
    if not valid:
        raise ValueError(_explain(examples, needs_support, name_row) or otherwise)
    if examples.kind == "logits" and not on_host(examples.scores, examples.mask):
        lookalikes.refuse_probabilities(examples.scores, examples.mask)
    arrays = examples.scores, examples.labels, examples.mask
    if examples.scores.ndim > 2 and not on_host(arrays) and on_one_device(arrays):
        lookalikes.require_aligned(examples.scores, *to_host(arrays[1:]))
    return result


def require_support(examples: Predictions) -> None:
    """On the host: refuses a true class, or a label's outcome, of probability zero."""
    if not examples.multilabel:
        least = 0 if examples.kind == "probs" else examples.scores.max() - LEAST_MASK_GAP
        if not examples.scores.min() > least:
            fault = _explain(examples, True, row_name)
            if fault is not None:
                raise ValueError(fault)
        return
    rows = examples.rows()
    log_odds = rows.logits(np.float64)
    impossible = np.isinf(log_odds) & (rows.labels != (log_odds > 0)) & (rows.weights > 0)[:, None]
    if impossible.any():
        row, label = np.argwhere(impossible)[0]
        raise ValueError(
            f"row {row} gives label {label}'s outcome probability 0, which no temperature "
            'can mend; clip the probabilities, or use method="auto"'
        )


def _explain(
    examples: Predictions, needs_support: bool, name_row: Callable[[Index], str]
) -> str | None:
    dtype = wide_dtype(examples.scores, *jax_leaves(examples))
    # Outside jit, stop_gradient unwraps the tracers of jax.grad.
    examples = tree_map(lambda leaf: np.asarray(arrays_of(leaf).stop_gradient(leaf)), examples)
    kept = np.ones(examples.batch_shape, bool) if examples.mask is None else examples.mask
    with np.errstate(all="ignore"):
        faults = list(_faults(examples, needs_support, dtype))
    found = [
        (tuple(map(int, np.argwhere(bad & kept)[0])), describe)
        for bad, describe in faults
        if np.any(bad & kept)
    ]
    if found:
        index, describe = min(found, key=lambda fault: fault[0])
        return describe(index, name_row(index))
    if kept.size == 0:
        return f"no example is left: {examples.kind} is empty; pass at least one row"
    if not kept.any():
        return "no example is left: mask is False for every row; True keeps a row"
    if examples.weights is not None and not examples.weights[kept].any():
        return "no example is left: weights is 0 for every row; give some row a positive weight"
    return None


def _faults(examples: Predictions, needs_support: bool, dtype: np.dtype) -> Iterator[Fault]:
    """`dtype` is the kernel's, in which a float64 may have overflowed to infinity."""
    if examples.kind == "confidences":
        yield _interval_fault("confidences", examples.scores)
        if examples.labels is not None:
            yield _interval_fault("outcomes", examples.labels)
    else:
        if examples.kind == "logits":
            yield from _logit_faults(examples.scores.astype(dtype))
        else:
            yield from _simplex_faults("probs", examples.scores, "if they are logits, pass logits")
        if examples.labels is not None:
            yield from _label_faults(examples.labels, examples.num_classes)
    if examples.weights is not None:
        weights = examples.weights.astype(dtype)
        yield (
            ~((weights >= 0) & (weights < np.inf)),
            lambda i, row: f"weights has {weights[i]} in {row}; weights must be finite and >= 0",
        )
    if needs_support:
        yield _support_fault(examples, dtype)


def _logit_faults(logits: np.ndarray) -> Iterator[Fault]:
    yield np.isnan(logits).any(-1), lambda _, row: f"logits has NaN in {row}; {_USE_MASK}"
    yield (
        np.isposinf(logits).any(-1),
        lambda _, row: f"logits has +inf in {row}; for certainty, give the other classes -inf",
    )
    yield np.isneginf(logits).all(-1), lambda _, row: f"logits is all -inf in {row}; {_USE_MASK}"


def _label_faults(labels: np.ndarray, num_classes: int) -> Iterator[Fault]:
    if is_floating(labels):
        yield from _simplex_faults("soft labels", labels, "divide counts by their sum")
        return

    def describe(index: Index, row: str) -> str:
        label = int(labels[index])
        shown = f"label {label}" + (" or beyond" if label in (INT32.min, INT32.max) else "")
        return (
            f"labels has {shown} in {row}, but there are {num_classes} classes, "
            f"0 to {num_classes - 1}; leave padding or ignored rows out with mask"
        )

    yield (labels < 0) | (labels.astype(np.float64) >= num_classes), describe


def _simplex_faults(name: str, probs: np.ndarray, remedy: str) -> Iterator[Fault]:
    tolerance, values = simplex_tolerance(probs.dtype), probs.astype(np.float64)
    sums = values.sum(-1)
    yield np.isnan(values).any(-1), lambda _, row: f"{name} has NaN in {row}; {_USE_MASK}"
    yield (
        ((values < 0) | (values > 1 + tolerance)).any(-1),
        lambda _, row: f"{name} has probabilities outside [0, 1] in {row}; {remedy}",
    )

    def describe(index: Index, row: str) -> str:
        was_narrow = abs(sums[index] - 1) <= simplex_tolerance(
            ml_dtypes.bfloat16
        ) and np.array_equal(values[index], values[index].astype(ml_dtypes.bfloat16))
        advice = "if they were bfloat16, pass them in that dtype" if was_narrow else remedy
        return f"{name} must sum to 1, but {row} sums to {sums[index]:.6g}; {advice}"

    yield np.abs(sums - 1) > tolerance, describe


def _interval_fault(name: str, array: np.ndarray) -> Fault:
    values = array.astype(np.float64)
    return (
        ~((values >= 0) & (values <= 1 + simplex_tolerance(array.dtype))),
        lambda i, row: f"{name} has {values[i]:.6g} in {row}, outside [0, 1]; {_USE_MASK}",
    )


def _support_fault(examples: Predictions, dtype: np.dtype) -> Fault:
    labels = examples.labels
    if not is_floating(labels):
        labels = labels[..., None] == np.arange(examples.num_classes)
    logits = blank_masked(examples.scores.astype(dtype), examples.mask)
    if examples.kind == "probs":
        logits = np.log(logits)
    zeros = np.isneginf(without_masks(logits.reshape(-1, examples.num_classes)))
    bad = ((labels > 0) & zeros.reshape(logits.shape)).any(-1)
    return (
        bad if examples.weights is None else bad & (examples.weights > 0),
        lambda _, row: (
            f"logits gives the true class of {row} probability 0 (-inf, or a mask such as -1e4), "
            'which no temperature mends; use method="auto", clip the probabilities, '
            "or leave the row out with mask"
        ),
    )
