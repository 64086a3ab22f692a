from ._src.analysis.audit import audit
from ._src.analysis.confusions import Confusion
from ._src.analysis.diagnose import Candidate, Diagnosis
from ._src.analysis.trying import try_calibrator
from ._src.calibrators.calibrator import Calibrator, apply_calibrator
from ._src.calibrators.fitting import fit_calibrator
from ._src.calibrators.methods import CALIBRATORS
from ._src.calibrators.stored import load_calibrator, save_calibrator
from ._src.core.conversions import as_rows, logits_from_binary, logits_from_probs
from ._src.core.predictions import Confidences, Predictions, Probabilities
from ._src.core.status import FitStatus
from ._src.io.predictions.public import load_predictions
from ._src.losses import softmax_cross_entropy
from ._src.metrics.errors import ReliabilityBins, adaptive_calibration_error, average_calibration_error, debiased_squared_calibration_error, expected_calibration_error, maximum_calibration_error, reliability_bins, smooth_calibration_error
from ._src.metrics.intervals import Interval
from ._src.metrics.resampling import bootstrap_difference, bootstrap_interval, calibrated_baseline
from ._src.metrics.scores import LossDecomposition, accuracy, brier_score, decompose_loss, evaluate, kl_divergence, negative_log_likelihood
from ._src.metrics.streaming import MetricState, compute_metrics, init_metrics, merge_metrics, update_metrics
from ._src.mixing import mix_examples, mixup, mixup_loss
from ._src.neighbors.mixing import neighbor_mixup
from ._src.neighbors.neighborhoods import Neighborhoods, find_neighbors
from ._src.report.comparison import compare
from ._src.report.diagnosis import diagnose
from ._src.report.page import format_report, save_report
from ._src.simplex import sample_simplex
from ._src.temperature.fit import TemperatureFit, apply_temperature, fit_temperature
from ._src.temperature.stream import fit_temperature_from_batches
