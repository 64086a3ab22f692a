"""The names of `tsmix`, apart so that `tsmix --help` need not import JAX."""

# ruff: noqa: F401
from tsmix._src.audit.audit import audit
from tsmix._src.calibrators.calibrator import Calibrator, apply_calibrator, fit_calibrator
from tsmix._src.calibrators.methods import METHODS as CALIBRATORS
from tsmix._src.checks.examples import Confidences, Probabilities
from tsmix._src.diagnosis.compare import compare
from tsmix._src.diagnosis.confusions import Confusion
from tsmix._src.diagnosis.diagnose import diagnose
from tsmix._src.diagnosis.result import Candidate, Diagnosis
from tsmix._src.io.calibrator_files import load_calibrator, save_calibrator
from tsmix._src.io.predictions.public import load_predictions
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
from tsmix._src.metrics.evaluation import evaluate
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
from tsmix._src.mixing.mixup import mix_examples, mixup, mixup_loss
from tsmix._src.mixing.neighbors import Neighborhoods, find_neighbors, neighbor_mixup
from tsmix._src.mixing.simplex import sample_simplex
from tsmix._src.report.page import save_report
from tsmix._src.rows import as_rows
from tsmix._src.status import FitStatus
from tsmix._src.temperature import TemperatureFit, apply_temperature, fit_temperature
from tsmix._src.temperature_stream import fit_temperature_from_batches
