"""The settings of the data that a study's configuration names."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from experiments._study.protocols import PROTOCOLS, Row

STUDIES = ("gaussian", "benchmarks", "overlap")


@dataclasses.dataclass(frozen=True)
class Condition:
    """A value of μ, a level of noise, or a number of classes with their overlap."""

    value: Any
    name: str  # for files
    label: str  # for people
    keys: dict[str, Any]  # for rows

    def select(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if self.keys.items() <= row.items()]


def conditions(config: Mapping[str, Any]) -> list[Condition]:
    if config["experiment"] == "gaussian":
        return [Condition(mu, f"mu{mu}", f"μ = {mu}", {"mu": mu}) for mu in config["mu"]]
    if config["experiment"] == "overlap":
        return [
            Condition((k, x), f"k{k}-overlap{x}", f"k = {k}, overlap {x:g}", {"k": k, "overlap": x})
            for k, x in itertools.product(config["classes"], config["overlap"])
        ]
    keys = {key: config[key] for key in ("dataset", "official")}
    return [
        Condition(x, f"noise{x}", noise_title(config, x), keys | {"noise": x})
        for x in config["noise"]
    ]


def protocols_of(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The published code's protocol serves to compare with the paper's tables alone."""
    return ("standard",) if config["experiment"] == "overlap" else PROTOCOLS


def noise_title(config: Mapping[str, Any], noise: float) -> str:
    return f"{config['dataset']}, {percent(noise)} label noise"


def percent(share: float) -> str:
    return f"{100 * share:g}%"
