"""Reports on one folder or on several, in the forms that a paper needs."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments._study import folder, results, sweep
from experiments._study.conditions import STUDIES
from experiments._study.for_papers import write_for_papers
from experiments._study.protocols import calibrator_of
from tsmix._src.console.command import note
from tsmix._src.console.tables import print_report


def write_report(paths: Sequence[Path], out: Path) -> None:
    """Only `out` is written to. If it is the one study, its results.json is brought up to date."""
    paths = list({path.resolve(): path for path in paths}.values())
    in_place = [path.resolve() for path in paths] == [out.resolve()]
    for path in paths:
        if folder.read_results(path)["config"].get("experiment") not in STUDIES:
            raise ValueError(f"{path} is not from experiments.gaussian, benchmarks or overlap")
    if not in_place and (out / "results.json").exists():
        raise ValueError(f"{out} is a study's own folder; choose another --out")
    with contextlib.ExitStack() as stack:
        if in_place:
            stack.enter_context(folder.writable(out, wait=True))
        studies = {str(path): _up_to_date(path) for path in paths}
        if len(studies) > 1:
            entries = sweep.sweep_entries(studies)
            outputs, rows = sweep.sweep_outputs(studies, entries), sweep.sweep_rows(entries)
        else:
            (study,) = studies.values()
            outputs = results.study_outputs(study)
            rows = [row | {"calibrator": calibrator_of(row)} for row in study["rows"]]
            if in_place:
                folder.update_results(out, **study)
        out.mkdir(parents=True, exist_ok=True)
        write_for_papers(out, outputs, rows)
    print_report(outputs.report)
    note(f"\ntable.md, tables.tex, rows.csv and the figures, as PNG and PDF, are in {out}")


def _up_to_date(path: Path) -> dict[str, Any]:
    """A results.json that was copied without its runs is taken as it is."""
    if not (path / "runs").exists():
        return folder.read_results(path)
    return results.with_diagrams(path, results.gathered(path))
