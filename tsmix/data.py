"""The paper's data: overlapping Gaussians, image sets through TFDS, and label noise."""

from tsmix._src.data.dataset import ImageDataset, NormalizedImages
from tsmix._src.data.images import load_images
from tsmix._src.data.synthetic import (
    gaussian_posterior_logits,
    paired_label_noise,
    sample_gaussians,
)

__all__ = [
    "ImageDataset",
    "NormalizedImages",
    "gaussian_posterior_logits",
    "load_images",
    "paired_label_noise",
    "sample_gaussians",
]
