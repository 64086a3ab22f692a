"""What a calibrator takes beside one model's logits, and the terms that those add to them.

The terms come first, and the calibrator's method is applied to their sum.
"""

import dataclasses
import difflib
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.calibrators.method import Stored, positive, tempered
from tsmix._src.core import arguments, observations
from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.dispatch import arrays_of, is_jax
from tsmix._src.core.predictions import Predictions

PREFIX = "terms."
FLOOR = -30.0  # below this a log-probability says no more than "not this class"
KNOTS = FLOOR, -4.0, -2.0, -0.5  # of each group's own curve


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a calibrator needs beside the logits.

    Attributes:
      num_features: The length of each row's `features`, or 0.
      groups: The names of the groups that it has seen. Any other gets the shared calibrator.
      num_members: How many models' logits it takes, or 0 for one model's.
      member_axis: Where those are among the axes of `logits`.
      feature_columns: Where the features were, if they came from a file.
      group_column: The same for the groups.
      member_files: The names of the members' files, if each had its own.
    """

    num_features: int = 0
    groups: tuple[str, ...] = ()
    num_members: int = 0
    member_axis: int = 0
    feature_columns: tuple[str, ...] = ()
    group_column: str | None = None
    member_files: tuple[str, ...] = ()


class Extra(NamedTuple):
    """Those inputs, for `[N, K]` logits, in any array library."""

    features: Array = None  # [N, D]
    groups: Array = None  # [N], places among the groups, or -1
    members: Array = None  # [N, M, K] logits


def own_terms(params: Params) -> Params:
    return {key.removeprefix(PREFIX): x for key, x in params.items() if key.startswith(PREFIX)}


def combine(xp: Arrays, terms: Params, logits: Array, **extra: Array) -> Array:
    """A probability of zero stays one, and a bad value makes its row NaN."""
    total = shared_terms(xp, terms, logits, Extra(**extra))
    if "group_curves" in terms:
        total = group_terms(xp, terms, total, extra["groups"])
    return finished(xp, terms, logits, total)


def shared_terms(xp: Arrays, terms: Params, logits: Array, extra: Extra) -> Array:
    total = terms["scale"] * floored(xp, logits, terms["unit"]) + terms["bias"][None, :]
    for index in range(terms["member_weights"].shape[0] if "member_weights" in terms else 0):
        own = floored(xp, extra.members[:, index, :], terms["member_units"][index])
        own = xp.maximum(own, terms["member_floors"][index])
        total = total + terms["member_weights"][index] * own
    if "feature_matrix" in terms:
        centred = xp.astype(extra.features, logits.dtype) - terms["feature_centre"][None, :]
        total = total + xp.matmul(centred, terms["feature_matrix"])
    return total


def group_terms(xp: Arrays, terms: Params, shared: Array, groups: Array) -> Array:
    """The tables' last row is what all have in common, for a group that was not seen."""
    unseen = terms["group_curves"].shape[0] - 1
    places = xp.where((groups >= 0) & (groups < unseen), groups, unseen)
    total = log_probs = xp.clip(xp.log_softmax(shared), min=FLOOR)
    curves = xp.take(terms["group_curves"], places, axis=0)
    for index, knot in enumerate(KNOTS):
        total = total + curves[:, index : index + 1] * xp.clip(log_probs, min=knot)
    if "group_biases" in terms:
        total = total + xp.take(terms["group_biases"], places, axis=0)
    if "group_scales" in terms:
        total = total + xp.take(terms["group_scales"], places, axis=0) * log_probs
    return total


def finished(xp: Arrays, terms: Params, logits: Array, total: Array) -> Array:
    """A class that had no row keeps the model's own probability."""
    if "seen" in terms:
        is_seen, own = terms["seen"][None, :] > 0, floored(xp, logits, terms["unit"])
        mass = xp.log(xp.row_sum(xp.where(is_seen, xp.exp(own), 0.0)))
        total = xp.where(is_seen, xp.log_softmax(xp.where(is_seen, total, -math.inf)) + mass, own)
    valid = xp.all(xp.abs(total) < math.inf, axis=1, keepdims=True)
    return xp.nan_unless(valid, xp.where(logits == -math.inf, -math.inf, total))


def floored(xp: Arrays, logits: Array, unit: Array) -> Array:
    return xp.clip(tempered(xp, logits, unit), min=FLOOR)


