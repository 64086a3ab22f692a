"""The paper's data: overlapping Gaussians, image sets through TFDS, and label noise."""

from tsmix._src.data.dataset import ImageDataset, NormalizedImages
from tsmix._src.data.gaussians import gaussian_posterior_logits, sample_gaussians
from tsmix._src.data.images import load_images
from tsmix._src.data.label_noise import paired_label_noise

__all__ = [
    "ImageDataset",
    "NormalizedImages",
    "gaussian_posterior_logits",
    "load_images",
    "paired_label_noise",
    "sample_gaussians",
]
