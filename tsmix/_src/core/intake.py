"""The door: a caller's arguments become `Predictions` here, and are not checked again.

`prepare` is for functions that may be traced. It checks shapes and dtypes, and leaves the values to
the kernel. `admit` is for work on the host, and checks everything.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tsmix._src.core import arguments, lookalikes, observations, validity
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.dispatch import arrays_of, is_concrete, on_host, to_host
from tsmix._src.core.faults import checked, require_support
from tsmix._src.core.numpy_arrays import NUMPY
from tsmix._src.core.predictions import Confidences, Kind, Predictions, Probabilities, Scores

EVERY_KIND: tuple[Kind, ...] = ("logits", "probs", "confidences")
_MAX_GROUPS = 1000


def prepare(
    logits: Scores,
    labels: ArrayLike | None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    kinds: Sequence[Kind] = ("logits", "probs"),
    labelled: bool = True,
) -> Predictions:
    """The arrays alone, with no names, so that they make no difference to what is compiled."""
    given = gathered(logits, labels=labels, mask=mask, weights=weights)
    if given.multilabel:
        raise ValueError("these predictions have several labels a row; `audit` scores those")
    kind, scores, labels = given.kind, as_scores(given, kinds), None
    shape = scores.shape if kind == "confidences" else scores.shape[:-1]
    if labelled and given.labels is None:
        raise TypeError("labels are needed, unless logits is a Predictions that has them")
    if labelled and kind == "confidences":
        labels = arguments.as_floats("outcomes", given.labels)
        arguments.require_shape("outcomes", labels, shape)
    elif labelled:
        labels = as_labels(given.labels, scores.shape, kind)
    mask = arguments.as_mask(given.mask, shape)
    # On a device they cannot be read without waiting, so there `checked` looks.
    if kind == "logits" and on_host(scores, mask) and given.source is None:
        lookalikes.refuse_probabilities(scores, mask)
    if kind != "confidences" and on_host(scores, labels, mask):
        lookalikes.require_aligned(scores, labels, mask)
    return Predictions(scores, labels, mask, _as_weights(given.weights, shape), kind=kind)


def admit(
    logits: Scores,
    labels: ArrayLike | None,
    kinds: Sequence[Kind] = EVERY_KIND,
    *,
    needs_support: bool = False,
    **known: Any,
) -> Predictions:
    """Valid rows along one axis, in NumPy, less those that are masked or weigh nothing.

    `known` are fields of `Predictions`, as a caller gives them. `needs_support` makes it a fault
    that a label has probability zero.
    """
    given = gathered(logits, labels=labels, **known)
    if not is_concrete(given):
        raise TypeError("this runs on the host, so call it outside jit, vmap and grad")
    rows = _label_columns(given) if given.multilabel else _class_rows(given, kinds)
    if needs_support:
        require_support(rows)
    shape, size = rows.batch_shape, 2 if rows.kind == "confidences" else rows.num_classes
    groups, group_names = _as_groups(given, shape)
    rows = dataclasses.replace(
        rows.flat(),
        cases=observations.as_cases(given.cases, shape),
        groups=groups,
        offered=_as_offered(given, rows),
        features=_as_features(given, rows),
        members=_as_members(given, rows),
        member_axis=given.member_axis,
        classes=as_names(given.classes, size),
        positive_class=as_positive_class(given, size),
        group_names=group_names,
        source=given.source,
    )
    return _with_counts(_counted_rows(rows), given.counts)


def gathered(logits: Scores, **known: Any) -> Predictions:
    """A function's arguments in one value, unchecked. One that is given replaces a field."""
    if isinstance(logits, Probabilities):
        logits = Predictions(logits.values, kind="probs")
    elif isinstance(logits, Confidences):
        logits = Predictions(logits.values, kind="confidences")
    elif not isinstance(logits, Predictions):
        logits = Predictions(logits)
    given = {
        name: value for name, value in known.items() if value is not None and value is not False
    }
    if "groups" in given:
        given["group_names"] = ()
    return dataclasses.replace(logits, **given) if given else logits


def as_logits(logits: ArrayLike) -> Any:
    """Logits that come without labels."""
    scores = as_scores(gathered(logits), ("logits",))
    lookalikes.refuse_probabilities(scores)
    return scores


