"""Calibration plots. Each takes and returns matplotlib axes, and needs no display."""

from tsmix._src.report.plots import (
    confidence_histogram,
    event_diagram,
    reliability_diagram,
    smooth_reliability_diagram,
)

__all__ = [
    "confidence_histogram",
    "event_diagram",
    "reliability_diagram",
    "smooth_reliability_diagram",
]
