import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tsmix.data import NormalizedImages, paired_label_noise


@pytest.mark.parametrize("rate", [0, 0.25, 0.5])
def test_each_class_flips_to_one_other_at_the_rate(rate):
    labels = np.arange(50_000) % 10
    noisy = np.asarray(paired_label_noise(jax.random.key(1), labels, num_classes=10, rate=rate))
    shares = np.bincount(10 * labels + noisy, minlength=100).reshape(10, 10) / 5000
    assert_allclose(np.diag(shares), 1 - rate, atol=0.025)
    assert_array_equal((shares > 0).sum(1), 2 if rate else 1)


@pytest.mark.parametrize("rate", [-0.1, 1.5, np.nan])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(ValueError, match="rate"):
        paired_label_noise(jax.random.key(0), [0, 1], num_classes=2, rate=rate)


def test_channels_are_normalised_by_the_training_rows():
    images = np.random.default_rng(0).integers([256, 50, 1], size=(3000, 4, 5, 3), dtype=np.uint8)
    rows = np.arange(2500)[::-1]
    train = NormalizedImages(images, rows=rows)
    mean, std = images[rows].mean((0, 1, 2)), images[rows].std((0, 1, 2))
    expected = (images - mean) / np.where(std > 0, std, 1)
    assert_allclose(train[:], expected[rows], atol=1e-6)
    assert_allclose(NormalizedImages(images, like=train)[2500:], expected[2500:], atol=1e-6)