def require_inputs(inputs: Inputs | None, features: Any, groups: Any) -> None:
    """That a caller gives those that the fit had, and no others."""
    inputs = inputs or Inputs()
    needs = {"features": (inputs.num_features, features), "groups": (inputs.groups, groups)}
    for name, (is_needed, given) in needs.items():
        if is_needed and given is None:
            raise ValueError(f"the calibrator was fitted with `{name}`, and needs them here too")
        if not is_needed and given is not None:
            raise ValueError(f"the calibrator was fitted without `{name}`; leave them out")


def require_shapes(inputs: Inputs, batch_shape: tuple[int, ...], extra: Extra) -> None:
    wanted = (*batch_shape, inputs.num_features), batch_shape
    for name, array, shape in zip(Extra._fields, extra, wanted, strict=False):
        if array is not None and tuple(array.shape) != shape:
            raise ValueError(f"`{name}` must have the shape {shape}, not {tuple(array.shape)}")


def require_members(inputs: Inputs, shape: tuple[int, ...], axis: int) -> None:
    if len(shape) < 2 or not -len(shape) <= axis < len(shape) or shape[axis] != inputs.num_members:
        raise ValueError(
            f"the calibrator was fitted to {inputs.num_members} members, and needs the logits of "
            f"them all along axis {inputs.member_axis}; these have the shape {shape}"
        )


def require_order(inputs: Inputs, files: tuple[str, ...]) -> None:
    """Nothing but its place says which member a file is. Its name can show a slip."""

    def nearest(name: str) -> int:
        ratios = [difflib.SequenceMatcher(None, name, x).ratio() for x in inputs.member_files]
        return int(np.argmax(ratios)) if ratios.count(max(ratios)) == 1 else -1

    places = list(map(nearest, files)) if inputs.member_files else []
    if places != sorted(places) == list(range(inputs.num_members)):
        raise ValueError(
            f"by their names, the files are in another order than the fit's, which was "
            f"{', '.join(inputs.member_files)}; give them in that order, or rename them"
        )


def places_of_groups(inputs: Inputs, groups: Any, names: tuple[str, ...] = ()) -> Array:
    """`groups` are ids; or with `names`, places among those. Whole numbers may be on a device."""
    if is_jax(groups) and not names:
        return places_of_numbers(arrays_of(groups), inputs, groups)
    if not names:
        ids = observations.as_ids("groups", groups)
        names, codes = observations.numbered(ids.ravel())
        groups = codes.reshape(ids.shape)
    known = {name: place for place, name in enumerate(inputs.groups)}
    return np.array([known.get(group_name(name), -1) for name in names], np.int32)[groups]


def places_of_numbers(xp: Arrays, inputs: Inputs, groups: Array) -> Array:
    if not all(name.lstrip("-").isdecimal() for name in inputs.groups):
        raise ValueError("the calibrator's groups have names, so give `groups` as a list of them")
    places = xp.as_index(xp.zeros_like(groups)) - 1
    for place, name in enumerate(inputs.groups):
        places = xp.where(groups == int(name), place, places)
    return places


def group_name(name: object) -> str:
    """A file may spell the group 3 as 3.0."""
    text = str(name).strip()
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdecimal() else text


def has_inputs(rows: Predictions) -> bool:
    return any(x is not None for x in (rows.features, rows.groups, rows.members))


def stored_arrays(inputs: Inputs, names: Collection[str]) -> dict[str, Stored]:
    arrays = {"unit": Stored(allows=positive), "scale": Stored(), "bias": Stored(("K",))}
    count, groups = (inputs.num_members,), len(inputs.groups) + 1
    if inputs.num_members:
        arrays |= {"member_weights": Stored(count), "member_floors": Stored(count)}
        arrays["member_units"] = Stored(count, positive)
    if inputs.num_features:
        arrays["feature_centre"] = Stored((inputs.num_features,))
        arrays["feature_matrix"] = Stored((inputs.num_features, "K"))
    optional = {"seen": Stored(("K",))}
    if inputs.groups:
        arrays["group_curves"] = Stored((groups, len(KNOTS)))
        optional |= dict.fromkeys(("group_biases", "group_scales"), Stored((groups, "K")))
    arrays |= {name: stored for name, stored in optional.items() if PREFIX + name in names}
    return {PREFIX + name: stored for name, stored in arrays.items()}


def as_inputs(fields: Any) -> Inputs:
    """From a stored calibrator."""
    inputs = Inputs(**fields)
    for name in ("num_features", "num_members", "member_axis"):
        arguments.require_int(name, getattr(inputs, name), -32 if name == "member_axis" else 0)
    lists = "groups", "feature_columns", "member_files"
    return Inputs(**fields | {x: tuple(map(str, getattr(inputs, x))) for x in lists})
