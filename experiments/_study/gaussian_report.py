"""The paper's Table 2, beside ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from experiments._study.options import reductions
from experiments._study.protocols import ACE, EXPLANATION, Row
from experiments._study.summary import Line, lines, reduction_note, spread
from experiments._study.tables import Report, Table

# Chidambaram & Ge, Table 2: mean and standard deviation of NLL, ECE and ACE. ERM is with
# temperature scaling, and the others are without.
_PUBLISHED = {
    0.25: {
        "erm": ((0.2593, 0.0341), (0.0407, 0.0026), (0.3114, 0.0520)),
        "mixup": ((0.1912, 0.0111), (0.1161, 0.0096), (0.1629, 0.0192)),
        "2-mixup": ((0.2205, 0.0338), (0.1490, 0.0226), (0.1918, 0.0282)),
        "4-mixup": ((0.2729, 0.0299), (0.1979, 0.0199), (0.1804, 0.0103)),
    },
    0.05: {
        "erm": ((3.7331, 0.4986), (0.4047, 0.0173), (0.2755, 0.0225)),
        "mixup": ((0.7487, 0.0356), (0.1481, 0.0227), (0.1456, 0.0218)),
        "2-mixup": ((0.7197, 0.0150), (0.1169, 0.0095), (0.1192, 0.0175)),
        "4-mixup": ((0.6784, 0.0079), (0.0549, 0.0164), (0.1374, 0.0370)),
    },
    0.01: {
        "erm": ((4.2977, 0.5641), (0.4686, 0.0059), (0.2972, 0.0167)),
        "mixup": ((0.8247, 0.0400), (0.1945, 0.0204), (0.2174, 0.0416)),
        "2-mixup": ((0.7996, 0.0331), (0.1842, 0.0292), (0.2085, 0.0324)),
        "4-mixup": ((0.7444, 0.0254), (0.1018, 0.0305), (0.2279, 0.0408)),
    },
}


def gaussian_report(config: Mapping[str, Any], rows: Sequence[Row]) -> Report:
    report: list[Table | str] = []
    for mu in config["mu"]:
        chosen = [row for row in rows if row["mu"] == mu]
        report += [_paper_table(mu, chosen), _standard_table(mu, chosen)]
    legend = (
        "TS is temperature scaling; T = ∞ is the uniform prediction. KL is to the true posterior, "
        "and the oracle T minimises it."
    )
    if config["seeds"] > 1:
        legend += " Cells are the mean ± standard deviation over seeds; T is the median."
    return [*report, EXPLANATION, f"{legend} {reduction_note(reductions(config))}"]


def _paper_table(mu: float, rows: Sequence[Row]) -> Table:
    def cells(line: Line) -> list[str]:
        in_paper = line.scaled == (line.method == "erm")
        published = _PUBLISHED.get(mu, {}).get(line.method) if in_paper else None
        cells = [line.label, line.temperature()]
        for index, key in enumerate(("nll", "ece", ACE["paper"])):
            cells += [line.cell(key), spread(*published[index]) if published else ""]
        return cells

    header = ("Method", "T", "NLL", "published", "ECE", "published", "ACE", "published")
    return Table(f"μ = {mu}, paper protocol", header, [cells(x) for x in lines(rows, "paper")])


def _standard_table(mu: float, rows: Sequence[Row]) -> Table:
    keys = ("accuracy", "nll", "ece", ACE["standard"], "kl")
    body = [
        [
            line.label,
            line.temperature(),
            *map(line.cell, keys),
            line.temperature("oracle_") if line.scaled else "",
        ]
        for line in lines(rows, "standard")
    ]
    header = ("Method", "T", "Accuracy", "NLL", "ECE", "ACE", "KL", "Oracle T")
    return Table(f"μ = {mu}, standard protocol", header, body)
