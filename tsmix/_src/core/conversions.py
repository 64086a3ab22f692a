"""From the forms that predictions come in to the rows of logits that every fit and metric takes."""

import math
from typing import Any

import numpy as np

from tsmix._src.core import arguments, lookalikes
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.arrays import Array
from tsmix._src.core.dispatch import array_function, arrays_of, is_jax, on_host
from tsmix._src.core.faults import checked
from tsmix._src.core.intake import as_class_scores
from tsmix._src.core.predictions import Predictions, blank_masked, checked_logs

_VALUES_FETCHED = 2**24  # from an accelerator, to see whether the labels are shifted


def logits_from_probs(probs: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Turns probabilities into logits. Nothing is clipped.

    Args:
      probs: `[..., K]`. Each row sums to 1 within 0.001.
      mask: Booleans `[...]`. A row where it is false may hold anything.

    Returns:
      Their logarithms `[..., K]`; a zero becomes `-inf`.

    Raises:
      ValueError: For a row that is not probabilities. Under a trace, that row is NaN.

    Example:
      >>> import tsmix
      >>> tsmix.logits_from_probs([1.0, 0.0]).tolist()
      [0.0, -inf]
    """
    values = as_class_scores("probs", probs)
    examples = Predictions(values, mask=arguments.as_mask(mask, values.shape[:-1]), kind="probs")
    return checked(_logits_from_probs(examples), examples)


def logits_from_binary(scores: ArrayLike) -> Array:
    """Turns one score for each example into the logits of two classes.

    Args:
      scores: The log-odds `z` of class 1, `[...]`. They may be infinite.

    Returns:
      The logits `(0, z)`, `[..., 2]`.

    Raises:
      ValueError: If ten or more scores all lie from 0 to 1, as a sigmoid's outputs do.
      TypeError: If `scores` are not real numbers.

    Example:
      >>> import tsmix
      >>> tsmix.logits_from_binary([2.0, float("inf")]).tolist()
      [[0.0, 2.0], [-inf, 0.0]]
    """
    scores = arguments.as_floats("scores", scores)
    lookalikes.refuse_sigmoids(
        "scores",
        scores[..., None],
        "for probabilities p, use logits_from_probs on the two columns (1 - p, p); "
        "if they are log-odds z, stack the two columns (0, z) yourself",
    )
    return _logits_from_binary(scores)


@array_function(like=lambda examples: examples.scores)
def _logits_from_probs(examples: Predictions) -> tuple[Array, Array]:
    logits = checked_logs(blank_masked(examples.scores, examples.mask))
    return logits, ~arrays_of(logits).isnan(logits[..., 0]).any()


@array_function(like=lambda scores: scores)
def _logits_from_binary(scores: Array) -> Array:
    xp, scores = arrays_of(scores), arguments.widen(scores)
    certain = scores == np.inf
    first = xp.where(certain, -np.inf, xp.zeros_like(scores))
    return xp.stack([first, xp.where(certain, 0, scores)], axis=-1)


def as_rows(
    logits: Any, labels: Any, *, class_axis: int = -1, ignore_label: int | None = None
) -> dict[str, Any]:
    """Makes one row of each example, token or pixel.

    Args:
      logits: An array or a PyTorch tensor, or a list of them, one for each batch. Batches may
        differ in every axis but that of the classes.
      labels: Integers of the logits' shape without the class axis (or with one of length 1), or
        soft labels of the logits' shape. For a list of batches, a list as long, or all the labels
        in one array.
      class_axis: Where the classes are in a batch: 1 for PyTorch's `[N, K, H, W]`.
      ignore_label: The label of rows to leave out, such as -100 or 255.

    Returns:
      `logits` `[N, K]`, `labels` `[N]` or `[N, K]`, and `mask` `[N]`, to pass on with `**`. They
      are JAX arrays where those came in, and otherwise NumPy arrays. As with `reshape`, they may
      share memory with the arguments.

    Raises:
      ValueError: If the shapes do not fit, or soft labels come with `ignore_label`. Also if the
        labels of sequences fit far better when shifted by one, as a causal model's inputs do.
      TypeError: For an array or an option of the wrong type.

    Example:
      >>> import numpy as np, tsmix
      >>> images, pixels = np.zeros((1, 3, 2, 2)), [[[0, 2], [255, 0]]]
      >>> rows = tsmix.as_rows(images, pixels, class_axis=1, ignore_label=255)
      >>> rows["logits"].shape, rows["mask"].tolist()
      ((4, 3), [True, True, False, True])
      >>> tsmix.evaluate(**rows)["n"]
      3
    """
    class_axis = arguments.require_int("class_axis", class_axis)
    if ignore_label is not None:
        ignore_label = arguments.require_int("ignore_label", ignore_label)
    batches = _batches(logits, labels)
    parts, short = [], lookalikes.ShortBatches()
    for number, batch in enumerate(batches):
        try:
            rows, scores = _rows(*batch, class_axis, ignore_label)
            parts.append(rows)
            _require_alike(parts[0], rows)
            sequences = _sequences_on_host(scores, rows)
            if sequences is not None:
                lookalikes.require_aligned(*sequences)
                if len(batches) > 1:
                    short.add(*sequences)
        except (TypeError, ValueError) as error:
            if len(batches) == 1:
                raise
            raise type(error)(f"in batch {number}, {error}") from None
    short.require_aligned()
    return {name: _join([part[name] for part in parts]) for name in parts[0]}


def _batches(logits: Any, labels: Any) -> list[tuple[Any, Any]]:
    if not _is_list_of_arrays(logits):
        return [(logits, labels)]
    if isinstance(labels, list | tuple) and len(labels) == len(logits):
        return list(zip(logits, labels, strict=True))
    if _is_list_of_arrays(labels):
        raise ValueError(f"logits has {len(logits)} batches, but labels has {len(labels)}")
    labels = arguments.as_array("labels", labels, copy=False)
    if np.ndim(logits[0]) == 1:  # not batches, but single rows
        return [(logits, labels)]
    ends = np.cumsum([len(batch) for batch in logits])
    if labels.shape[:1] != (ends[-1],):
        raise ValueError(
            f"the batches of logits hold {ends[-1]} examples, but labels has shape {labels.shape}"
        )
    return [(x, labels[end - len(x) : end]) for x, end in zip(logits, ends, strict=True)]


def _rows(
    logits: Any, labels: Any, axis: int, ignore_label: int | None
) -> tuple[dict[str, Any], Any]:
    """The rows, and the logits as they were with the classes last."""
    logits = arguments.as_array("logits", logits, copy=False)
    labels = arguments.as_array("labels", labels, copy=False)
    if not -logits.ndim <= axis < logits.ndim:
        raise ValueError(f"class_axis is {axis}, but logits has shape {logits.shape}")
    axis %= logits.ndim
    order = (*range(axis), *range(axis + 1, logits.ndim), axis)
    scores = as_class_scores("logits", logits.transpose(order))
    shape, count = scores.shape[:-1], math.prod(scores.shape[:-1])
    rows = {"logits": scores.reshape(count, scores.shape[-1])}

    # One integer for each score is a binary problem, not a single one-hot row.
    if labels.shape == logits.shape and (labels.ndim > 1 or arguments.is_floating(labels)):
        if ignore_label is not None:
            raise ValueError("ignore_label needs integer labels, but labels has the logits' shape")
        labels = arguments.as_floats("labels", labels).transpose(order)
        rows |= {"labels": labels.reshape(rows["logits"].shape), "mask": np.ones(count, bool)}
        return rows, scores
    if labels.shape not in (shape, (*shape[:axis], 1, *shape[axis:])):
        raise ValueError(
            f"labels of shape {labels.shape} do not fit logits {logits.shape} with classes on "
            f"axis {axis}: give integers of shape {shape}, or set class_axis"
        )
    if arguments.is_floating(labels) and count:
        raise TypeError(f"labels of shape {labels.shape} must be integers, not {labels.dtype}")
    labels = labels.reshape(count)
    if labels.dtype.itemsize < 4 or not count:  # in uint8, JAX would take -100 for 156
        labels = labels.astype(np.int32)
    mask = np.ones(count, bool) if ignore_label is None else labels != ignore_label
    return rows | {"labels": arguments.as_indices(labels), "mask": mask}, scores


def _sequences_on_host(scores: Any, rows: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """The logits, labels and mask of the first sequences; None if there are none to be read."""
    arrays = scores, rows["labels"], rows["mask"]
    if scores.ndim < 3 or rows["labels"].ndim > 1 or not scores.size:
        return None
    if not all(on_host(x) or (arguments.is_concrete(x) and x.is_fully_addressable) for x in arrays):
        return None
    labels, mask = (np.asarray(x).reshape(scores.shape[:-1]) for x in arrays[1:])
    if is_jax(scores) and any(x.platform != "cpu" for x in scores.devices()):
        shard = scores.addressable_shards[0]
        if shard.data.shape[-1] != scores.shape[-1]:
            return None
        first = slice(max(1, _VALUES_FETCHED // math.prod(shard.data.shape[1:])))
        scores = shard.data[first]
        labels, mask = (x[shard.index[:-1]][first] for x in (labels, mask))
    return np.asarray(scores), labels, mask


def _require_alike(first: dict[str, Any], other: dict[str, Any]) -> None:
    wanted, found = (rows["logits"].shape[1] for rows in (first, other))
    if found != wanted:
        raise ValueError(f"logits has {found} classes, but batch 0 has {wanted}; check class_axis")
    if first["labels"].ndim != other["labels"].ndim:
        raise ValueError("labels must be soft in every batch, or in none")


def _join(arrays: list[Any]) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    return arrays_of(*arrays).concatenate(arrays)


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and getattr(value[0], "ndim", 0) > 0
