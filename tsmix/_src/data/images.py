"""Finds an image data set by name, prepares it with TFDS once, and loads it."""

import importlib.util
import os
from pathlib import Path

from tsmix._src.core import arguments
from tsmix._src.data.dataset import ImageDataset


def load_images(
    name: str,
    *,
    source: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    image_size: int | None = None,
) -> ImageDataset:
    """Loads an image classification set through TFDS, with no TensorFlow.

    Args:
      name: `"svhn"`, `"cifar10"`, `"cifar100"` or `"fashion_mnist"`, which are downloaded and
        verified if need be; any name, with `source`; or a set already prepared in `data_dir` as
        array_record.
      source: A folder with the set's official archives, or with `NAME_train.npz` and
        `NAME_test.npz` that hold `image`, `label` and optionally `class_names`.
      data_dir: By default `$TFDS_DATA_DIR`, or else `~/tensorflow_datasets`.
      image_size: Crop to a square and resize to this side. By default images keep their size, or
        become 32x32 if their sizes differ.

    Returns:
      Both splits, decoded in memory.

    Raises:
      ValueError: For a damaged file, a wrong checksum, or bad images or labels.
      OSError: If files are missing and cannot be downloaded; it says which to put where.

    Example:
      >>> import tempfile, numpy as np, tsmix
      >>> images = np.zeros((2, 8, 8), np.uint8)
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     for split in ("train", "test"):
      ...         np.savez(f"{folder}/tiny_{split}.npz", image=images, label=[0, 1])
      ...     tsmix.data.load_images("tiny", source=folder, data_dir=folder).train_images.shape
      (2, 8, 8, 1)
    """
    if image_size is not None:
        arguments.require_int("image_size", image_size, 1)
    root = Path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    if importlib.util.find_spec("array_record") is None:
        raise OSError(
            "image data needs the package array_record, which exists for Linux and Apple-silicon "
            "macOS: pip install array_record"
        )
    from tsmix._src.data import sources, tfds  # which are slow to import

    if source is not None:
        name = tfds.prepare(root, sources.in_folder(name, Path(source).expanduser()))
    elif name in sources.CATALOGUE:
        name = tfds.prepare(root, sources.from_host(name, root / "downloads" / "manual"))
    return tfds.read_prepared(name, root, image_size)
