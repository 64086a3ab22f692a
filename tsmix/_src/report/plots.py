"""Reliability diagrams, the confidence histogram, and the diagram of an event that may be rare."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter
from scipy import special

from tsmix._src.analysis.audit import audit
from tsmix._src.core import arguments, intake
from tsmix._src.core.arguments import ArrayLike
from tsmix._src.core.observations import Observations
from tsmix._src.core.predictions import Predictions, Scores
from tsmix._src.core.pytrees import tree_map
from tsmix._src.metrics.bins import GRID_CELLS, Binning, spread_on_grid
from tsmix._src.metrics.errors import ReliabilityBins, reliability_bins, smooth_calibration_error
from tsmix._src.metrics.forecasts import Forecasts, Mode, map_forecasts
from tsmix._src.metrics.intervals import normal_quantile, wilson

BLUE, RED, GREY = "#2166ac", "#b2182b", "#777777"
_CURVE_POINTS = 257
_MIN_BANDWIDTH = 0.005  # narrower than this, the curve's points could not follow it
_TAIL = [10.0**-n for n in range(7, 0, -1)]
_TICKS = np.array([*_TAIL, 0.5, *(1 - x for x in _TAIL[::-1])])


def reliability_diagram(
    logits: Scores | ReliabilityBins,
    labels: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
    binning: Binning = "equal_width",
    level: float = 0.95,
) -> Axes:
    """Each bin's accuracy against its mean confidence, with a Wilson interval.

    An empty bin is left blank. To the intervals a row is one observation, whatever its weight,
    unless the rows are a table of counts.

    Args:
      logits: Predictions, or the `ReliabilityBins` made of them, which need no labels.
      labels, mask, weights, num_bins, mode, binning: As for `tsmix.reliability_bins`.
      ax: Where to draw; by default, on a new figure.
      level: The intervals' confidence level.

    Returns:
      The axes.

    Raises:
      ValueError: If a shape, an option or a value is bad, or `mode` is `"classwise"`.

    Example:
      >>> import matplotlib.figure, tsmix
      >>> ax, forecasts = matplotlib.figure.Figure().subplots(), tsmix.Confidences([0.75, 0.75])
      >>> tsmix.plot.reliability_diagram(forecasts, [1, 0], ax=ax).get_ylabel()
      'Accuracy (95% interval)'
    """
    z, bins = normal_quantile(level), _bins(logits, labels, mask, weights, num_bins, mode, binning)
    filled = bins.count > 0
    confidence, accuracy = bins.confidence[filled], bins.accuracy[filled]
    low, high = wilson(accuracy, bins.count[filled], z)
    ax = _unit_square(ax, mode)
    ax.vlines(confidence, low, high, color=BLUE, alpha=0.6)
    ax.plot(confidence, accuracy, "o", color=BLUE, markersize=4, clip_on=False)
    ax.set_ylabel(f"{ax.get_ylabel()} ({100 * level:g}% interval)")
    return ax


def confidence_histogram(
    logits: Scores | ReliabilityBins,
    labels: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_bins: int = 15,
    mode: Mode = "top_label",
) -> Axes:
    """The share of examples in each bin, with lines at the mean confidence and the accuracy.

    Args:
      logits, labels, ax, mask, weights, num_bins, mode: As for `reliability_diagram`.

    Returns:
      The axes.

    Raises:
      ValueError: If a shape, an option or a value is bad, or `mode` is `"classwise"`.

    Example:
      >>> import matplotlib.figure, tsmix
      >>> ax, forecasts = matplotlib.figure.Figure().subplots(), tsmix.Confidences([0.75, 0.75])
      >>> tsmix.plot.confidence_histogram(forecasts, [1, 0], ax=ax).get_xlabel()
      'Confidence'
    """
    bins = _bins(logits, labels, mask, weights, num_bins, mode, "equal_width")
    shares = bins.count / bins.count.sum()
    forecast, outcome = _axis_names(mode)
    ax = _axes_or_new(ax)
    ax.bar(bins.edges[:-1], shares, np.diff(bins.edges), align="edge", color=BLUE, ec="white")
    for name, values, colour, style in (
        (f"Mean {forecast.split()[0].lower()}", bins.confidence, RED, "--"),
        (outcome.split()[0], bins.accuracy, "black", ":"),
    ):
        mean = float(np.nansum(shares * values))
        ax.axvline(mean, ymax=0.7, color=colour, linestyle=style, label=f"{name} {mean:.3f}")
    ax.set(xlim=(0, 1), ylim=(0, 1.5 * shares.max()), xlabel=forecast, ylabel="Share of examples")
    ax.legend(loc="upper left", fontsize="small", frameon=False)
    return ax


def smooth_reliability_diagram(
    logits: Scores,
    labels: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mode: Mode = "top_label",
    bandwidth: float | None = None,
    level: float = 0.95,
) -> Axes:
    """Kernel-smoothed accuracy against smoothed confidence, with a pointwise band.

    The curve is left blank where no confidence lies near.

    Args:
      logits, labels, mask, weights, mode: As for `tsmix.smooth_calibration_error`.
      ax, level: As for `reliability_diagram`.
      bandwidth: The kernel's; by default, the smooth ECE's own.

    Returns:
      The axes.

    Raises:
      ValueError: If a shape, an option or a value is bad, or `mode` is `"classwise"`.

    Example:
      >>> import matplotlib.figure, tsmix
      >>> ax, forecasts = matplotlib.figure.Figure().subplots(), tsmix.Confidences([0.75, 0.75])
      >>> tsmix.plot.smooth_reliability_diagram(forecasts, [1, 0], ax=ax).get_xlabel()
      'Confidence'
    """
    z = normal_quantile(level)
    _require_one_curve(mode)
    rows = _observed(logits, labels, mask, weights)
    error = smooth_calibration_error(rows, mode=mode)
    if bandwidth is not None:
        arguments.positive_scalar("bandwidth", bandwidth)
    width = max(float(error if bandwidth is None else bandwidth), _MIN_BANDWIDTH)

    def on_grid(forecasts: Forecasts) -> np.ndarray:
        columns = np.ones_like(forecasts.outcome), forecasts.confidence, forecasts.outcome
        return np.array(spread_on_grid(forecasts, *columns), float)

    masses, _ = map_forecasts(on_grid, rows.rows(), mode)
    kernel = _reflected_kernel(width)
    near = kernel[:, masses[0] > 0].max(axis=1) > np.exp(-2)  # within two bandwidths
    total, *sums = np.where(near, masses @ kernel.T, np.nan)
    confidence, accuracy = (np.clip(values / total, 0, 1) for values in sums)
    low, high = wilson(accuracy, total**2 / (kernel**2 @ masses[0]), z)

    ax = _unit_square(ax, mode)
    band = f"{100 * level:g}% band"
    ax.fill_between(confidence, low, high, color=BLUE, alpha=0.2, linewidth=0, label=band)
    ax.plot(confidence, accuracy, ".-", color=BLUE, ms=2, label=f"Smooth ECE {error:.3f}")
    ax.legend(loc="upper left", fontsize="small", frameon=False)
    return ax


def event_diagram(
    logits: Scores,
    labels: ArrayLike | None = None,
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
    return _draw_event(bins, _axes_or_new(ax), span_of(bins))


def span_of(bins: Sequence[dict[str, Any]]) -> tuple[float, float]:
    """The axes' limits: a little past every forecast and rate, as far as the rows can resolve."""
    values = [x[key] for x in bins for key in ("mean_forecast", "rate") if 0 < x[key] < 1]
    values += [x["high"] if x["rate"] == 0 else x["low"] for x in bins if x["rate"] in (0, 1)]
    ends = special.logit(np.clip([min(values), max(values)], 1e-6, 1 - 1e-6))
    return tuple(special.expit(ends + np.array([-1, 1])))


