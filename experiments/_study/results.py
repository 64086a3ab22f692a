"""Gathers a folder's finished runs into results.json, tables and figures."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from experiments._study import folder, reports
from experiments._study.protocols import Row
from tsmix._src.atomic import write_text
from tsmix._src.cli.command import note
from tsmix._src.cli.tables import markdown, print_report


@dataclasses.dataclass(frozen=True)
class Condition:
    """One setting of the data: a value of μ, or a level of noise."""

    value: float
    name: str  # for files
    label: str  # for people
    keys: dict[str, Any]  # for rows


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
    from experiments._study.figures import write_diagrams  # matplotlib is slow to import

    with folder.writable(out, wait=True):
        config, rows, missing = _collect(out)
        gaussian = config["experiment"] == "gaussian"
        describe = reports.gaussian_report if gaussian else reports.image_report
        report = [*describe(config, rows)] if rows else []
        if missing:
            report.append(f"Runs not finished ({len(missing)}): {', '.join(missing)}.")
        write_text(out / "table.md", markdown(report))
        caption = (reports.gaussian_caption if gaussian else reports.image_caption)(config)
        for condition in conditions(config):
            if own := [row for row in rows if condition.keys.items() <= row.items()]:
                write_diagrams(out, condition.name, condition.label, own, caption)
    print_report(report)
    note(f"\nResults, tables, figures and predictions are in {out}")


def _collect(out: Path) -> tuple[dict[str, Any], list[Row], list[str]]:
    """The folder's configuration, its rows, and the names of the runs that it lacks."""
    saved = folder.read_results(out)
    config, made_in = saved["config"], saved.get("environment")
    rows: list[Row] = []
    missing = []
    for condition, seed in itertools.product(conditions(config), range(config["seeds"])):
        references: list[Row] = []
        for method in config["methods"]:
            path = folder.run_path(out, condition.name, method, seed)
            if (record := folder.read_run(path)) is None:
                missing.append(path.name)
                continue
            rows += record["rows"]
            references, made_in = references or record["references"], record["environment"]
        rows += references
    if len(rows) < len(saved["rows"]) and not (out / "runs").exists():
        raise ValueError(f"{out} has results.json but not its runs/ folder; nothing was changed")
    folder.write_results(out, config, rows, made_in)
    return config, rows, missing
