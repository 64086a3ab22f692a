"""Gathers a folder's finished runs into results.json, tables and figures."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments._study import folder, reports
from experiments._study.outputs import Outputs
from experiments._study.protocols import PROTOCOLS, Row
from tsmix._src.console.command import note
from tsmix._src.console.tables import print_report


@dataclasses.dataclass(frozen=True)
class Condition:
    """One setting of the data: a value of μ, or a level of noise."""

    value: float
    name: str  # for files
    label: str  # for people
    keys: dict[str, Any]  # for rows

    def select(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if self.keys.items() <= row.items()]


def conditions(config: Mapping[str, Any]) -> list[Condition]:
    if config["experiment"] == "gaussian":
        return [Condition(mu, f"mu{mu}", f"μ = {mu}", {"mu": mu}) for mu in config["mu"]]
    keys = {key: config[key] for key in ("dataset", "official")}
    return [
        Condition(x, f"noise{x}", reports.noise_title(config, x), keys | {"noise": x})
        for x in config["noise"]
    ]


def collect(out: Path) -> None:
    with folder.writable(out, wait=True):
        _collect(out)


def publish(out: Path) -> None:
    """Under the folder's lock, so that the last shard to end has the last word."""
    from experiments._study.diagrams import measure_diagrams  # matplotlib is slow to import

    with folder.writable(out, wait=True):
        results = _collect(out)
        results["diagrams"] = [
            condition.keys | diagram
            for condition in conditions(results["config"])
            if (rows := condition.select(results["rows"]))
            for diagram in measure_diagrams(out, condition.name, rows)
        ]
        folder.update_results(out, diagrams=results["diagrams"])
        outputs = study_outputs(results)
        outputs.write(out)
    print_report(outputs.report)
    note(f"\nResults, tables, figures and predictions are in {out}")


def study_outputs(results: Mapping[str, Any]) -> Outputs:
    from experiments._study.diagrams import draw_diagrams

    config, rows = results["config"], results["rows"]
    gaussian = config["experiment"] == "gaussian"
    describe = reports.gaussian_report if gaussian else reports.image_report
    report = [*describe(config, rows)] if rows else []
    if missing := _missing_runs(config, rows):
        report.append(f"Runs not finished ({len(missing)}): {', '.join(missing)}.")

    caption = (reports.gaussian_caption if gaussian else reports.image_caption)(config)
    figures = {}
    for condition, protocol in itertools.product(conditions(config), PROTOCOLS):
        own = condition.select(results.get("diagrams", []))
        if drawn := [diagram for diagram in own if diagram["protocol"] == protocol]:
            draw = functools.partial(draw_diagrams, drawn, condition.label, caption)
            figures[f"{condition.name}-{protocol}"] = draw
    return Outputs(report, figures)


def _missing_runs(config: Mapping[str, Any], rows: Sequence[Row]) -> list[str]:
    missing = []
    for condition in conditions(config):
        finished = {(row["seed"], row["method"]) for row in condition.select(rows)}
        for seed, method in itertools.product(range(config["seeds"]), config["methods"]):
            if (seed, method) not in finished:
                missing.append(folder.run_name(condition.name, method, seed))
    return missing


def _collect(out: Path) -> dict[str, Any]:
    """Rewrites results.json from the finished runs, and returns it."""
    saved = folder.read_results(out)
    config, made_in = saved["config"], saved.get("environment") or folder.environment()
    rows: list[Row] = []
    for condition, seed in itertools.product(conditions(config), range(config["seeds"])):
        references: list[Row] = []
        for method in config["methods"]:
            if record := folder.read_run(folder.run_path(out, condition.name, method, seed)):
                rows += record["rows"]
                references, made_in = references or record["references"], record["environment"]
        rows += references
    if len(rows) < len(saved["rows"]) and not (out / "runs").exists():
        raise ValueError(f"{out} has results.json but not its runs/ folder; nothing was changed")
    return folder.update_results(out, rows=rows, environment=made_in)
