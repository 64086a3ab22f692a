"""The tables of the theory experiment."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from experiments._study.protocols import Row
from experiments._theory.cell import FITTED_PER_CLASS, MIN_FITTED
from experiments._theory.curves import NAMES, TRAINED, UNTRAINED, curve
from tsmix._src.console.tables import Report, Table


def known_answer(k: np.ndarray, alpha: float) -> np.ndarray:
    """The oracle-scaled nearest neighbour's KL, for even k and infinitely many samples."""
    right = (1 + alpha) / 2
    entropy = special.entr(right) + special.entr(1 - right)
    return entropy + (1 - right) * np.log(k - 1) - (1 - alpha) * np.log(2)


def theory_report(config: Mapping[str, Any], rows: Sequence[Row]) -> Report:
    report: list[Table | str] = [_untrained_table(config, rows), _premises_table(config, rows)]
    if config["trained_k"]:
        report.append(_trained_table(config, rows))
    return [
        *report,
        f"The overlap map is fitted to {FITTED_PER_CLASS} fresh labels a class, and to at least "
        f"{MIN_FITTED}. {caption(config)} The slope is in ln k. "
        "The formula is the interpolator's KL at even k "
        "with infinitely many points. Regular is the share of its training points that meet "
        "Definition 3.2; reached, the share of test points that a mixture gives. Interpolated is "
        "the share of points that meet Definition 3.1 (ERM) or 3.4 (Mixup).",
    ]


def caption(config: Mapping[str, Any]) -> str:
    return (
        f"{config['per_class']} training points per class; "
        f"mean and standard deviation over {config['seeds']} seed{'s' * (config['seeds'] > 1)}."
    )


def _untrained_table(config: Mapping[str, Any], rows: Sequence[Row]) -> Table:
    ks = np.array(config["k"])
    shown = np.unique(np.geomspace(1, len(ks), 4).round().astype(int) - 1)
    body = []
    for dim, alpha in itertools.product(config["dims"], config["alpha"]):
        for method in UNTRAINED[dim != config["dims"][0] :]:  # uniform is alike in all dimensions
            found = curve(rows, dim=dim, alpha=alpha, method=method)
            cells = [found.cell(i) for i in shown]
            slope = "" if found.slope is None else f"{found.slope:.3f}"
            body.append([f"{dim}-d, α = {alpha}: {NAMES[method].partition(',')[0]}", *cells, slope])
            if (dim, method) == (1, "erm_oracle"):
                known = [f"{known_answer(k, alpha):.3f}" * int(k % 2 == 0) for k in ks[shown]]
                body.append([f"{dim}-d, α = {alpha}: its formula", *known, ""])
    header = ["", *(f"k = {k}" for k in ks[shown]), "Slope"]
    return Table("Expected KL to the true posterior; ERM has the oracle temperature", header, body)


def _premises_table(config: Mapping[str, Any], rows: Sequence[Row]) -> Table:
    columns = (
        ("erm_oracle", "regular"),
        ("mixup_optimum", "reached"),
        ("mixup_optimum", "sampling_error"),
    )
    body = [
        [
            f"{dim}-d",
            *(f"{curve(rows, key, dim=dim, method=m).mean.mean():.3f}" for m, key in columns),
        ]
        for dim in config["dims"]
    ]
    header = ("", "Regular", "Reached", "Optimum's standard error")
    return Table("Premises, averaged over k and α", header, body)


def _trained_table(config: Mapping[str, Any], rows: Sequence[Row]) -> Table:
    body = []
    for dim, (index, k) in itertools.product(config["dims"], enumerate(config["trained_k"])):
        cells = [f"{dim}-d, k = {k}"]
        for method in TRAINED:
            scaled, unscaled, share = (
                curve(rows, key, dim=dim, method=method)
                for key in ("kl", "unscaled_kl", "interpolated")
            )
            cells.append(scaled.cell(index))
            cells += [f"{unscaled.mean[index]:.3f}", f"{share.mean[index]:.2f}"]
        body.append(cells)
    header = ["", *(x for name in ("ERM", "Mixup") for x in (name, "T = 1", "Interpolated"))]
    return Table(
        f"Trained MLPs at α = {config['alpha'][0]}: KL at the oracle temperature", header, body
    )
