"""An image data set in memory, and its normalised view."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class ImageDataset:
    """The result of `load_images`.

    Attributes:
      train_images: Uint8 `[N, H, W, C]`.
      train_labels: Int32 `[N]`.
      test_images: Uint8 `[M, H, W, C]`.
      test_labels: Int32 `[M]`.
      class_names: One per class.
      official: Whether it came from the official files, by their checksums.
      description: What the data is, in words fit for a caption.
      tfds_name: Its entry in the TFDS data folder; `load_images` takes that name too.
    """

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray
    class_names: tuple[str, ...]
    official: bool
    description: str
    tfds_name: str


class NormalizedImages:
    """Uint8 images `[N, H, W, C]` that become normalised float32 only as a batch is indexed.

    `tsmix.training` takes it in place of an array.

    Args:
      images: The images. They are not copied.
      rows: The rows that this view holds, in order; by default all.
      like: Another view, whose `mean` and `std` to use. By default they are measured on these rows.

    Attributes:
      shape: `(N, H, W, C)`, where N counts `rows`.
      mean: Of each channel, on the scale of 0 to 255.
      std: Of each channel, or 1 where it is constant.

    Raises:
      ValueError: If `images` has another dtype or rank, or there are no rows to measure.

    Example:
      >>> import numpy as np, tsmix
      >>> images = np.uint8([0, 10, 20]).reshape(3, 1, 1, 1)
      >>> train = tsmix.data.NormalizedImages(images, rows=[0, 1])
      >>> tsmix.data.NormalizedImages(images, like=train)[:].ravel().round(3).tolist()
      [-1.0, 1.0, 3.0]
    """

    mean: np.ndarray
    std: np.ndarray

    def __init__(
        self, images: np.ndarray, *, rows: Any = None, like: "NormalizedImages | None" = None
    ) -> None:
        if images.dtype != np.uint8 or images.ndim != 4:
            raise ValueError(
                f"images must be uint8 [N, H, W, C], not {images.dtype} {images.shape}"
            )
        self._images = images
        self._rows = np.arange(len(images))[slice(None) if rows is None else rows]
        self.shape = (len(self._rows), *images.shape[1:])
        self.mean, self.std = self._measure() if like is None else (like.mean, like.std)
        # As whole images, so that NumPy's inner loop is not three channels long.
        self._gain, self._shift = (
            np.broadcast_to(values, images.shape[1:]).astype(np.float32, order="C")
            for values in (1 / self.std, -self.mean / self.std)
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        batch = self._images[self._rows[index]].astype(np.float32)
        batch *= self._gain
        batch += self._shift
        return batch

    def _measure(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and deviation, from counts of the 256 values."""
        if not len(self):
            raise ValueError("there are no images to measure a mean on")
        counts = np.zeros((self.shape[-1], 256))
        for start in range(0, len(self), 1024):
            block = self._images[self._rows[start : start + 1024]]
            for channel, row in enumerate(counts):
                row += np.bincount(block[..., channel].ravel(), minlength=256)
        shares, values = counts / counts.sum(1, keepdims=True), np.arange(256)
        mean = shares @ values
        std = np.sqrt(np.sum(shares * (values - mean[:, None]) ** 2, axis=1))
        return mean, np.where(std > 0, std, 1)


def stored_form(images: NormalizedImages) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The view's uint8 rows, and the gain and shift that normalise them."""
    return images._images[images._rows], images._gain, images._shift
