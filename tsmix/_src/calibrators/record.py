"""What a calibrator consists of. It loads no JAX."""

import dataclasses
import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tsmix._src.calibrators.arrays import Array, Arrays, Params

Fit = tuple[Params, Array]  # with a FitStatus
Chain = tuple[str, ...]  # methods, each fitted to the logits that the one before it gives


def _one() -> Array:
    import numpy as np  # which would double the time of `--help`

    return np.ones((), np.float32)


@dataclasses.dataclass(frozen=True)
class Settings:
    regularization: Any = dataclasses.field(default_factory=_one)
    num_bins: int = dataclasses.field(default=15, metadata={"static": True})


class Stored(NamedTuple):
    """A fitted array. In `shape`, "K" is the classes; other names are shared lengths."""

    shape: tuple[str | int, ...] = ()
    allows: Callable[[Array], Any] = lambda values: True  # of finite values, in NumPy
    holds_classes: bool = False
    since: int = 2  # the first file format that has it


def positive(values: Array) -> Array:
    return values > 0


def share(values: Array) -> Array:
    return (values >= 0) & (values <= 1.01)  # soft labels may sum to slightly over 1


def from_fits(module: str, name: str = "fit") -> Callable[..., Any]:
    """A function in `fits/`, which is imported, and JAX with it, only when it is called."""

    def call(*arguments: Any) -> Any:
        return getattr(importlib.import_module(f"{__package__}.fits.{module}"), name)(*arguments)

    return call


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """One calibrator.

    Attributes:
      name: Its module's, and what `method=` calls it.
      label: Its name in a sentence.
      fit: A pure function of `[N, K]` rows with weights, where a masked row weighs 0. Whatever it
        makes of bad values is thrown away.
      apply: From `xp`, its arrays and `[N, K]` logits to logits, in any array library.
      arrays: What `fit` gives and a file stores; or a function of the names that a file holds.
      rank: Its place in the list, the simplest first. Of those that do equally well, `diagnose`
        names the earliest.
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
    fit: Callable[[Any, Settings], Fit]
    apply: Callable[[Arrays, Params, Array], Array]
    arrays: Mapping[str, Stored] | Callable[[Collection[str]], Mapping[str, Stored]]
    rank: float = 10
    serves: Callable[[float, int], bool] = lambda rows, classes: rows >= 2 * classes
    needs_support: bool = False
    has_prior: bool = True
    compact: Callable[[Params], Params] = dict
    from_folds: Callable[[Any, int | None], Fit] | None = None
    blend: Callable[[Params], dict[str, float]] | None = None

    def stored(self, names: Collection[str]) -> Mapping[str, Stored]:
        return self.arrays(names) if callable(self.arrays) else self.arrays
