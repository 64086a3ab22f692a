"""Log-odds whose columns are yes-or-no forecasts of their own."""

from typing import Any

import numpy as np

from tsmix._src.checks import arguments, lookalikes


def as_label_columns(
    logits: Any, labels: Any, mask: Any, weights: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """On the host: log-odds and outcomes `[N, L]`, weights `[N]`, and where those rows were."""
    logits, labels = arguments.as_floats("logits", logits), arguments.as_floats("labels", labels)
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise ValueError(
            f"with multilabel=True, logits must be [..., L] with L >= 2, not {logits.shape}"
        )
    shape, size = logits.shape[:-1], logits.shape[-1]
    if labels.shape != logits.shape:
        raise ValueError(
            f"with multilabel=True, labels must hold a 0 or a 1 for each of the logits "
            f"{logits.shape}, not have shape {labels.shape}"
        )
    weights = np.ones(shape) if weights is None else arguments.as_floats("weights", weights)
    arguments.require_shape("weights", weights, shape)
    mask = arguments.as_mask(mask, shape)
    if not arguments.is_concrete((logits, labels, mask, weights)):
        raise TypeError("multilabel=True runs on the host; call it outside jit, vmap and grad")
    weights = np.where(True if mask is None else mask, np.asarray(weights, float), 0).ravel()
    logits, labels = (
        np.asarray(x, arguments.wide_dtype(x)).reshape(-1, size) for x in (logits, labels)
    )
    for bad, fault in (
        (~(np.isfinite(weights) & (weights >= 0)), "weights has a negative or non-finite value"),
        (np.isnan(logits).any(1), "logits has NaN"),
        (~((labels >= 0) & (labels <= 1)).all(1), "labels has a value outside 0 to 1"),
    ):
        if (bad := bad & (weights != 0)).any():
            raise ValueError(f"{fault} in row {bad.argmax()}; leave such rows out with mask")
    if not len(kept := np.flatnonzero(weights)):
        raise ValueError("no example is left: the rows are masked, weigh 0, or there are none")
    logits = logits[kept]
    lookalikes.refuse_sigmoids("with multilabel=True, logits", logits, "give log(p) - log(1 - p)")
    return logits, labels[kept], weights[kept], kept


def two_classes(log_odds: np.ndarray) -> np.ndarray:
    """The logits `[..., 2]` of no and yes. An infinite log-odds becomes a probability of zero."""
    return np.stack([np.minimum(-log_odds, 0), np.minimum(log_odds, 0)], axis=-1)


def two_class_labels(outcomes: np.ndarray) -> np.ndarray:
    if np.all((outcomes == 0) | (outcomes == 1)):
        return outcomes.astype(np.int32)
    return np.stack([1 - outcomes, outcomes], axis=-1)
