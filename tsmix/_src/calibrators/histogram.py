"""Histogram binning: each class's frequency in equal-width bins of its probability."""

import jax
import jax.numpy as jnp

from tsmix._src.calibrators import per_class
from tsmix._src.calibrators.record import Fit, Method, Params, Settings, Stored, share
from tsmix._src.checks.examples import Examples
from tsmix._src.metrics.bins import bin_means, bin_sums, equal_width_index
from tsmix._src.metrics.forecasts import Forecasts, class_probabilities, map_forecasts


def _fit(rows: Examples, settings: Settings) -> Fit:
    num_bins = settings.num_bins

    def frequencies(forecasts: Forecasts) -> tuple[jax.Array, ...]:
        confidence, outcome, weights = forecasts
        index = equal_width_index(confidence, num_bins)
        count, forecast, hits = bin_sums(index, num_bins, weights, confidence, outcome)
        # The prior is extra rows that bear out the bin's own mean forecast.
        prior = settings.regularization.astype(count.dtype)
        estimate = bin_means(hits + prior * bin_means(forecast, count), count + prior)
        centres = (jnp.arange(num_bins, dtype=count.dtype) + 0.5) / num_bins
        return jnp.where(count > 0, estimate, centres), estimate[index], count[index] + prior

    (values, fitted, support), _ = map_forecasts(frequencies, rows, "classwise")
    return per_class.fit_blend({"values": values}, fitted.T, support.T, rows, settings)


def _apply(params: Params, logits: jax.Array) -> jax.Array:
    # The fit's own arithmetic, so that a calibration row lands in its bin.
    index = equal_width_index(class_probabilities(logits), params["values"].shape[-1])
    return per_class.blend(params, jnp.take_along_axis(params["values"].T, index, axis=0), logits)


METHOD = Method(
    "histogram",
    "histogram binning",
    _fit,
    _apply,
    {"values": Stored(("K", "bins"), share, since=1), **per_class.BLEND_ARRAYS},
)
