"""Temperature scaling for more logits than memory holds."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tsmix._src.core import arguments
from tsmix._src.core.alignment import ShortBatches
from tsmix._src.core.batches import block_rows, kept_rows, prepare_view, take_rows
from tsmix._src.core.faults import checked, row_name
from tsmix._src.core.formulas import cross_entropy, mask_gap
from tsmix._src.core.predictions import Predictions
from tsmix._src.core.status import FitStatus
from tsmix._src.temperature import solver, table as tables
from tsmix._src.temperature.fit import TemperatureFit
from tsmix._src.temperature.solver import Survey

_KEYS = {"logits", "labels", "mask", "weights"}
_LIMIT_EXCESS = 1e-6  # as in `fit_temperature`


class _Piece(NamedTuple):
    """Some rows of one batch, and where they came from."""

    rows: Predictions
    batch: int
    batch_shape: tuple[int, ...]
    numbers: np.ndarray


def fit_temperature_from_batches(batches: Iterable[Any]) -> TemperatureFit:
    """`fit_temperature` in one pass and in constant memory. The two agree to 0.1%.

    Batches may differ in length without being compiled again. They are read on the host, so the
    function cannot be traced or differentiated.

    Args:
      batches: Pairs `(logits, labels)`, or dicts of `fit_temperature`'s arguments, such as those
        of `as_rows`. A generator will do.

    Returns:
      A `TemperatureFit`, of the rows of all the batches.

    Raises:
      ValueError: For a bad shape or value, or a true class of probability zero, with the batch
        and the row; or if no example is left.
      TypeError: If a batch is neither a pair nor such a dict.

    Example:
      >>> import tsmix
      >>> batches = (([[4.0, 0.0]] * len(labels), labels) for labels in ([0, 0, 0], [1]))
      >>> round(float(tsmix.fit_temperature_from_batches(batches).temperature), 3)  # 4 / ln 3
      3.641
    """
    total, means, table, dtype = 0.0, np.zeros(4), np.zeros(1), np.dtype(np.float32)
    for pieces, block in _blocks(batches):
        gaps, shares, summary = _survey(block)
        *block_means, smallest, largest, valid = np.asarray(summary, np.float64)
        checked((None, np.bool_(valid)), block, needs_support=True, name_row=_namer(pieces))
        weight = block.weights.sum(dtype=np.float64)
        total, means = total + weight, means + weight * np.array(block_means)
        table = table + weight * tables.tabulate(gaps, shares, smallest, largest)
        dtype = np.promote_types(
            dtype, min(arguments.wide_dtype(block.scores), arguments.jax_float())
        )
    if not total:
        raise ValueError(
            "no example is left: batches is empty or used up, or its masks keep no row"
        )
    temperature, nll, status = _solve(table / total, *means / total)
    return TemperatureFit(dtype.type(temperature), dtype.type(nll), np.int32(status))


def _solve(
    table: np.ndarray, label_gap: float, mean_gap: float, error: float, raw_nll: float
) -> tuple[float, float, FitStatus]:
    survey = Survey(*np.float32([label_gap, mean_gap, error]), np.True_)  # type: ignore
    status = FitStatus(int(solver.classify(survey)))
    if status == FitStatus.AT_INFINITY:
        return label_gap / _LIMIT_EXCESS, table[-1, 0], status
    if status != FitStatus.CONVERGED:
        return 1, raw_nll, status
    best = tables.minimise(table, label_gap)
    if best is None:
        raise ValueError(
            "the best temperature is too near 0 or infinity to be found in one pass; "
            "give an impossible class the logit -inf, and leave rows with its label out with mask"
        )
    return *best, status


@jax.jit
def _survey(block: Predictions) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gaps, the rows' shares, and in one array what does not depend on the temperature."""
    rows = block.logit_rows()
    survey = solver.survey_rows(rows)
    is_masked = jax.lax.cond(
        survey.far_labels > 0, lambda: jnp.isfinite(mask_gap(rows.scores)), lambda: False
    )
    logits, shares = arguments.widen(rows.scores), rows.weights / rows.weights.sum()
    gaps = (logits.max(-1, keepdims=True) - logits).astype(jnp.float32)
    gaps = jnp.where(gaps > tables.LARGEST_GAP, jnp.inf, gaps)
    summary = (
        survey.label_gap,
        jnp.minimum(survey.mean_gap, jnp.finfo(jnp.float32).max / 2),
        survey.error,
        jnp.sum(shares * cross_entropy(logits, rows.labels).astype(shares.dtype)),
        jnp.where(gaps > 0, gaps, jnp.inf).min(),
        jnp.where(gaps < jnp.inf, gaps, 0).max(),
        survey.valid & jnp.isfinite(survey.label_gap) & ~is_masked,
    )
    return gaps, shares.astype(jnp.float32), jnp.stack([x.astype(shares.dtype) for x in summary])


