"""The temperature of the authors' published code: twenty short L-BFGS steps from T = 1.

This imitates PyTorch's optimiser with step size 0.01 and no line search. It does not converge,
and is here only because the paper's tables follow from it. Use `tsmix.fit_temperature`.
"""

import numpy as np

_STEP_SIZE, _ITERATIONS = 0.01, 20
_GRADIENT_TOLERANCE, _CHANGE_TOLERANCE, _MIN_CURVATURE = 1e-7, 1e-9, 1e-10


def paper_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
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
    scaled = logits / temperature
    scaled -= scaled.max(axis=1, keepdims=True)
    masses = np.exp(scaled)
    norm = masses.sum(axis=1)
    true = scaled[np.arange(len(labels)), labels]
    expected = (masses * scaled).sum(axis=1) / norm
    return float(np.mean(np.log(norm) - true)), float(np.mean(true - expected) / temperature)
