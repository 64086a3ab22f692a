# The names of `tsmix`. Each is imported from here when it is first used.

from ._src.analysis.audit import audit as audit
from ._src.analysis.confusions import Confusion as Confusion
from ._src.analysis.diagnose import Candidate as Candidate, Diagnosis as Diagnosis
from ._src.analysis.monitor import adapt as adapt
from ._src.analysis.trying import try_calibrator as try_calibrator
from ._src.calibrators.calibrator import (
    Calibrator as Calibrator,
    apply_calibrator as apply_calibrator,
)
from ._src.calibrators.deciding import decide as decide
from ._src.calibrators.fitting import fit_calibrator as fit_calibrator
from ._src.calibrators.methods import CALIBRATORS as CALIBRATORS
from ._src.calibrators.stored import (
    load_calibrator as load_calibrator,
    save_calibrator as save_calibrator,
)
from ._src.calibrators.terms.inputs import Inputs as Inputs
from ._src.core.conversions import (
    as_rows as as_rows,
    logits_from_binary as logits_from_binary,
    logits_from_probs as logits_from_probs,
)
from ._src.core.predictions import (
    Confidences as Confidences,
    Predictions as Predictions,
    Probabilities as Probabilities,
)
from ._src.core.status import FitStatus as FitStatus
from ._src.decisions.rules import Decisions as Decisions, Rules as Rules
from ._src.files.costs import read_costs as read_costs
from ._src.files.pairing import (
    join_predictions as join_predictions,
    pair_predictions as pair_predictions,
)
from ._src.files.reading import (
    load_predictions as load_predictions,
    read_predictions as read_predictions,
)
from ._src.files.rewriting import (
    read_new_predictions as read_new_predictions,
    rewrite_predictions as rewrite_predictions,
)
from ._src.metrics.errors import (
    ReliabilityBins as ReliabilityBins,
    adaptive_calibration_error as adaptive_calibration_error,
    average_calibration_error as average_calibration_error,
    debiased_squared_calibration_error as debiased_squared_calibration_error,
    expected_calibration_error as expected_calibration_error,
    maximum_calibration_error as maximum_calibration_error,
    reliability_bins as reliability_bins,
    smooth_calibration_error as smooth_calibration_error,
)
from ._src.metrics.intervals import Interval as Interval
from ._src.metrics.resampling import (
    bootstrap_difference as bootstrap_difference,
    bootstrap_interval as bootstrap_interval,
    calibrated_baseline as calibrated_baseline,
)
from ._src.metrics.scores import (
    LossDecomposition as LossDecomposition,
    accuracy as accuracy,
    brier_score as brier_score,
    decompose_loss as decompose_loss,
    evaluate as evaluate,
    kl_divergence as kl_divergence,
    negative_log_likelihood as negative_log_likelihood,
)
from ._src.metrics.streaming import (
    MetricState as MetricState,
    compute_metrics as compute_metrics,
    init_metrics as init_metrics,
    merge_metrics as merge_metrics,
    update_metrics as update_metrics,
)
from ._src.mixing.cutmix import cutmix as cutmix
from ._src.mixing.losses import softmax_cross_entropy as softmax_cross_entropy
from ._src.mixing.mixup import (
    mix_examples as mix_examples,
    mixup as mixup,
    mixup_loss as mixup_loss,
)
from ._src.mixing.neighbors import (
    Neighborhoods as Neighborhoods,
    find_neighbors as find_neighbors,
    neighbor_mixup as neighbor_mixup,
)
from ._src.mixing.simplex import sample_simplex as sample_simplex
from ._src.report.comparison import compare as compare
from ._src.report.diagnosis import diagnose as diagnose
from ._src.report.monitoring import monitor as monitor
from ._src.report.page import format_report as format_report, save_report as save_report
from ._src.temperature.fit import (
    TemperatureFit as TemperatureFit,
    apply_temperature as apply_temperature,
    fit_temperature as fit_temperature,
)
from ._src.temperature.stream import fit_temperature_from_batches as fit_temperature_from_batches

__version__: str
