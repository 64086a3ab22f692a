"""One way to ask for a score, whether it is the paper's or ours."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from experiments._study.protocols import ACE, Row
from experiments._study.published import PUBLISHED
from experiments._study.summary import method_label, select, spread

# A value of μ, or a data set with its label noise.
Setting: TypeAlias = float | tuple[str, float]
# Each results.json, by the name of its folder.
Results: TypeAlias = Mapping[str, dict[str, Any]]

LONG_RUN = "gaussian-200-epochs"
FITTED_RUN = "svhn-resnext50"
SOURCE_TITLES = "Published", "Ours, as the authors' code", "Ours, converged temperature"
MUS = (0.25, 0.05, 0.01)
NOISE = (0.0, 0.25, 0.5)
PAPER_DATASETS = ("cifar10", "cifar100", "svhn")
DATASETS = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
    "fashion_mnist": "Fashion-MNIST",
}


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value for each seed; or, from the paper, one value and the deviation that it states."""

    values: np.ndarray
    stated_deviation: float | None = None

    @classmethod
    def exactly(cls, value: float) -> "Estimate":
        return cls(np.array([value]))

    @classmethod
    def average(cls, estimates: Iterable["Estimate"]) -> "Estimate":
        """Seed by seed, if all have the same seeds."""
        first, *others = estimates
        if not others:
            return first
        if all(len(other.values) == len(first.values) for other in others):
            return cls(np.mean([x.values for x in (first, *others)], axis=0))
        return cls.exactly(float(np.mean([x.mean for x in (first, *others)])))

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def deviation(self) -> float | None:
        return float(self.values.std()) if len(self.values) > 1 else self.stated_deviation

    def text(self, digits: int = 3) -> str:
        return spread(self.mean, self.deviation, digits)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.values - other.values)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.values / other.values)

    def __abs__(self) -> "Estimate":
        return Estimate(np.abs(self.values))


class NotPublishedError(LookupError):
    pass


# (setting, model, metric). A model is a method's name, with "+ts" or "+auto" if it is calibrated.
Scores: TypeAlias = Callable[[Setting, str, str], Estimate]


def published_score(setting: Setting, model: str, metric: str) -> Estimate:
    if not isinstance(setting, tuple):
        figures = PUBLISHED["gaussian"][str(setting)][model_label(model)]
    elif metric.startswith("train_"):
        return Estimate.exactly(PUBLISHED["training_logits"][setting[0]][metric])
    else:
        figures = PUBLISHED["images"][setting[0]][str(setting[1])][model_label(model)]
    if metric not in figures:
        raise NotPublishedError(metric)
    mean, deviation = figures[metric]
    return Estimate(np.array([mean]), deviation)


@dataclasses.dataclass(frozen=True)
class Measured:
    results: Results
    protocol: str
    gaussian: str = "gaussian"  # the folder of the Gaussian runs

    def __call__(self, setting: Setting, model: str, metric: str) -> Estimate:
        key = ACE[self.protocol] if metric == "ace" else metric
        return Estimate(np.array([row[key] for row in self.rows(setting, model)], float))

    def rows(self, setting: Setting, model: str) -> list[Row]:
        """One for each seed, in order."""
        keys: Row
        if isinstance(setting, tuple):
            name, keys = setting[0], {"noise": setting[1]}
        else:
            name, keys = self.gaussian, {"mu": setting}
        method, calibrator = _parse(model)
        keys |= {"method": method, "calibrator": calibrator, "protocol": self.protocol}
        rows = select(self.results[name]["rows"], **keys)
        rows.sort(key=lambda row: row["seed"])
        if [row["seed"] for row in rows] != list(range(self.results[name]["config"]["seeds"])):
            raise ValueError(
                f"{name}/results.json lacks runs of {model_label(model)} at "
                f"{setting_label(setting)}; finish the study first"
            )
        return rows


def sources(results: Results) -> dict[str, Scores]:
    """In the order of SOURCE_TITLES."""
    ours = {protocol: Measured(results, protocol) for protocol in ("paper", "standard")}
    return {"published": published_score, **ours}


def image_settings(datasets: Iterable[str]) -> list[Setting]:
    return [(dataset, noise) for dataset in datasets for noise in NOISE]


def model_label(model: str) -> str:
    return method_label(*_parse(model))


def setting_label(setting: Setting) -> str:
    if isinstance(setting, tuple):
        return f"{DATASETS.get(setting[0], setting[0])}, {setting[1]:.0%}"
    return f"μ = {setting}"


def _parse(model: str) -> tuple[str, str]:
    method, _, calibrator = model.partition("+")
    return method, {"": "none", "ts": "temperature"}.get(calibrator, calibrator)
