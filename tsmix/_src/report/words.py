"""Figures and names, as they stand in a sentence or a table."""

import math
from collections.abc import Sequence

from tsmix._src.analysis.held_out import FREQUENCIES, RAW
from tsmix._src.calibrators.methods import find_method
from tsmix._src.metrics.intervals import Interval

_LABELS = {RAW: "the raw model", FREQUENCIES: "class frequencies"}


def label(candidate: str) -> str:
    return _LABELS.get(candidate) or find_method(candidate).label


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(share: float | None) -> str:
    """With two digits of the distance from 0 or 1, so that 99.96% is not 100%."""
    if share is None:
        return "n/a"
    distance = float(f"{min(share, 1 - share):.2g}")
    decimals = min(max(-1 - math.floor(math.log10(distance)), 0), 4) if distance > 0 else 0
    return f"{share:.{decimals}%}"


def listing(names: Sequence[str], most: int = 5) -> str:
    first = ", ".join(map(short, names[:most]))
    return f"{first} and {len(names) - most:,} more" if names[most:] else first


def short(name: str) -> str:
    """Long names often differ only at their ends."""
    return name if len(name) <= 40 else f"{name[:20]}...{name[-17:]}"


def figure(value: float | None, digits: int = 4) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}" if abs(value) < 1e5 else f"{value:.3g}"


def signed(interval: Interval, digits: int = 4) -> str:
    """An estimate, then its interval."""

    def with_sign(value: float) -> str:
        return f"+{figure(value + 0.0, digits)}" if value >= 0 else figure(value, digits)

    estimate, low, high = (with_sign(float(x)) for x in vars(interval).values())
    return f"{estimate} ({low} to {high})"
