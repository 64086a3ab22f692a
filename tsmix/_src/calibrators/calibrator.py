"""A fitted calibrator, and the one way to apply it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tsmix._src.calibrators import multilabel
from tsmix._src.calibrators.method import Method, among_offered
from tsmix._src.calibrators.methods import find_method
from tsmix._src.calibrators.summary import RATE_SHIFT, Summary, at_new_rates
from tsmix._src.calibrators.terms import inputs as terms
from tsmix._src.calibrators.terms.inputs import Extra, Inputs
from tsmix._src.core import arguments, intake, lookalikes
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.dispatch import array_function, arrays_of, is_concrete, on_host, to_host
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.predictions import Predictions, Scores, checked_logs
from tsmix._src.core.pytrees import DROPPED, STATIC, pytree, tree_map
from tsmix._src.core.status import FitStatus
from tsmix._src.decisions.rules import ABSENT, BY_CLASS, Rules


@pytree
@dataclasses.dataclass(frozen=True)
class Calibrator:
    """A fitted calibrator: a pytree whose leaves are `params` and `status`.

    Attributes:
      params: The fitted arrays by name, such as `"temperature"`.
      status: A `FitStatus` value.
      method: The name given to `fit_calibrator`.
      num_classes: K; or None for a saved `TemperatureFit`, which serves any K.
      classes: The names of the K columns, if the fit was given them.
      positive_class: The column that is the event, if the fit was told.
      unseen: The columns that had no row to learn from. They keep the model's own level.
      rules: What `decide` gives and promises, if the fit was asked for any decisions.
      inputs: What it needs beside the logits, if the fit had features, groups or members.
      summary: Sums over the fitting rows, for `monitor` and `adapt`. Its layout is private. A fit
        in JAX gives none, and a calibrator that comes back from JAX has lost it.
    """

    params: dict[str, Array]
    status: Array
    method: str = dataclasses.field(metadata=STATIC)
    num_classes: int | None = dataclasses.field(metadata=STATIC)
    classes: tuple[str, ...] | None = dataclasses.field(default=None, metadata=STATIC)
    positive_class: int | None = dataclasses.field(default=None, metadata=STATIC)
    unseen: tuple[int, ...] = dataclasses.field(default=(), metadata=STATIC)
    rules: Rules | None = dataclasses.field(default=None, metadata=STATIC)
    inputs: Inputs | None = dataclasses.field(default=None, metadata=STATIC)
    summary: Summary | None = dataclasses.field(
        default=None, metadata=DROPPED, repr=False, compare=False
    )

    @property
    def converged(self) -> Array:
        """Whether a finite optimum was found."""
        return self.status == FitStatus.CONVERGED

    @property
    def multilabel(self) -> bool:
        """Whether it maps the log-odds of `num_classes` labels, and not the logits of classes."""
        return multilabel.SLOPES in self.params

    @property
    def blend(self) -> dict[str, float]:
        """What `"auto"` chose: each member's share of the probabilities, the largest first.

        A name such as `"curve+vector"` is one method after another. For any other calibrator,
        this is its own method with a share of 1.
        """
        blend = find_method(self.method).blend
        return blend(self.params) if blend else {self.method: 1.0}


def apply_calibrator(
    calibrator: Calibrator,
    logits: Scores,
    *,
    classes: Sequence[object] | None = None,
    features: Any = None,
    groups: Any = None,
) -> Any:
    """Calibrates logits. It works under `jit` and `vmap` with every method.

    Args:
      calibrator: From `fit_calibrator` or `load_calibrator`.
      logits: `[..., K]`, `Probabilities` or `Predictions`; `-inf` means probability zero.
      classes: The names of the columns, which are matched to the calibrator's. Without names,
        the columns must be in the order that it was fitted to.
      features, groups: If the fit had them. Under a trace, groups are whole numbers. If it had a
        `member_axis`, `logits` have one too.

    Returns:
      The calibrated logits `[..., K]`, in the caller's order, in float32 or wider. A row with a bad
      value becomes NaN. `Predictions` come back as `Predictions` that hold those logits.

    Raises:
      ValueError: If K or the names are not the calibrator's, if `logits` are probabilities, or if
        an input that the fit had is missing.
      TypeError: If `calibrator` is something else.

    Example:
      >>> import tsmix
      >>> logits, labels = [[4.0, 0.0]] * 400, [0, 1, 1, 1] * 100
      >>> calibrator = tsmix.fit_calibrator(logits, labels, classes=["cat", "dog"])
      >>> dog, cat = tsmix.apply_calibrator(calibrator, [0.0, 4.0], classes=["dog", "cat"])
      >>> bool(dog > cat)
      True
    """
    require_calibrator(calibrator)
    given = gathered_for(calibrator, logits, classes=classes, features=features, groups=groups)
    calibrated = _in_its_order(_calibrated, calibrator, given)
    calibrated = among_offered(arrays_of(calibrated), calibrated, given.offered)
    return _with_logits(given, calibrated) if isinstance(logits, Predictions) else calibrated


def gathered_for(calibrator: Calibrator, logits: Scores, **known: Any) -> Predictions:
    """A caller's arguments, with the inputs that the calibrator needs. A file's may have more."""
    given, inputs = intake.gathered(logits, **known), calibrator.inputs or Inputs()
    features = given.features if inputs.num_features else known.get("features")
    terms.require_inputs(inputs, features, given.groups if inputs.groups else known.get("groups"))
    if inputs.num_members and given.members is None:
        terms.require_members(inputs, np.shape(given.scores), inputs.member_axis)
        return intake.with_members(given, inputs.member_axis)
    if inputs.num_members:
        terms.require_members(inputs, np.shape(given.members), -2)
        terms.require_order(inputs, given.source.member_files if given.source else ())
    return given


def apply_to_rows(calibrator: Calibrator, rows: Predictions) -> Predictions:
    """For admitted rows, in the calibrator's order."""
    logits = _calibrated(calibrator, rows.scores, rows)
    return _with_logits(rows, among_offered(NUMPY, logits, rows.offered))


