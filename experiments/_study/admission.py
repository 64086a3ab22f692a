"""What is checked before a study touches its folder."""

from collections.abc import Iterable
from pathlib import Path

import tsmix
from experiments._study import folder, own_code
from experiments._study.methods import file_name, is_reference
from experiments._study.options import Training
from experiments._study.plan import read_plan
from experiments._study.problem import Problem


def require_sensible(settings: Training, rows: int) -> None:
    for name in settings.calibrators:
        if name not in tsmix.CALIBRATORS:
            raise ValueError(
                f"--calibrators: unknown calibrator {name!r}; choose {', '.join(tsmix.CALIBRATORS)}"
            )
    for method in settings.methods:
        if method.family == "nn-mixup" and not method.d <= settings.neighbors < rows:
            raise ValueError(
                f"{method.name} needs --neighbors from {method.d} to {rows - 1}, "
                f"not {settings.neighbors}"
            )
    if is_reference(settings.model) and settings.precision != "float32":
        raise ValueError(f"--precision does not reach {settings.model}; set the dtype in the model")


def fingerprints(settings: Training, problems: Iterable[Problem]) -> own_code.Fingerprints:
    """Traces the user's code, so a fault in it shows before anything is trained."""
    tracers = {x.name: own_code.objective_fingerprint for x in settings.methods if x.reference}
    if is_reference(settings.model):
        tracers[settings.model] = own_code.model_fingerprint
    if not tracers:
        return {}
    batches = sorted({batch_of(problem, settings.batch_size) for problem in problems})
    return {name: trace(name, batches) for name, trace in tracers.items()}


def batch_of(problem: Problem, batch_size: int) -> tuple[int, tuple[int, ...]]:
    return problem.num_classes, (batch_size, *problem.train[0].shape[1:])


def require_same_code(out: Path, code: own_code.Fingerprints) -> None:
    """Over all seeds, since a table takes their mean."""
    for path in sorted(out.glob("runs/*/")) if code else ():
        record = folder.read_run(path)
        if record is None and any(path.glob("checkpoints/step-*")):
            record = read_plan(path / "checkpoints")
        if name := own_code.first_changed((record or {}).get("code", {}), code):
            is_method = f"-{file_name(name)}-seed" in path.name
            stale = out / "runs" / f"*-{file_name(name)}-seed*" if is_method else out
            raise ValueError(
                f"{out} holds runs made with other code under the name {name}; choose another "
                f"--out, or delete {stale} to train anew"
            )