def as_class_scores(name: str, value: Any) -> Any:
    scores = arguments.as_floats(name, value)
    if scores.ndim == 0 or scores.shape[-1] < 2:
        found = "a single column" if scores.shape[-1:] == (1,) else "no class axis"
        raise ValueError(
            f"{name} must have shape [..., K] with K >= 2, but {scores.shape} has {found}; "
            + _binary_remedy(name)
        )
    return scores


def as_labels(value: Any, scores_shape: tuple[int, ...], scores_name: str) -> Any:
    """Integer labels of the batch's shape, or floating soft labels of the scores' shape."""
    labels = arguments.as_array("labels", value)
    if labels.shape == scores_shape[:-1]:
        if labels.size == 0:
            return labels.astype("int32")
        if arguments.is_floating(labels):
            raise TypeError(
                f"labels of shape {labels.shape} must be integers, not {labels.dtype}; "
                f"cast them, or give soft labels of shape {scores_shape}"
            )
        return arguments.as_indices(labels)
    # One score and one integer per example is a binary problem, not a single one-hot row.
    looks_binary = labels.ndim == len(scores_shape) == 1 and not arguments.is_floating(labels)
    if labels.shape == scores_shape and not looks_binary:
        return arguments.as_floats("labels", labels)
    channels_first = len(scores_shape) > 2 and labels.shape == (scores_shape[0], *scores_shape[2:])
    raise ValueError(
        f"labels of shape {labels.shape} do not fit {scores_name} {scores_shape}: "
        f"give integers of shape {scores_shape[:-1]} or soft labels of shape {scores_shape}"
        + (f"; {_binary_remedy(scores_name)}" if looks_binary else "")
        + ("; for classes on axis 1, use tsmix.as_rows" if channels_first else "")
    )


def as_names(classes: Sequence[object] | None, size: int) -> tuple[str, ...] | None:
    if classes is None:
        return None
    names = tuple(map(str, classes))
    if isinstance(classes, str) or len(names) != size or len(set(names)) < size:
        raise ValueError(f"classes must be {size} different names, one for each column")
    return names


def matching_order(wanted: Sequence[str], names: Sequence[str]) -> np.ndarray | None:
    """Where columns of these names have each wanted class; None if they are in its order."""
    places = {name: place for place, name in enumerate(names)}
    if not places.keys() >= set(wanted):
        places = {loosely(name): place for place, name in enumerate(names)}
        wanted = [loosely(name) if loosely(name) in places else name for name in wanted]
    order = [places.get(name, -1) for name in wanted]  # `torch.compile` can branch on a list
    if min(order) < 0 or len(set(order)) < len(names):
        raise ValueError(
            f"the columns lack the class {wanted[int(np.argmin(order))]!r}; if it has another name "
            "there, give the expected names, in the columns' order, as `classes`"
        )
    return None if order == sorted(order) else np.array(order)


def loosely(name: str) -> str:
    """A header may spell the class "Red fox" as red_fox."""
    return re.sub(r"(?<=\w)[\s_.-]+(?=\w)", "_", name.strip().casefold())


def in_order_of(like: Predictions, rows: Predictions) -> Predictions:
    """`rows`, with their classes named and ordered as others' are. Unnamed ones go by position."""
    if rows.num_classes != like.num_classes:
        raise ValueError(
            f"both must have the same classes, not {like.num_classes} and {rows.num_classes}"
        )
    order = matching_order(like.classes, rows.classes) if like.classes and rows.classes else None
    rows = dataclasses.replace(rows, classes=like.classes, positive_class=like.positive_class)
    return reordered(rows, order)


def reordered(rows: Predictions, order: np.ndarray | None) -> Predictions:
    """Admitted rows, with those of their columns first, second and so on."""
    if order is None:
        return rows
    labels = rows.labels
    if labels is not None and labels.ndim == 1:
        labels = np.r_[np.argsort(order), -1][labels]  # -1 is for no label
    elif labels is not None:
        labels = labels[:, order]
    by_class = {name: getattr(rows, name) for name in ("scores", "members", "offered")}
    moved = {name: x[..., order] for name, x in by_class.items() if x is not None}
    return dataclasses.replace(rows, labels=labels, **moved)


def as_positive_class(given: Predictions, size: int) -> int | None:
    if given.positive_class is None:
        return None
    if given.multilabel:
        raise ValueError("`multilabel` makes each label an event; leave out `positive_class`")
    if given.kind == "confidences":
        raise ValueError("an event needs its class's probability, which top-label rows lack")
    column = arguments.require_int("positive_class", given.positive_class, 0)
    if column >= size:
        raise ValueError(f"`positive_class` must be below {size}, not {column}")
    return column


