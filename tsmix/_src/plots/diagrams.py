"""Reliability diagrams and the confidence histogram."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from tsmix._src import sharding
from tsmix._src.checks import arguments
from tsmix._src.checks.arguments import ArrayLike
from tsmix._src.checks.examples import Predictions
from tsmix._src.metrics import smooth
from tsmix._src.metrics.bins import Binning, ReliabilityBins, reliability_bins
from tsmix._src.metrics.error_bars import normal_quantile, wilson
from tsmix._src.metrics.forecasts import Forecasts, Mode, map_forecasts, prepare_forecasts
from tsmix._src.plots.colours import BLUE, GREY, RED

_CURVE_POINTS = 257
_MIN_BANDWIDTH = 0.005  # narrower than this, the curve's points could not follow it


def reliability_diagram(
    logits: Predictions | ReliabilityBins,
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

    An empty bin is left blank. To the intervals, weights are counts.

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
    bins = _bins(logits, labels, mask, weights, num_bins, mode, binning)
    return draw_reliability(bins, ax, mode, level)


def draw_reliability(on_device: ReliabilityBins, ax: Axes | None, mode: Mode, level: float) -> Axes:
    z, bins = normal_quantile(level), _on_host(on_device)
    filled = bins.count > 0
    confidence, accuracy = bins.confidence[filled], bins.accuracy[filled]
    low, high = wilson(accuracy, bins.count[filled], z)
    ax = _unit_square(ax, mode)
    ax.vlines(confidence, low, high, color=BLUE, alpha=0.6)
    ax.plot(confidence, accuracy, "o", color=BLUE, markersize=4, clip_on=False)
    ax.set_ylabel(f"{ax.get_ylabel()} ({100 * level:g}% interval)")
    return ax


def confidence_histogram(
    logits: Predictions | ReliabilityBins,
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
    return draw_histogram(bins, ax, mode)


def draw_histogram(on_device: ReliabilityBins, ax: Axes | None, mode: Mode) -> Axes:
    bins = _on_host(on_device)
    shares = bins.count / bins.count.sum()
    forecast, outcome = _axis_names(mode)
    ax = axes_or_new(ax)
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
    logits: Predictions,
    labels: ArrayLike,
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
    error = smooth.smooth_calibration_error(logits, labels, mask=mask, weights=weights, mode=mode)
    if bandwidth is not None:
        arguments.positive_scalar("bandwidth", bandwidth)
    width = max(float(error if bandwidth is None else bandwidth), _MIN_BANDWIDTH)

    def on_grid(forecasts: Forecasts) -> jax.Array:
        columns = jnp.ones_like(forecasts.outcome), forecasts.confidence, forecasts.outcome
        return jnp.stack(smooth.spread_on_grid(forecasts, *columns))

    rows = prepare_forecasts(logits, labels, mask, weights, mode)
    spread = sharding.kernel()(lambda x: map_forecasts(on_grid, x.rows(), mode)[0])
    masses = np.asarray(spread(rows), float)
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


def _bins(
    logits: Predictions | ReliabilityBins,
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
        return logits
    if labels is None:
        raise TypeError("labels are needed, unless logits is a ReliabilityBins")
    return reliability_bins(
        logits, labels, mask=mask, weights=weights, num_bins=num_bins, mode=mode, binning=binning
    )


def _on_host(bins: ReliabilityBins) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), bins)


def _reflected_kernel(bandwidth: float) -> np.ndarray:
    """`[curve point, grid node]`, about 1 at distance 0."""
    points = np.linspace(0, 1, _CURVE_POINTS)[:, None]
    nodes = np.linspace(0, 1, smooth.GRID_CELLS + 1)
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
    ax = axes_or_new(ax)
    forecast, outcome = _axis_names(mode)
    ax.axline((0, 0), (1, 1), color=GREY, linestyle="--", linewidth=1, label="Calibrated")
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel=forecast, ylabel=outcome)
    return ax


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # it picks a backend, so only when a figure is wanted

    return plt.subplots(figsize=(4, 4), layout="constrained")[1]
