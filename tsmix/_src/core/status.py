"""How a fit ended. It loads no JAX."""

import enum
from typing import SupportsInt


class FitStatus(enum.IntEnum):
    """How a fit ended. A result holds it as an int32 array, which compares equal to these.

    >>> import tsmix
    >>> fit = tsmix.fit_temperature([[2.0, 0.0], [0.0, 1.0]], [0, 1])
    >>> tsmix.FitStatus(int(fit.status)).name
    'AT_ZERO'
    """

    CONVERGED = 0
    AT_INFINITY = 1
    AT_ZERO = 2
    FLAT = 3
    INVALID = 4
    NOT_CONVERGED = 5

    @property
    def message(self) -> str:
        """What the status means, in a sentence."""
        return _MESSAGES[self]


_MESSAGES = {
    FitStatus.CONVERGED: "The fit converged.",
    FitStatus.AT_INFINITY: (
        "The best temperature is infinite: no temperature beats the uniform prediction, "
        "so that is what the fit gives."
    ),
    FitStatus.AT_ZERO: (
        "Every calibration row is correct, so the best temperature is zero, which would make "
        "the model infinitely sure. The predictions are left as they are; use more rows."
    ),
    FitStatus.FLAT: "The logits are equal within each row, so no temperature changes them.",
    FitStatus.INVALID: "The input holds a bad value, or no example.",
    FitStatus.NOT_CONVERGED: "The solver stopped before it converged; this is its last iterate.",
}


def status_name(status: SupportsInt) -> str:
    """As JSON spells it."""
    return FitStatus(int(status)).name.lower()
