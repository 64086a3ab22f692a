"""Scores predictions under the two protocols: the paper's text, and its published code."""

from typing import Any, Literal

import jax
import numpy as np

import tsmix
from experiments._study.paper_fit import paper_temperature

PROTOCOLS = ("standard", "paper")
# Which metric the tables call "ACE".
ACE = {"standard": "adaptive_ce", "paper": "average_ce"}
EXPLANATION = (
    "The standard protocol is the paper's text: the temperature minimises the calibration NLL, "
    "batch norm uses statistics re-estimated on the clean training inputs, ECE is top-label, and "
    "ACE has equal-mass bins. The paper protocol is the authors' published code: 20 short L-BFGS "
    "steps that leave T near 1, each test batch's own statistics, positive-class ECE for two "
    "classes, and ACE as the plain mean over non-empty bins."
)
INTERPOLATES = 0.99  # the training accuracy at which a model counts as fitting its labels

Row = dict[str, Any]
Labelled = tuple[np.ndarray, np.ndarray]


def calibration_mode(protocol: str, num_classes: int) -> Literal["top_label", "positive_class"]:
    return "positive_class" if protocol == "paper" and num_classes == 2 else "top_label"


def score_model(
    protocol: str, calibration: Labelled, test: Labelled, posterior_logits: np.ndarray | None
) -> list[Row]:
    """A row without temperature scaling, and one with it."""
    logits, labels = test
    if protocol == "paper":
        temperature, status = paper_temperature(*calibration), "not_converged"
    else:
        fit = tsmix.fit_temperature(*calibration)
        temperature, status = float(fit.temperature), status_name(fit)
    oracle = (
        {} if posterior_logits is None else score_oracle(logits, jax.nn.softmax(posterior_logits))
    )
    return [
        score(protocol, logits, labels, posterior_logits) | oracle,
        score(protocol, logits / temperature, labels, posterior_logits)
        | {
            "scaled": True,
            "calibrator": "temperature",
            "temperature": temperature,
            "status": status,
        }
        | oracle,
    ]


def score_briefly(protocol: str, calibration: Labelled, test: Labelled) -> Row:
    """The gist of the scaled row."""
    row = score_model(protocol, calibration, test, None)[1]
    return {key: row[key] for key in ("temperature", "status", "nll", "ece", *ACE.values())}


def score(
    protocol: str, logits: np.ndarray, labels: np.ndarray, posterior_logits: np.ndarray | None
) -> Row:
    """The row of predictions as they stand. Its `kl` is to the true posterior, not the labels."""
    row: Row = {"protocol": protocol, "scaled": False, "calibrator": "none"}
    row |= {"temperature": 1.0, "status": None}
    row |= tsmix.evaluate(logits, labels, mode=calibration_mode(protocol, logits.shape[-1]))
    if posterior_logits is None:
        return row | {"kl": None}
    return row | {"kl": expected_kl(logits, jax.nn.softmax(posterior_logits))}


def score_oracle(logits: np.ndarray, posterior: Any) -> Row:
    """Eq. 2.4, on the test inputs."""
    fit = tsmix.fit_temperature(logits, posterior)
    return {
        "oracle_temperature": float(fit.temperature),
        "oracle_status": status_name(fit),
        "oracle_kl": expected_kl(logits / float(fit.temperature), posterior),
    }


def expected_kl(logits: np.ndarray, posterior: Any) -> float:
    # Rounding can take a divergence of zero just below it.
    return max(0.0, float(tsmix.kl_divergence(logits, posterior)))


def calibrator_of(row: Row) -> str:
    """A row that names no calibrator has a temperature or nothing."""
    return row.get("calibrator", "temperature" if row["scaled"] else "none")


def status_name(fit: tsmix.TemperatureFit | tsmix.Calibrator) -> str:
    return tsmix.FitStatus(int(fit.status)).name.lower()