def _blocks(batches: Iterable[Any]) -> Iterator[tuple[list[_Piece], Predictions]]:
    """The rows that count, packed across batches into blocks of one size."""
    pieces: list[_Piece] = []
    size = filled = 0
    for number, examples in _checked_batches(batches):
        if pieces and _layout(examples) != _layout(pieces[0].rows):
            yield pieces, _joined(pieces, size)
            pieces, filled = [], 0
        few = examples.num_classes <= tables.FEW_CLASSES
        size = block_rows(examples.num_classes, 2**16 if few else 2**20)
        left = kept_rows(examples)
        if examples.weights is not None:
            left = left[examples.weights.ravel()[left] != 0]
        while len(left):
            chosen, left = left[: size - filled], left[size - filled :]
            rows = take_rows(examples, chosen)
            pieces.append(_Piece(rows, number, examples.batch_shape, chosen.copy()))
            filled += len(chosen)
            if filled == size:
                yield pieces, _joined(pieces, size)
                pieces, filled = [], 0
    if pieces:
        yield pieces, _joined(pieces, size)


def _checked_batches(batches: Iterable[Any]) -> Iterator[tuple[int, Predictions]]:
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of batches, not a {type(batches).__name__}")
    num_classes, short = None, ShortBatches()
    for number, batch in enumerate(batches):
        try:
            examples = _on_host(batch)
            num_classes = num_classes or examples.num_classes
            if examples.num_classes != num_classes:
                raise ValueError(f"logits has {examples.num_classes} classes, not {num_classes}")
            short.add(examples.scores, examples.labels, examples.mask)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in batch {number}, {error}") from None
        yield number, examples
    short.require_aligned()


def _on_host(batch: Any) -> Predictions:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        batch = {"logits": batch[0], "labels": batch[1]}
    if not (isinstance(batch, Mapping) and {"logits", "labels"} <= set(batch) <= _KEYS):
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise TypeError(
            "expected a pair (logits, labels), or a dict of logits, labels and perhaps mask and "
            f"weights, not {found}"
        )
    if not all(map(arguments.is_concrete, batch.values())):
        raise TypeError("the arrays are traced; under jax.jit and its like, use fit_temperature")
    return prepare_view(
        **{key: np.asarray(x) if isinstance(x, jax.Array) else x for key, x in batch.items()}
    )


def _layout(examples: Predictions) -> tuple:
    return examples.kind, examples.scores.dtype, examples.labels.dtype


def _joined(pieces: list[_Piece], size: int) -> Predictions:
    """Short of `size`, the last row is repeated with weight 0."""
    parts = [piece.rows for piece in pieces]
    weights = [np.ones(len(x.scores)) if x.weights is None else x.weights for x in parts]
    if missing := size - sum(map(len, weights)):
        parts.append(take_rows(parts[-1], np.full(missing, len(weights[-1]) - 1)))
    return dataclasses.replace(
        parts[0],
        scores=np.concatenate([part.scores for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        mask=None,
        weights=np.concatenate([*weights, np.zeros(missing)], dtype=np.float64),
    )


def _namer(pieces: list[_Piece]) -> Callable[[tuple[int, ...]], str]:
    def name(index: tuple[int, ...]) -> str:
        origins = [(piece, number) for piece in pieces for number in piece.numbers]
        piece, number = origins[index[0]]
        place = np.unravel_index(number, piece.batch_shape or (1,))
        return f"{row_name(tuple(map(int, place)))} of batch {piece.batch}"

    return name
