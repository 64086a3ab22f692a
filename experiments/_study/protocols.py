"""Scores predictions under the two protocols: the paper's text, and its published code."""

from typing import Any, Literal

import numpy as np
from scipy import special

import tsmix
from experiments._study.problems import Problem
from experiments._study.settings import WITH_FEATURES, Config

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
_GIST = ("nll", "ece", *ACE.values())
_STEP_SIZE = 0.01
_ITERATIONS = 20
_GRADIENT_TOLERANCE = 1e-7
_CHANGE_TOLERANCE = 1e-9
_MIN_CURVATURE = 1e-10

Row = dict[str, Any]
Labelled = tuple[np.ndarray, np.ndarray]  # logits and labels


def protocols_of(config: Config) -> tuple[str, ...]:
    """The published code's protocol serves only to compare with the paper's tables."""
    return ("standard",) if config["experiment"] == "overlap" else PROTOCOLS


def calibration_mode(protocol: str, num_classes: int) -> Literal["top_label", "positive_class"]:
    return "positive_class" if protocol == "paper" and num_classes == 2 else "top_label"


def model_rows(protocol: str, held: Labelled, test: Labelled, problem: Problem) -> list[Row]:
    """A row without temperature scaling, and one with it."""
    logits, labels = test
    fit = _temperature(protocol, *held)
    plain = _test_row(protocol, logits, labels, problem)
    scaled = _test_row(protocol, logits / fit["temperature"], labels, problem)
    scaled |= {"scaled": True, "calibrator": "temperature"} | fit
    for name, version in problem.calibration_labels.items():
        fit = _temperature(protocol, held[0], version)
        gist = _gist(protocol, logits / fit["temperature"], labels, *_GIST)
        scaled.setdefault("by_calibration_labels", {})[name] = fit | gist
    if problem.posterior_logits is None:
        return [plain, scaled]
    oracle = oracle_row(logits, special.softmax(problem.posterior_logits, axis=1))
    return [row | {f"oracle_{key}": x for key, x in oracle.items()} for row in (plain, scaled)]


def calibrator_row(
    name: str, held: Labelled, test: Labelled, problem: Problem, features: Any = (None, None)
) -> Row:
    """`features` are those of the held and of the test rows."""
    method = "auto" if name == WITH_FEATURES else name
    calibrator = tsmix.fit_calibrator(*held, method=method, features=features[0])
    logits = tsmix.apply_calibrator(calibrator, test[0], features=features[1])
    row = _test_row("standard", logits, test[1], problem)
    row |= {"scaled": True, "calibrator": name, "temperature": None}
    return row | {"status": _status(calibrator), "blend": calibrator.blend}


def reference_rows(protocol: str, problem: Problem) -> list[Row]:
    labels = problem.test[1]
    references = {"uniform": np.zeros((len(labels), problem.num_classes), np.float32)}
    if problem.posterior_logits is not None:
        references["bayes"] = problem.posterior_logits
    return [
        {"method": name} | score(protocol, logits, labels, problem.posterior_logits)
        for name, logits in references.items()
    ]


def score(
    protocol: str, logits: np.ndarray, labels: np.ndarray, posterior_logits: np.ndarray | None
) -> Row:
    """The row of predictions as they stand. Its `kl` is to the true posterior, not the labels."""
    row: Row = {"protocol": protocol, "scaled": False, "calibrator": "none"}
    row |= {"temperature": 1.0, "status": None}
    row |= tsmix.evaluate(logits, labels, mode=calibration_mode(protocol, logits.shape[-1]))
    if posterior_logits is None:
        return row | {"kl": None}
    return row | {"kl": expected_kl(logits, special.softmax(posterior_logits, axis=1))}


def oracle_row(logits: np.ndarray, posterior: np.ndarray) -> Row:
    """Eq. 2.4, on the test inputs."""
    fit = _temperature("standard", logits, posterior)
    return fit | {"kl": expected_kl(logits / fit["temperature"], posterior)}


def expected_kl(logits: np.ndarray, posterior: np.ndarray) -> float:
    # Rounding can take a divergence of zero just below it.
    return max(0.0, float(tsmix.kl_divergence(logits, posterior)))


def _temperature(protocol: str, logits: np.ndarray, labels: np.ndarray) -> Row:
    if protocol == "paper":
        return {"temperature": paper_temperature(logits, labels), "status": "not_converged"}
    fit = tsmix.fit_temperature(logits, labels)
    return {"temperature": float(fit.temperature), "status": _status(fit)}


def _test_row(protocol: str, logits: np.ndarray, labels: np.ndarray, problem: Problem) -> Row:
    row = score(protocol, logits, labels, problem.posterior_logits)
    for name, version in problem.test_labels.items():
        gist = _gist(protocol, logits, version, "accuracy", *_GIST)
        row.setdefault("by_test_labels", {})[name] = gist
    return row


def _gist(protocol: str, logits: np.ndarray, labels: np.ndarray, *keys: str) -> Row:
    row = score(protocol, logits, labels, None)
    return {key: row[key] for key in keys}


def _status(fit: tsmix.TemperatureFit | tsmix.Calibrator) -> str:
    return tsmix.FitStatus(int(fit.status)).name.lower()


def paper_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The temperature of the authors' published code: twenty short L-BFGS steps from T = 1.

    This imitates PyTorch's optimiser with step size 0.01 and no line search. It does not converge,
    and is here only because the paper's tables follow from it. Use `tsmix.fit_temperature`.
    """
    logits = np.asarray(logits, np.float64)
    temperature = inverse_curvature = 1.0
    loss, slope = _loss_and_slope(logits, labels, temperature)
    for iteration in range(_ITERATIONS):
        direction = -inverse_curvature * slope
        if abs(slope) <= _GRADIENT_TOLERANCE or slope * direction > -_CHANGE_TOLERANCE:
            break
        step = _STEP_SIZE * direction / (max(1.0, abs(slope)) if iteration == 0 else 1.0)
        temperature += step
        new_loss, new_slope = _loss_and_slope(logits, labels, temperature)
        if abs(step) <= _CHANGE_TOLERANCE or abs(new_loss - loss) < _CHANGE_TOLERANCE:
            break
        # In one dimension, L-BFGS's whole history comes down to the newest usable secant.
        if (new_slope - slope) * step > _MIN_CURVATURE:
            inverse_curvature = step / (new_slope - slope)
        loss, slope = new_loss, new_slope
    return temperature


def _loss_and_slope(
    logits: np.ndarray, labels: np.ndarray, temperature: float
) -> tuple[float, float]:
    """The NLL, and its derivative in the temperature."""
    log_probs = special.log_softmax(logits / temperature, axis=1)
    true = log_probs[np.arange(len(labels)), labels]
    expected = (np.exp(log_probs) * log_probs).sum(axis=1)
    return float(-true.mean()), float(np.mean(true - expected) / temperature)