def with_inputs_applied(
    calibrator: Calibrator, given: Predictions
) -> tuple[Calibrator, Predictions]:
    """The same calibration of a caller's rows, by a calibrator that needs only their logits."""
    if calibrator.inputs is None:
        return calibrator, given
    plain = _with_logits(given, _in_its_order(_sum_of_terms, calibrator, given))
    return dataclasses.replace(calibrator, inputs=None), dataclasses.replace(plain, features=None)


def by_rows(xp: Arrays, function: Callable, scores: Array, **others: Array) -> Any:
    """For scores of any batch shape, a function of `[N, K]` ones and of the same rows' others."""
    batch = tuple(scores.shape[:-1])
    others = {name: x for name, x in others.items() if x is not None}

    def of_block(scores: Array, *arrays: Array) -> Any:
        return function(scores, **dict(zip(others, arrays, strict=True)))

    flat = [xp.reshape(x, (-1, *x.shape[len(batch) :])) for x in (scores, *others.values())]
    found = NUMPY.map_rows(of_block, *flat) if xp is NUMPY else of_block(*flat)
    return tree_map(lambda x: xp.reshape(x, (*batch, *x.shape[1:])), found)


def calibrate(xp: Arrays, method: Method, params: Params, logits: Array) -> Array:
    """In any array library, on `[N, K]` logits of the parameters' dtype. A bad row becomes NaN."""
    if multilabel.SLOPES in params:
        shared, pairs = multilabel.as_pairs(xp, params, logits)
        calibrated = calibrate(xp, method, shared, pairs)
        return xp.reshape(calibrated[:, 1] - calibrated[:, 0], (-1, logits.shape[1]))
    valid = xp.all(logits < math.inf, axis=1) & xp.any(logits > -math.inf, axis=1)
    offered = logits > -math.inf if ABSENT in params else None
    if "mask_gap" in params:
        logits = xp.masked(logits, params["mask_gap"])
    if "clip" in params:
        logits = xp.maximum(xp.log_softmax(logits), xp.log(params["clip"]))
    calibrated = among_offered(xp, method.apply(xp, params, logits), offered)
    if RATE_SHIFT in params:
        calibrated = at_new_rates(xp, params, calibrated)
    return xp.nan_unless(valid[:, None], calibrated)


def require_calibrator(calibrator: Calibrator) -> None:
    if not isinstance(calibrator, Calibrator):
        raise TypeError(
            f"calibrator must come from fit_calibrator, not be a {type(calibrator).__name__}"
        )
    if np.ndim(calibrator.status):
        raise ValueError("calibrator is a stack of calibrators; use jax.vmap, or pick one")


def class_order(calibrator: Calibrator, names: Sequence[str] | None) -> np.ndarray | None:
    """Where columns of these names have each of the calibrator's classes; None if in its order."""
    if names is None:
        return None
    if calibrator.classes is None and not _tells_classes_apart(calibrator):
        return None
    if calibrator.classes is None and not all(map(str.isdecimal, names)):
        raise ValueError(
            "the calibrator has no names for its classes, so which is which would be a guess; fit "
            "it with `classes`, or give the columns' numbers in its order as their `classes`"
        )
    numbers = sorted(names, key=int) if calibrator.classes is None else None
    return intake.matching_order(calibrator.classes or numbers or (), names)


def _tells_classes_apart(calibrator: Calibrator) -> bool:
    return (
        find_method(calibrator.method).has_class_terms(calibrator.params)
        or calibrator.inputs is not None
        or calibrator.multilabel
        or any(x in calibrator.params for x in (*BY_CLASS, RATE_SHIFT))
    )


def require_size(calibrator: Calibrator, size: int) -> None:
    if calibrator.num_classes is not None and size != calibrator.num_classes:
        raise ValueError(
            f"logits has {size} classes, but the calibrator was fitted to {calibrator.num_classes}"
        )


