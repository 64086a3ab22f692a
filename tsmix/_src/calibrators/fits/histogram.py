"""Each class's frequency in each bin."""

import jax
import jax.numpy as jnp

from tsmix._src.calibrators.fits import per_class
from tsmix._src.calibrators.record import Fit, Settings
from tsmix._src.checks.examples import Examples
from tsmix._src.metrics.bins import bin_means, bin_sums, equal_width_index
from tsmix._src.metrics.forecasts import Forecasts, map_forecasts


def fit(rows: Examples, settings: Settings) -> Fit:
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
