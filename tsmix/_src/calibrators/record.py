"""What a calibrator consists of."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tsmix._src.checks.examples import Examples

Params = dict[str, jax.Array]
Fit = tuple[Params, jax.Array]  # with a FitStatus


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    regularization: Any = dataclasses.field(default_factory=lambda: np.ones((), np.float32))
    num_bins: int = dataclasses.field(default=15, metadata={"static": True})


class Stored(NamedTuple):
    """A fitted array. In `shape`, "K" is the classes; other names are shared lengths."""

    shape: tuple[str | int, ...] = ()
    allows: Callable[[np.ndarray], Any] = np.isfinite
    holds_classes: bool = False
    since: int = 2  # the first file format that has it


def positive(values: np.ndarray) -> np.ndarray:
    return values > 0


def share(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values <= 1.01)  # soft labels may sum to slightly over 1


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """One calibrator.

    Attributes:
      name: Its module's, and what `method=` calls it.
      label: Its name in a sentence.
      fit: A pure function of `[N, K]` rows with weights, where a masked row weighs 0. Whatever it
        makes of bad values is thrown away.
      apply: From its arrays and `[N, K]` logits to logits.
      arrays: What `fit` gives and a file stores; or a function of the names that a file holds.
      serves: Whether `diagnose` and `auto` should try it on so many rows and classes.
      needs_support: Whether a true class of probability zero is an error.
      has_prior: Whether the weights' sum matters.
      compact: Drops the padding that a trace's fixed shapes needed.
      from_folds: For a method that is made of other methods' cross-validated fits: its fit
        without one fold of a `CrossValidation`, or without none. Its `fit` runs on the host.
      blend: The share of each method that it is made of.
    """

    name: str
    label: str
    fit: Callable[[Examples, Settings], Fit]
    apply: Callable[[Params, jax.Array], jax.Array]
    arrays: Mapping[str, Stored] | Callable[[Collection[str]], Mapping[str, Stored]]
    serves: Callable[[float, int], bool] = lambda rows, classes: rows >= 2 * classes
    needs_support: bool = False
    has_prior: bool = True
    compact: Callable[[Params], Params] = dict
    from_folds: Callable[[Any, int | None], Fit] | None = None
    blend: Callable[[Params], dict[str, float]] | None = None

    def stored(self, names: Collection[str]) -> Mapping[str, Stored]:
        return self.arrays(names) if callable(self.arrays) else self.arrays
