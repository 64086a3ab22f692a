"""The reliability diagram of an event that may be rare."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from scipy import special

from tsmix._src.audit.audit import audit
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Predictions
from tsmix._src.plots.colours import BLUE, GREY
from tsmix._src.plots.diagrams import axes_or_new

_TAIL = [10.0**-n for n in range(7, 0, -1)]
_TICKS = np.array([*_TAIL, 0.5, *(1 - x for x in _TAIL[::-1])])


def event_diagram(
    logits: Predictions,
    labels: ArrayLike,
    *,
    ax: Axes | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    positive_class: int = 1,
) -> Axes:
    """How often an event happens against its forecast, on equal-mass bins and log-odds axes.

    Equal-width bins would put nearly all forecasts of a rare event in the first. A bin in which
    the event never or always happened has a triangle at the edge, with its 95% interval.

    Args:
      logits: `[..., K]`, or `Probabilities`.
      labels, mask, weights, num_bins, positive_class: As for `tsmix.audit`.
      ax: Where to draw; by default, on a new figure.

    Returns:
      The axes.

    Raises:
      ValueError: If a shape, an option or a value is bad.

    Example:
      >>> import matplotlib.figure, tsmix
      >>> ax, forecasts = matplotlib.figure.Figure().subplots(), [[3.0, 0.0]] * 100
      >>> tsmix.plot.event_diagram(forecasts, [1] + [0] * 99, ax=ax).get_xscale()
      'logit'
    """
    found = audit(
        logits, labels, mask=mask, weights=weights, num_bins=num_bins, positive_class=positive_class
    )
    bins = found["event"]["bins"]
    return draw_event(bins, axes_or_new(ax), span_of(bins))


def span_of(bins: Sequence[dict[str, Any]]) -> tuple[float, float]:
    """The axes' limits: a little past every forecast and rate, as far as the rows can resolve."""
    values = [x[key] for x in bins for key in ("mean_forecast", "rate") if 0 < x[key] < 1]
    values += [x["high"] if x["rate"] == 0 else x["low"] for x in bins if x["rate"] in (0, 1)]
    ends = special.logit(np.clip([min(values), max(values)], 1e-6, 1 - 1e-6))
    return tuple(special.expit(ends + np.array([-1, 1])))


def draw_event(bins: Sequence[dict[str, Any]], ax: Axes, span: tuple[float, float]) -> Axes:
    forecast, rate, low, high = (
        np.array([x[key] for x in bins]) for key in ("mean_forecast", "rate", "low", "high")
    )
    forecast = forecast.clip(*span)
    ax.set(xscale="logit", yscale="logit", xlabel="Forecast", ylabel="Observed (95% interval)")
    ax.plot(span, span, color=GREY, linestyle="--", linewidth=1)
    ax.vlines(forecast, low.clip(*span), high.clip(*span), color=BLUE, alpha=0.6)
    for marker, rows in (("v", rate == 0), ("^", rate == 1), ("o", (rate > 0) & (rate < 1))):
        ax.plot(forecast[rows], rate[rows].clip(*span), marker, color=BLUE, ms=4, clip_on=False)
    ticks = _TICKS[(span[0] <= _TICKS) & (span[1] >= _TICKS)]
    if len(ticks) < 3:
        low, high = special.logit(span)
        ticks = np.array([float(f"{x:.2g}") for x in special.expit(np.linspace(low, high, 5))])
        ticks = ticks[(ticks > 0) & (ticks < 1)]
    ticks = ticks[:: 1 + len(ticks) // 7]
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(ticks, [f"{100 * x:.5f}".rstrip("0").rstrip(".") + "%" for x in ticks])
        axis.set_minor_locator(NullLocator())
    ax.set(xlim=span, ylim=span)
    return ax
