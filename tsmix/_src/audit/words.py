"""Figures and names in a sentence."""

import math
from collections.abc import Sequence


def percent(share: float | None) -> str:
    """With two digits of the distance from 0 or 1, so that 99.96% is not 100%."""
    if share is None:
        return "n/a"
    distance = float(f"{min(share, 1 - share):.2g}")
    decimals = min(max(-1 - math.floor(math.log10(distance)), 0), 4) if distance > 0 else 0
    return f"{share:.{decimals}%}"


def listing(names: Sequence[str], most: int = 5) -> str:
    rest = len(names[most:])
    return ", ".join(names[:most]) + f" and {rest:,} more" * (rest > 0)
