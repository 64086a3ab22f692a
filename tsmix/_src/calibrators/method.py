"""What a method of calibration consists of, and the pieces of formulas that several share."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.core.arrays import Array, Arrays, Params
from tsmix._src.core.status import FitStatus
from tsmix._src.core.validity import first_status

Chain = tuple[str, ...]  # methods, each fitted to the logits that the one before it gives


class Fit(NamedTuple):
    params: Params
    status: Array
    # On the host: the params if each row kept only that share of its weight. It starts from this
    # fit and keeps its priors, so it is quick. Without it, a fold is fitted from the start.
    refit: Callable[[Array], Params] | None = None


class Stored(NamedTuple):
    """A fitted array. In `shape`, "K" is the classes; other names are shared lengths."""

    shape: tuple[str | int, ...] = ()
    allows: Callable[[Array], Any] = lambda values: True  # of finite values, in NumPy
    holds_classes: bool = False


def positive(values: Array) -> Array:
    return values > 0


def share(values: Array) -> Array:
    return (values >= 0) & (values <= 1.01)  # soft labels may sum to slightly over 1


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """One method.

    Attributes:
      name: What `method=` calls it.
      label: Its name in a sentence.
      fit: A pure function of a `Sample`, in NumPy or JAX. Whatever it makes of bad values under a
        trace is thrown away. That of a blend takes a `CrossValidation` and the fold to leave out.
      apply: From `xp`, its arrays and `[N, K]` logits to logits, in any array library.
      arrays: What `fit` gives and a file stores; or a function of the names that a file holds.
      rank: Its place in the list, the simplest first. Of those that do equally well, `diagnose`
        names the earliest.
      serves: Whether `diagnose` and `auto` should try it on so many rows and classes.
      is_plain: Whether it has no prior and no smoothing, so that a true class of probability zero
        is an error.
      stands_alone: Whether `method=` takes it, or it is only a member of a blend.
      compact: Drops the padding that a trace's fixed shapes needed.
      blend: For a method that is made of others, the share of each.
    """

    name: str
    label: str
    fit: Callable[..., Fit]
    apply: Callable[[Arrays, Params, Array], Array]
    arrays: Mapping[str, Stored] | Callable[[Collection[str]], Mapping[str, Stored]]
    rank: float = 10
    serves: Callable[[float, int], bool] = lambda rows, classes: rows >= 2 * classes
    is_plain: bool = False
    stands_alone: bool = True
    compact: Callable[[Params], Params] = dict
    blend: Callable[[Params], dict[str, float]] | None = None

    def stored(self, names: Collection[str]) -> Mapping[str, Stored]:
        return self.arrays(names) if callable(self.arrays) else self.arrays

    def has_class_terms(self, names: Collection[str]) -> bool:
        return any("K" in stored.shape for stored in self.stored(names).values())


def status_of(converged: Array) -> Array:
    return first_status((~converged, FitStatus.NOT_CONVERGED), default=FitStatus.CONVERGED)


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def tempered(xp: Arrays, logits: Array, temperature: Array) -> Array:
    """The log-probabilities from which the richer methods start."""
    return xp.log_softmax(xp.temper(xp.below_top(logits), temperature))


def among_offered(xp: Arrays, logits: Array, offered: Array | None) -> Array:
    return logits if offered is None else xp.where(offered, logits, -math.inf)


def with_uniform_share(xp: Arrays, logits: Array, share: Array) -> Array:
    uniform = xp.log(share / logits.shape[-1])
    return xp.logaddexp(xp.log1p(-share) + xp.log_softmax(logits), uniform)


def without_zeros(xp: Arrays, logits: Array, smoothing: Array) -> Array:
    """A row with a probability of zero gets a `smoothing` share of the uniform prediction."""
    exposed = xp.any(logits == -math.inf, axis=-1, keepdims=True) & (smoothing > 0)
    share = xp.where(smoothing > 0, smoothing, 0.5)
    return xp.where_any(exposed, lambda: with_uniform_share(xp, logits, share), logits)
