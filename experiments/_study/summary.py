"""A study's rows, gathered by condition and over seeds into the cells of a table."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from experiments._study.protocols import Row
from experiments._study.settings import Config, parse_method

REFERENCES = {"uniform": "Uniform", "bayes": "Bayes"}


@dataclasses.dataclass(frozen=True)
class Condition:
    """A value of μ, a level of noise, or a number of classes with their overlap."""

    value: Any
    name: str  # for files
    label: str  # for people
    keys: dict[str, Any]  # for rows

    def select(self, rows: Sequence[Row]) -> list[Row]:
        return select(rows, **self.keys)


def conditions(config: Config) -> list[Condition]:
    if config["experiment"] == "gaussian":
        return [Condition(mu, f"mu{mu}", f"μ = {mu}", {"mu": mu}) for mu in config["mu"]]
    if config["experiment"] == "overlap":
        return [
            Condition((k, x), f"k{k}-overlap{x}", f"k = {k}, overlap {x:g}", {"k": k, "overlap": x})
            for k, x in itertools.product(config["classes"], config["overlap"])
        ]
    name = config["dataset"]
    keys = {"dataset": name, "official": config["official"]}
    return [
        Condition(x, f"noise{x}", f"{name}, {percent(x)} label noise", keys | {"noise": x})
        for x in config["noise"]
    ]


def select(rows: Iterable[Row], **keys: object) -> list[Row]:
    return [row for row in rows if keys.items() <= row.items()]


@dataclasses.dataclass(frozen=True)
class Line:
    """The rows of one method and one calibrator, under one protocol: one row per seed."""

    method: str
    calibrator: str
    rows: list[Row]
    expected_seeds: int

    @property
    def scaled(self) -> bool:
        return self.calibrator == "temperature"

    @property
    def label(self) -> str:
        return method_label(self.method, self.calibrator) + self.shortfall

    @property
    def shortfall(self) -> str:
        return "" if len(self.rows) == self.expected_seeds else f" (n={len(self.rows)})"

    def nested(self, kind: str, name: str) -> "Line":
        """Of the figures that each row holds under these two keys."""
        return dataclasses.replace(self, rows=[row[kind][name] for row in self.rows])

    def values(self, key: str) -> np.ndarray:
        """A figure that is missing or was not finite is NaN."""
        return np.array([row.get(key) for row in self.rows], float)

    def cell(self, key: str, *, digits: int = 3) -> str:
        """The mean, and with several seeds the population standard deviation, as in the paper."""
        values = self.values(key)
        if np.isnan(values).any():
            return ""
        return spread(values.mean(), values.std() if len(values) > 1 else None, digits)

    def temperature(self, prefix: str = "") -> str:
        """The median, since a seed's best temperature may be infinite."""
        if not self.scaled or self.rows[0].get(f"{prefix}status") is None:
            return ""
        values = [
            np.inf if row[f"{prefix}status"] == "at_infinity" else row[f"{prefix}temperature"]
            for row in self.rows
        ]
        median = np.median(values)
        return "∞" if np.isinf(median) else f"{median:.{2 if median < 100 else 0}f}"


def lines(rows: Sequence[Row], protocol: str) -> list[Line]:
    """The trained methods in their usual order, then the references."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in select(rows, protocol=protocol):
        groups.setdefault((row["method"], row["calibrator"]), []).append(row)
    trained = sorted({name for name, _ in groups} - set(REFERENCES), key=parse_method)
    seeds = max(map(len, groups.values()), default=0)
    calibrators = dict.fromkeys(["none", "temperature", *sorted(name for _, name in groups)])
    options = itertools.product((*trained, *REFERENCES), calibrators)
    return [Line(*option, groups[option], seeds) for option in options if option in groups]


def method_label(method: str, calibrator: str = "none") -> str:
    suffix = {"none": "", "temperature": " + TS"}.get(calibrator, f" + {calibrator}")
    return (REFERENCES.get(method) or parse_method(method).label) + suffix


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def spread(mean: float, deviation: float | None, digits: int = 3) -> str:
    return f"{mean:.{digits}f}" + ("" if deviation is None else f"±{deviation:.{digits}f}")


def percent(share: float) -> str:
    return f"{100 * share:g}%"
