"""The paper's data."""

from tsmix._src.data.gaussians import gaussian_posterior_logits, sample_gaussians

__all__ = ["gaussian_posterior_logits", "sample_gaussians"]
