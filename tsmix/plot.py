"""Calibration plots. Each takes and returns matplotlib axes, and needs no display."""

from tsmix._src.plots.diagrams import (
    confidence_histogram,
    reliability_diagram,
    smooth_reliability_diagram,
)
from tsmix._src.plots.event import event_diagram

__all__ = [
    "confidence_histogram",
    "event_diagram",
    "reliability_diagram",
    "smooth_reliability_diagram",
]
