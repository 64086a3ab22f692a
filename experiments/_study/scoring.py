"""Turns a trained model into saved predictions, and those into rows."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import tsmix
from experiments._study import folder, protocols
from experiments._study.problem import Problem
from experiments._study.protocols import Row
from experiments._study.runs import Trained, predict
from tsmix import training


def save_and_score(
    path: Path, trained: Trained, problem: Problem, protocol_names: Sequence[str]
) -> list[Row]:
    """Saves the weights and the predictions. The rows are without a temperature, and with one."""
    for leftover in path.glob("weights*"):  # of a run that stopped while scoring
        shutil.rmtree(leftover)
    training.save_variables(path / "weights", trained.variables)

    rows = []
    for protocol in protocol_names:
        calibration, test = (
            (predict(trained.model, trained.variables, inputs, protocol), labels)
            for inputs, labels in (problem.calibration, problem.test)
        )
        folder.save_predictions(path, "calibration", protocol, *calibration)
        folder.save_predictions(path, "test", protocol, *test)
        plain, scaled = protocols.score_model(protocol, calibration, test, problem.posterior_logits)
        if problem.calibration_labels:
            scaled["by_calibration_labels"] = {
                name: protocols.score_briefly(protocol, (calibration[0], labels), test)
                for name, labels in problem.calibration_labels.items()
            }
        for row in (plain, scaled):
            logits = test[0] / row["temperature"]
            rows.append(row | _by_test_labels(protocol, logits, problem) | trained.fit)
    return rows


def score_calibrator(path: Path, name: str, problem: Problem) -> Row:
    """From the saved predictions, so a finished run can gain a calibrator."""
    calibrator = tsmix.fit_calibrator(
        *folder.load_predictions(path, "calibration", "standard"), method=name
    )
    raw, labels = folder.load_predictions(path, "test", "standard")
    logits = np.asarray(tsmix.apply_calibrator(calibrator, raw))
    row = protocols.score("standard", logits, labels, problem.posterior_logits)
    row |= {"scaled": True, "calibrator": name, "temperature": None}
    row |= {"status": protocols.status_name(calibrator), "blend": calibrator.blend}
    return row | _by_test_labels("standard", logits, problem)


def reference_rows(problem: Problem, protocol_names: Sequence[str]) -> list[Row]:
    labels = problem.test[1]
    references = {"uniform": np.zeros((len(labels), problem.num_classes), np.float32)}
    if problem.posterior_logits is not None:
        references["bayes"] = problem.posterior_logits
    return [
        {"method": name} | protocols.score(protocol, logits, labels, problem.posterior_logits)
        for name, logits in references.items()
        for protocol in protocol_names
    ]


def _by_test_labels(protocol: str, logits: np.ndarray, problem: Problem) -> Row:
    mode = protocols.calibration_mode(protocol, problem.num_classes)
    versions = (problem.test_labels or {}).items()
    scores = {name: tsmix.evaluate(logits, labels, mode=mode) for name, labels in versions}
    kept = ("accuracy", "nll", "ece", *protocols.ACE.values())
    gist = {name: {key: row[key] for key in kept} for name, row in scores.items()}
    return {"by_test_labels": gist} if gist else {}
