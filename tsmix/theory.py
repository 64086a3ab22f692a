"""The paper's definitions as functions. They run on the host, in float64, and cannot be jitted."""

from tsmix._src.theory.distributions import (
    overlapping_posterior,
    overlapping_supports,
    sample_overlapping,
)
from tsmix._src.theory.interpolators import (
    ErmCheck,
    MixupCheck,
    Regularity,
    check_erm_interpolator,
    check_mixup_interpolator,
    estimate_regularity,
    nearest_neighbor_interpolator,
)
from tsmix._src.theory.mixup import MixupOptimum, in_mixing_set, mixup_optimum, sample_mixing_set

__all__ = [
    "ErmCheck",
    "MixupCheck",
    "MixupOptimum",
    "Regularity",
    "check_erm_interpolator",
    "check_mixup_interpolator",
    "estimate_regularity",
    "in_mixing_set",
    "mixup_optimum",
    "nearest_neighbor_interpolator",
    "overlapping_posterior",
    "overlapping_supports",
    "sample_mixing_set",
    "sample_overlapping",
]
