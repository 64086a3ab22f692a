"""Calibration in JAX: d-Mixup, temperature scaling, calibrators and metrics.

The modules `data`, `models`, `plot`, `serve`, `sklearn`, `storage`, `theory` and `training` are
loaded on first use.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from tsmix._core import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "CALIBRATORS",
    "Calibrator",
    "Candidate",
    "Confidences",
    "Confusion",
    "Diagnosis",
    "FitStatus",
    "Interval",
    "LossDecomposition",
    "MetricState",
    "Neighborhoods",
    "Probabilities",
    "ReliabilityBins",
    "TemperatureFit",
    "accuracy",
    "adaptive_calibration_error",
    "apply_calibrator",
    "apply_temperature",
    "as_rows",
    "audit",
    "average_calibration_error",
    "bootstrap_difference",
    "bootstrap_interval",
    "brier_score",
    "calibrated_baseline",
    "compare",
    "compute_metrics",
    "debiased_squared_calibration_error",
    "decompose_loss",
    "diagnose",
    "evaluate",
    "expected_calibration_error",
    "find_neighbors",
    "fit_calibrator",
    "fit_temperature",
    "fit_temperature_from_batches",
    "init_metrics",
    "kl_divergence",
    "load_calibrator",
    "load_predictions",
    "logits_from_binary",
    "logits_from_probs",
    "maximum_calibration_error",
    "merge_metrics",
    "mix_examples",
    "mixup",
    "mixup_loss",
    "negative_log_likelihood",
    "neighbor_mixup",
    "reliability_bins",
    "sample_simplex",
    "save_calibrator",
    "save_report",
    "smooth_calibration_error",
    "softmax_cross_entropy",
    "update_metrics",
]

__version__ = "0.1.0"
_MODULES = ("data", "models", "plot", "serve", "storage", "theory", "training")
_OPTIONAL = ("sklearn",)  # kept out of dir(), or help(tsmix) would need them installed


def __getattr__(name: str) -> _typing.Any:
    if name in _MODULES + _OPTIONAL:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"{__name__}._core"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
