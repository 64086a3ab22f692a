"""Gathers a folder's finished runs into results.json, tables and figures."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from experiments._study import folder, reports
from experiments._study.conditions import conditions
from experiments._study.outputs import Outputs
from experiments._study.protocols import PROTOCOLS, Row
from tsmix._src.console.command import note
from tsmix._src.console.tables import print_report


def collect(out: Path) -> None:
    with folder.writable(out, wait=True):
        found = gathered(out)
        # The curves are most of the file, so they wait for the end.
        folder.update_results(out, rows=found["rows"], environment=found["environment"])


def publish(out: Path) -> None:
    """Under the folder's lock, so that the last shard to end has the last word."""
    with folder.writable(out, wait=True):
        outputs = study_outputs(folder.update_results(out, **with_diagrams(out, gathered(out))))
        outputs.write(out)
    print_report(outputs.report)
    note(f"\nResults, tables, figures and predictions are in {out}")


def gathered(out: Path) -> dict[str, Any]:
    """The folder's results, with the rows and curves of every run that has finished by now."""
    saved = folder.read_results(out)
    config, made_in = saved["config"], saved.get("environment") or folder.environment()
    rows: list[Row] = []
    curves: list[Row] = []
    for condition, seed in itertools.product(conditions(config), range(config["seeds"])):
        references: list[Row] = []
        for method in config["methods"]:
            if record := folder.read_run(folder.run_path(out, condition.name, method, seed)):
                rows += record["rows"]
                if points := record.get("curve"):
                    columns = {key: [point[key] for point in points] for key in points[0]}
                    curves.append(condition.keys | {"method": method, "seed": seed} | columns)
                references, made_in = references or record["references"], record["environment"]
        rows += references
    if len(rows) < len(saved["rows"]) and not (out / "runs").exists():
        raise ValueError(f"{out} has results.json but not its runs/ folder; nothing was changed")
    return saved | {"rows": rows, "curves": curves, "environment": made_in}


def with_diagrams(out: Path, results: dict[str, Any]) -> dict[str, Any]:
    from experiments._study.diagrams import measure_diagrams  # matplotlib is slow to import

    if results["config"]["experiment"] == "overlap":
        return results
    diagrams = [
        condition.keys | diagram
        for condition in conditions(results["config"])
        if (rows := condition.select(results["rows"]))
        for diagram in measure_diagrams(out, condition.name, rows)
    ]
    return results | {"diagrams": diagrams}


def study_outputs(results: Mapping[str, Any]) -> Outputs:
    from experiments._overlap.report import overlap_outputs
    from experiments._study.curves import draw_curves

    config = results["config"]
    own = (overlap_outputs if config["experiment"] == "overlap" else _paper_outputs)(results)
    curves = {
        condition.name: functools.partial(draw_curves, drawn, condition.label, caption_of(config))
        for condition in conditions(config)
        if (drawn := condition.select(results.get("curves", [])))
    }
    return Outputs([*own.report, *missing_note(results)], own.figures, curves)


def _paper_outputs(results: Mapping[str, Any]) -> Outputs:
    from experiments._study.diagrams import draw_diagrams

    config, rows = results["config"], results["rows"]
    figures = {}
    for condition, protocol in itertools.product(conditions(config), PROTOCOLS):
        own = condition.select(results.get("diagrams", []))
        if drawn := [diagram for diagram in own if diagram["protocol"] == protocol]:
            draw = functools.partial(draw_diagrams, drawn, condition.label, caption_of(config))
            figures[f"{condition.name}-{protocol}"] = draw
    gaussian = config["experiment"] == "gaussian"
    describe = reports.gaussian_report if gaussian else reports.image_report
    return Outputs(describe(config, rows) if rows else [], figures)


def caption_of(config: Mapping[str, Any]) -> str:
    from experiments._overlap.report import caption

    captions = {"gaussian": reports.gaussian_caption, "benchmarks": reports.image_caption}
    return captions.get(config["experiment"], caption)(config)


def missing_note(results: Mapping[str, Any]) -> list[str]:
    config, missing = results["config"], []
    for condition in conditions(config):
        finished = {(row["seed"], row["method"]) for row in condition.select(results["rows"])}
        for seed, method in itertools.product(range(config["seeds"]), config["methods"]):
            if (seed, method) not in finished:
                missing.append(folder.run_name(condition.name, method, seed))
    return [f"Runs not finished ({len(missing)}): {', '.join(missing)}."] if missing else []
