"""Calibration in JAX: d-Mixup, temperature scaling, calibrators and metrics.

`tsmix.models`, `tsmix.data`, `tsmix.training` and `tsmix.plot` are loaded on first use.
"""

from tsmix._src.calibrators.calibrator import Calibrator, apply_calibrator, fit_calibrator
from tsmix._src.checks.examples import Confidences, Probabilities
from tsmix._src.io.calibrator_files import load_calibrator, save_calibrator
from tsmix._src.logits import logits_from_binary, logits_from_probs
from tsmix._src.losses import softmax_cross_entropy
from tsmix._src.metrics.binned import (
    adaptive_calibration_error,
    average_calibration_error,
    debiased_squared_calibration_error,
    expected_calibration_error,
    maximum_calibration_error,
)
from tsmix._src.metrics.bins import ReliabilityBins, reliability_bins
from tsmix._src.metrics.decomposition import LossDecomposition, decompose_loss
from tsmix._src.metrics.intervals import (
    Interval,
    bootstrap_difference,
    bootstrap_interval,
    calibrated_baseline,
)
from tsmix._src.metrics.scores import accuracy, brier_score, kl_divergence, negative_log_likelihood
from tsmix._src.metrics.smooth import smooth_calibration_error
from tsmix._src.metrics.streaming import (
    MetricState,
    compute_metrics,
    init_metrics,
    merge_metrics,
    update_metrics,
)
from tsmix._src.mixing import mix_examples, mixup, mixup_loss
from tsmix._src.simplex import sample_simplex
from tsmix._src.status import FitStatus
from tsmix._src.temperature import TemperatureFit, apply_temperature, fit_temperature

__all__ = [
    "Calibrator",
    "Confidences",
    "FitStatus",
    "Interval",
    "LossDecomposition",
    "MetricState",
    "Probabilities",
    "ReliabilityBins",
    "TemperatureFit",
    "accuracy",
    "adaptive_calibration_error",
    "apply_calibrator",
    "apply_temperature",
    "average_calibration_error",
    "bootstrap_difference",
    "bootstrap_interval",
    "brier_score",
    "calibrated_baseline",
    "compute_metrics",
    "debiased_squared_calibration_error",
    "decompose_loss",
    "expected_calibration_error",
    "fit_calibrator",
    "fit_temperature",
    "init_metrics",
    "kl_divergence",
    "load_calibrator",
    "logits_from_binary",
    "logits_from_probs",
    "maximum_calibration_error",
    "merge_metrics",
    "mix_examples",
    "mixup",
    "mixup_loss",
    "negative_log_likelihood",
    "reliability_bins",
    "sample_simplex",
    "save_calibrator",
    "smooth_calibration_error",
    "softmax_cross_entropy",
    "update_metrics",
]

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name in ("data", "models", "plot", "training"):
        import importlib

        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