def _draw_event(bins: Sequence[dict[str, Any]], ax: Axes, span: tuple[float, float]) -> Axes:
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


def reliability_figure(bins: ReliabilityBins, mode: Any) -> Figure:
    figure = Figure(figsize=(3.4, 4.8), layout="constrained")
    above, below = figure.subplots(2, height_ratios=(2, 3))
    confidence_histogram(bins, ax=above, mode=mode)
    reliability_diagram(bins, ax=below, mode=mode)
    if mode == "positive_class":
        above.set_xlabel("Forecast")
        below.set(xlabel="Forecast", ylabel="Observed (95% interval)")
    return figure


def event_figure(bins: Sequence[dict[str, Any]], span: tuple[float, float]) -> Figure:
    figure = Figure(figsize=(4, 3.8), layout="constrained")
    _draw_event(bins, figure.subplots(), span)
    return figure


def risk_coverage_figure(curves: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    figure = Figure(figsize=(4.4, 3.4), layout="constrained")
    ax = figure.subplots()
    for (name, curve), colour, style in zip(
        curves.items(), (GREY, BLUE), ("--", "-"), strict=False
    ):
        ax.plot(curve["answered"], curve["error"], style, color=colour, label=name)
    ax.set(xlim=(0, 1), ylim=(0, None), xlabel="Rows answered, the surest first")
    ax.set_ylabel("Answers that are wrong")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper left", frameon=False)
    return figure


def rates_figure(periods: Mapping[str, Mapping[str, Any]], name: str, fitted: float) -> Figure:
    """One class's estimated rate in each period, coloured by the period's verdict."""
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    ax, results = figure.subplots(), list(periods.values())
    rates = np.array([period["rates"][name] for period in results])
    low, high = np.transpose([period["intervals"][name] for period in results])
    places = np.arange(len(results))
    ax.axhline(fitted, color=GREY, linestyle="--", linewidth=1, label="Calibrated for")
    for verdict, colour in ("unchanged", GREY), ("rates_moved", BLUE), ("scores_moved", RED):
        own = np.array([period["verdict"] == verdict for period in results])
        if own.any():
            ax.vlines(places[own], low[own], high[own], color=colour)
            ax.plot(places[own], rates[own], "o", color=colour, label=verdict.replace("_", " "))
    real = [x["actual"]["rates"][name] if x["actual"] else np.nan for x in results]
    if not np.isnan(real).all():
        ax.plot(places, real, "x", color="black", label="labelled rows")
    step = 1 + len(places) // 16
    ax.set_xticks(places[::step], list(periods)[::step], rotation=30, ha="right", parse_math=False)
    ax.set(xlim=(-0.5, len(places) - 0.5), ylim=(0, None), ylabel="Rate (95% interval)")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _observed(logits: Scores, labels: Any, mask: Any, weights: Any) -> Predictions:
    """With weights that count observations."""
    rows = intake.admit(logits, labels, mask=mask, weights=weights)
    return dataclasses.replace(rows, weights=Observations.of(rows).worth()[0])


def _bins(
    logits: Scores | ReliabilityBins,
    labels: ArrayLike | None,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    num_bins: int,
    mode: Mode,
    binning: Binning,
) -> ReliabilityBins:
    _require_one_curve(mode)
    if isinstance(logits, ReliabilityBins):
        if any(given is not None for given in (labels, mask, weights)):
            raise TypeError("ReliabilityBins are counted already: give no labels, mask or weights")
        _require_one_curve("classwise" if np.ndim(logits.count) > 1 else mode)
        bins = logits
    elif intake.gathered(logits, labels=labels).labels is None:
        raise TypeError("labels are needed, unless logits is a ReliabilityBins")
    else:
        rows = _observed(logits, labels, mask, weights)
        bins = reliability_bins(rows, num_bins=num_bins, mode=mode, binning=binning)
    return tree_map(lambda leaf: np.asarray(leaf, float), bins)


def _reflected_kernel(bandwidth: float) -> np.ndarray:
    """`[curve point, grid node]`, about 1 at distance 0."""
    points = np.linspace(0, 1, _CURVE_POINTS)[:, None]
    nodes = np.linspace(0, 1, GRID_CELLS + 1)
    images = [shift + sign * nodes for shift in (-2, 0, 2) for sign in (-1, 1)]
    return np.sum([np.exp(-0.5 * ((points - image) / bandwidth) ** 2) for image in images], axis=0)


def _require_one_curve(mode: Mode) -> None:
    arguments.require_choice("mode", mode, get_args(Mode))
    if mode == "classwise":
        raise ValueError(
            "mode='classwise' has a diagram per class; "
            "draw class k from Confidences(probs[:, k]) and labels == k"
        )


def _axis_names(mode: Mode) -> tuple[str, str]:
    if mode == "positive_class":
        return "Probability of class 1", "Frequency of class 1"
    return "Confidence", "Accuracy"


def _unit_square(ax: Axes | None, mode: Mode) -> Axes:
    ax = _axes_or_new(ax)
    forecast, outcome = _axis_names(mode)
    ax.axline((0, 0), (1, 1), color=GREY, linestyle="--", linewidth=1, label="Calibrated")
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel=forecast, ylabel=outcome)
    return ax


def _axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # it picks a backend, so only when a figure is wanted

    return plt.subplots(figsize=(4, 4), layout="constrained")[1]