def checked_scores(calibrator: Calibrator, given: Predictions) -> Array:
    scores = intake.as_scores(given, ("logits", "probs"))
    require_size(calibrator, scores.shape[-1])
    if given.multilabel and not calibrator.multilabel:
        raise ValueError("the calibrator was fitted without `multilabel`")
    if given.kind == "logits" and given.source is None:
        if calibrator.multilabel:
            remedy = "give them as tsmix.Probabilities"
            lookalikes.refuse_sigmoids("with several labels, logits", scores, remedy)
        else:
            lookalikes.refuse_probabilities(scores)
    return scores


def _with_logits(rows: Predictions, logits: Array) -> Predictions:
    return dataclasses.replace(rows, scores=logits, kind="logits", members=None)


def _in_its_order(stage: Callable, calibrator: Calibrator, given: Predictions) -> Array:
    """Checks a caller's scores for the stage. Its logits come back in the caller's order."""
    scores = checked_scores(calibrator, given)
    order = class_order(calibrator, intake.as_names(given.classes, scores.shape[-1]))
    if order is None:
        return stage(calibrator, scores, given)
    if given.members is not None:
        given = dataclasses.replace(given, members=given.members[..., order])
    return stage(calibrator, scores[..., order], given)[..., np.argsort(order)]


def _calibrated(calibrator: Calibrator, scores: Array, rows: Predictions) -> Array:
    """`scores` are those of `rows`, checked and in the calibrator's order."""
    # If rows say which options they lack, as a file's blanks do, other zeros are the model's.
    says = rows.offered is not None or (rows.source is not None and rows.kind == "probs")
    params = {name: x for name, x in calibrator.params.items() if not (says and name == ABSENT)}
    if calibrator.inputs is None:
        rows = Predictions(scores, kind=rows.kind, multilabel=calibrator.multilabel)
    else:
        rows = Predictions(_sum_of_terms(calibrator, scores, rows))
    if on_host(rows.scores) and is_concrete(params):
        return _apply_on_host(find_method(calibrator.method), to_host(params), rows)
    return _apply_in_jax(find_method(calibrator.method), params, rows)


def _sum_of_terms(calibrator: Calibrator, scores: Array, rows: Predictions) -> Array:
    inputs, own = calibrator.inputs or Inputs(), terms.own_terms(calibrator.params)
    extra = Extra(
        arguments.as_floats("`features`", rows.features) if inputs.num_features else None,
        terms.places_of_groups(inputs, rows.groups, rows.group_names) if inputs.groups else None,
        rows.members if inputs.num_members else None,
    )
    terms.require_shapes(inputs, scores.shape[:-1], extra)
    own = to_host(own) if on_host(scores, extra) and is_concrete(own) else own
    return _combined(own, Predictions(scores, kind=rows.kind), extra)


@array_function(like=lambda own, rows, extra: rows.scores)
def _combined(own: Params, rows: Predictions, extra: Extra) -> Array:
    xp = arrays_of(rows.scores, *extra, *own.values())

    def as_logits(scores: Array) -> Array:
        logits = checked_logs(scores) if rows.kind == "probs" else scores
        return xp.astype(xp.below_top(arguments.widen(logits)), np.float32)

    def of_block(scores: Array, **found: Array) -> Array:
        if "members" in found:
            found["members"] = as_logits(found["members"])
        return terms.combine(xp, own, as_logits(scores), **found)

    return by_rows(xp, of_block, rows.scores, **extra._asdict())


def _apply_on_host(method: Method, params: Params, rows: Predictions) -> np.ndarray:
    # Tables were fitted in their own dtype, and a tie at a knot or an edge must stay one.
    params = {name: x for name, x in params.items() if not name.startswith(terms.PREFIX)}
    tables = [value for value in params.values() if value.ndim]
    dtype = min(arguments.wide_dtype(rows.scores), arguments.wide_dtype(*tables or [rows.scores]))
    params = _in_dtype(params, dtype)

    def of_block(scores: np.ndarray) -> np.ndarray:
        block = Predictions(scores, kind=rows.kind, multilabel=rows.multilabel)
        logits = block.logits(dtype)
        if rows.kind == "probs" and not rows.multilabel:
            logits = NUMPY.nan_unless(~np.isnan(checked_logs(scores)[:, :1]), logits)
        return calibrate(NUMPY, method, params, logits)

    if not rows.scores.size:
        return rows.scores.astype(dtype)
    with np.errstate(all="ignore"):  # infinities are meant
        return np.ascontiguousarray(by_rows(NUMPY, of_block, rows.scores))


@array_function(like=lambda method, params, rows: rows.scores, static_argnums=0)
def _apply_in_jax(method: Method, params: Params, rows: Predictions) -> Array:
    xp, logits = arrays_of(rows.scores), arguments.widen(rows.scores)
    if rows.kind == "probs":
        logits = (
            xp.log(logits) - xp.log1p(-logits) if rows.multilabel else checked_logs(rows.scores)
        )
    params = _in_dtype(params, logits.dtype)
    return by_rows(xp, lambda flat: calibrate(xp, method, params, flat), logits)


def _in_dtype(params: Params, dtype: Any) -> Params:
    return {
        name: value.astype(dtype) if arguments.is_floating(value) else value
        for name, value in params.items()
    }
