"""Any method for several labels: each label's slope and bias, then the method on two classes."""

from typing import Any

SLOPES, BIASES = "label_slopes", "label_biases"


def apply(xp: Any, method: Any, params: dict[str, Any], log_odds: Any) -> Any:
    """From log-odds `[N, L]` to log-odds."""
    shared = {name: x for name, x in params.items() if name not in (SLOPES, BIASES, "clip")}
    if "clip" in params:
        limit = xp.log(1 / params["clip"] - 1)
        log_odds = xp.minimum(xp.maximum(log_odds, -limit), limit)
    finite = xp.isfinite(log_odds)
    moved = xp.where(finite, log_odds, 0.0) * params[SLOPES][None, :] + params[BIASES][None, :]
    cells = xp.reshape(xp.where(finite, moved, log_odds), (-1, 1))
    pairs = xp.concat([xp.where(cells > 0, -cells, 0.0), xp.where(cells > 0, 0.0, cells)], axis=1)
    calibrated = xp.calibrate(method, shared, pairs)
    return xp.reshape(calibrated[:, 1] - calibrated[:, 0], (-1, params[SLOPES].shape[0]))