def as_scores(given: Predictions, kinds: Sequence[Kind]) -> Any:
    if given.kind == "confidences" and given.kind not in kinds:
        raise TypeError(
            "top-label rows and Confidences give the accuracy and the calibration errors, but "
            "this needs every class's logit or probability; save those from the model"
        )
    if given.kind not in kinds:
        raise TypeError(
            "logits must be an array here, not Probabilities; "
            "convert probabilities with logits_from_probs"
        )
    if given.kind == "confidences":
        return arguments.as_floats("confidences", given.scores)
    return as_class_scores(given.kind, given.scores)


def _as_weights(weights: ArrayLike | None, shape: tuple[int, ...]) -> Any:
    if weights is None:
        return None
    weights = arguments.as_array("weights", weights)
    arguments.require_shape("weights", weights, shape)
    if not arguments.is_floating(weights) and on_host(weights):
        return weights.astype(np.float64)  # large counts stay exact
    return arguments.as_floats("weights", weights)


def _class_rows(given: Predictions, kinds: Sequence[Kind]) -> Predictions:
    fields = {name: getattr(given, name) for name in ("scores", "labels", "mask", "weights")}
    in_numpy: Any = {name: np.asarray(x) for name, x in fields.items() if not on_host(x)}
    examples = to_host(prepare(dataclasses.replace(given, **in_numpy), None, kinds=kinds))

    def are_valid(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if examples.kind == "confidences":
            return validity.in_unit_interval(scores) & validity.in_unit_interval(labels)
        check = validity.on_simplex if examples.kind == "probs" else validity.valid_logits
        return check(scores) & validity.valid_labels(labels, examples.num_classes)

    flat = examples.flat()
    with np.errstate(all="ignore"):
        valid = NUMPY.map_rows(are_valid, flat.scores, flat.labels)
        counted = np.ones(len(valid), bool) if flat.mask is None else flat.mask
        if flat.weights is not None:
            valid &= (flat.weights >= 0) & (flat.weights < np.inf)
        is_left = (counted if flat.weights is None else counted & (flat.weights > 0)).any()
    return checked((examples, is_left & (valid | ~counted).all()), examples)


def _label_columns(given: Predictions) -> Predictions:
    scores = np.asarray(arguments.as_floats("logits", given.scores))
    if scores.ndim < 2 or scores.shape[-1] < 2:
        raise ValueError(
            f"with multilabel=True, logits must be [..., L] with L >= 2, not {scores.shape}"
        )
    labels = np.asarray(arguments.as_floats("labels", given.labels))
    if labels.shape != scores.shape:
        raise ValueError(
            f"with multilabel=True, labels must hold a 0 or a 1 for each of the logits "
            f"{scores.shape}, not have shape {labels.shape}"
        )
    shape = scores.shape[:-1]
    mask, weights = to_host(
        (arguments.as_mask(given.mask, shape), _as_weights(given.weights, shape))
    )
    shares = np.where(True if mask is None else mask, 1.0 if weights is None else weights, 0)
    shares = np.broadcast_to(shares, shape)
    faults = {
        "weights has a negative or non-finite value": ~((shares >= 0) & (shares < np.inf)),
        "logits has NaN": np.isnan(scores).any(-1),
        "labels has a value outside 0 to 1": ~((labels >= 0) & (labels <= 1)).all(-1),
    }
    if given.kind == "probs":
        faults["probs has a value outside 0 to 1"] = ((scores < 0) | (scores > 1)).any(-1)
    for fault, rows in faults.items():
        bad = rows & (shares != 0)
        if bad.any():
            raise ValueError(f"{fault} in row {bad.argmax()}; leave such rows out with mask")
    if not shares.any():
        raise ValueError("no example is left: the rows are masked, weigh 0, or there are none")
    if given.kind == "logits" and given.source is None:
        remedy = "give them as tsmix.Probabilities"
        lookalikes.refuse_sigmoids("with multilabel=True, logits", scores, remedy, shares > 0)
    return Predictions(scores, labels, mask, weights, kind=given.kind, multilabel=True)


def _as_offered(given: Predictions, rows: Predictions) -> np.ndarray | None:
    if given.offered is None:
        return None
    offered = np.asarray(arguments.as_array("offered", given.offered), bool)
    arguments.require_shape("offered", offered, rows.scores.shape)
    if rows.multilabel or (rows.scores[~offered] > (0 if rows.kind == "probs" else -np.inf)).any():
        raise ValueError("an option that is not offered must be a class of probability 0, or -inf")
    return offered.reshape(-1, rows.num_classes)


def _as_features(given: Predictions, rows: Predictions) -> np.ndarray | None:
    if given.features is None:
        return None
    features = np.asarray(arguments.as_floats("`features`", given.features))
    if features.shape[:-1] != rows.batch_shape or not features.shape[-1:] > (0,):
        wanted = ", ".join(map(str, (*rows.batch_shape, "D")))
        raise ValueError(f"`features` must have the shape ({wanted}), not {features.shape}")
    with np.errstate(all="ignore"):
        features = features.reshape(-1, features.shape[-1]).astype(np.float32, copy=False)
        is_bad = ~np.isfinite(NUMPY.row_sums(features)[0])
    is_bad &= True if rows.mask is None else rows.mask.ravel()
    if is_bad.any():
        raise ValueError(f"`features` has NaN or infinity in row {is_bad.argmax()}; fill it in")
    return features


def _as_members(given: Predictions, rows: Predictions) -> np.ndarray | None:
    if given.members is None:
        return None
    members = np.asarray(arguments.as_floats("members", given.members))
    if members.ndim < 2 or (*members.shape[:-2], members.shape[-1]) != rows.scores.shape:
        raise ValueError(f"members must be [..., M, K] for scores {rows.scores.shape}")
    return members.reshape(-1, *members.shape[-2:])


def with_members(given: Predictions, axis: int) -> Predictions:
    """For scores that hold an ensemble's members along that axis. Their mean takes their place."""
    scores = as_scores(given, ("logits", "probs"))
    axis = arguments.require_int("member_axis", axis, -scores.ndim)
    if axis == -1 or axis >= scores.ndim - 1:
        raise ValueError(f"`member_axis` must be before the classes' in {scores.shape}, not {axis}")
    xp = arrays_of(scores)
    members = xp.moveaxis(arguments.widen(scores), axis, -2)
    if given.kind == "logits" and given.source is None:
        lookalikes.refuse_probabilities(scores)
    with np.errstate(all="ignore"):
        mean = members.mean(-2) if given.kind == "probs" else xp.mean_of_members(members)
    return dataclasses.replace(given, scores=mean, members=members, member_axis=axis)


def _as_groups(given: Predictions, shape: tuple[int, ...]) -> tuple[Any, tuple[str, ...]]:
    if given.groups is None:
        return None, ()
    if given.group_names:
        return np.asarray(given.groups).reshape(-1), given.group_names
    values = observations.as_ids("groups", given.groups)
    if values.shape != shape:
        raise ValueError(f"groups must have shape {shape}, a value a row, not {values.shape}")
    names, codes = observations.numbered(values.ravel())
    return codes, tuple(map(str, names))


def _counted_rows(rows: Predictions) -> Predictions:
    counted = np.ones(len(rows.scores), bool) if rows.mask is None else rows.mask
    if rows.weights is not None:
        counted = counted & (rows.weights > 0)
    rows = dataclasses.replace(rows, mask=None)
    if not counted.all():
        rows = rows.take(np.flatnonzero(counted))
    if arguments.is_floating(rows.labels):
        rows = dataclasses.replace(rows, labels=arguments.widen(rows.labels))
    else:
        rows = dataclasses.replace(rows, labels=rows.labels.astype(np.int32, copy=False))
    if rows.weights is not None:
        rows = dataclasses.replace(rows, weights=rows.weights.astype(np.float64, copy=False))
    num_groups = 0 if rows.groups is None else np.count_nonzero(np.bincount(rows.groups))
    if num_groups > _MAX_GROUPS:
        raise ValueError(
            f"the rows fall into {num_groups:,} groups, and {_MAX_GROUPS:,} are the most; "
            "merge the values into ranges first"
        )
    return rows


def _with_counts(rows: Predictions, said: bool) -> Predictions:
    """Rows that share a case are one observation together, however many they count."""
    if said:
        observations.require_counts(rows.weights)
    shown = said or observations.is_table(rows.scores, rows.labels, rows.weights)
    return dataclasses.replace(rows, counts=shown and rows.cases is None)


def _binary_remedy(name: str) -> str:
    if name == "logits":
        return (
            "for one log-odds per example, use logits_from_binary; for one probability p, "
            "such as a sigmoid's output, use logits_from_probs on the two columns (1 - p, p)"
        )
    return "for one probability per example, use Confidences or stack (1 - p, p)"
