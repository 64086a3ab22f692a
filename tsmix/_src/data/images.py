"""Finds an image data set by name, prepares it with TFDS once, and loads it."""

import hashlib
import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path

from tsmix._src.core import arguments
from tsmix._src.data import layouts
from tsmix._src.data.dataset import ImageDataset
from tsmix._src.data.layouts import checked_splits
from tsmix._src.data.official import CATALOGUE, obtain, sha256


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
    from tsmix._src.data import tfds  # which is slow to import

    official = CATALOGUE.get(name)

    def prepare(fingerprint: str, read: Callable[[], layouts.Splits]) -> str:
        classes = official.num_classes if official else None
        return tfds.prepare(root, name, fingerprint, lambda: checked_splits(read(), classes))

    if source is not None:
        name = prepare(*_find_in_folder(name, Path(source).expanduser()))
    elif official:
        folder = root / "downloads" / "manual"
        name = prepare("official", lambda: official.read(obtain(official.files, folder)))
    return tfds.read_prepared(name, root, image_size)


def _find_in_folder(name: str, source: Path) -> tuple[str, Callable[[], layouts.Splits]]:
    """The fingerprint of the set's files, and a function that reads them."""
    if not re.fullmatch(r"[^/\\\x00-\x1f]+", name):
        raise ValueError(f"the data set's name must be part of a file name, not {name!r}")
    if not source.is_dir():
        raise FileNotFoundError(f"`source` {source} is not a folder")
    official = CATALOGUE.get(name)
    arrays = [source / f"{name}_{split}.npz" for split in ("train", "test")]
    archives = [source / file.name for file in official.files] if official else []
    if official and all(path.is_file() for path in archives):
        paths, read = archives, official.read
    elif all(path.is_file() for path in arrays):
        paths, read = arrays, layouts.read_npz
    else:
        choices = (
            " and ".join(path.name for path in paths) for paths in (arrays, archives) if paths
        )
        raise FileNotFoundError(f"`source` {source} must hold {', or else '.join(choices)}")

    digests = [sha256(path) for path in paths]
    is_official = official is not None and digests == [file.sha256 for file in official.files]
    fingerprint = hashlib.sha256(" ".join([name, *digests]).encode()).hexdigest()[:16]
    return "official" if is_official else fingerprint, lambda: read(paths)
