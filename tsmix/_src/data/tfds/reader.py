"""Decodes a prepared TFDS image classification set into memory, through its data source."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
import rich.progress
import tensorflow_datasets as tfds
from PIL import Image, ImageOps
from tensorflow_datasets.core import read_only_builder

from tsmix._src.data.catalogue import CATALOGUE
from tsmix._src.data.dataset import ImageDataset
from tsmix._src.data.tfds.builder import require_array_record
from tsmix._src.data.tfds.entries import BUILDER
from tsmix._src.data.tfds.quiet import without_advice

_SIDE_FOR_MIXED_SIZES = 32
_CHUNK = 256

Rows = tuple[np.ndarray, np.ndarray]


class _MixedSizesError(Exception):
    pass


@without_advice()
def read_prepared(name: str, root: Path, image_size: int | None) -> ImageDataset:
    require_array_record()
    builder = _find_builder(name, root)
    info = builder.info
    try:
        train, test, remarks = _read_splits(builder, image_size)
    except _MixedSizesError:
        image_size = _SIDE_FOR_MIXED_SIZES
        train, test, remarks = _read_splits(builder, image_size)
    if image_size is not None:
        remarks.append(f"resized to {image_size}x{image_size}")

    if info.name == BUILDER:
        try:
            facts = json.loads((Path(builder.data_dir) / "metadata.json").read_bytes())
        except (ValueError, OSError) as error:
            raise _damaged(builder.data_dir, error) from error
        origin = "the official set" if facts["official"] else "local files, not the official set"
    else:
        names = info.features[_feature_keys(info)[1]].names
        facts = {"name": name, "official": False, "class_names": names}
        origin = "as prepared with TFDS, not verified"
    for labels in (train[1], test[1]):
        bad = np.flatnonzero((labels < 0) | (labels >= len(facts["class_names"])))
        if bad.size:
            raise ValueError(f"{name} has label {labels[bad[0]]}, no class, in row {bad[0]}")
    config = f"/{info.config_name}" if info.config_name else ""
    return ImageDataset(
        *train,
        *test,
        class_names=tuple(facts["class_names"]),
        official=facts["official"],
        description=f"{facts['name']} ({'; '.join([origin, *remarks])})",
        tfds_name=f"{info.name}{config}:{info.version}",
    )


def _find_builder(name: str, root: Path) -> Any:
    """Looks on the disk only; `tfds.builder` would also ask the community catalogue."""
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=root)
    except Exception as error:  # for damaged metadata, each parser has its own type
        entry = root / name.replace(":", "/")
        if (entry / "dataset_info.json").exists():
            raise _damaged(entry, error) from error
        raise ValueError(
            f"unknown data set {name!r}: it is none of {', '.join(CATALOGUE)}, and is not "
            f"prepared in {root}; for files of your own, give their folder as `source`"
        ) from error
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise ValueError(
            f"{builder.data_dir} is not in the array_record format; "
            "prepare it again with file_format='array_record'"
        )
    if "train" not in builder.info.splits:
        raise ValueError(f"{name} has no train split, only {sorted(builder.info.splits)}")
    return builder


def _feature_keys(info: Any) -> list[str]:
    keys: list[str] = []
    for kind in (tfds.features.Image, tfds.features.ClassLabel):
        found = [key for key, feature in info.features.items() if isinstance(feature, kind)]
        preferred = (*(info.supervised_keys or ()), "image", "label")
        chosen = [key for key in preferred if key in found][:1] or found
        if len(chosen) != 1:
            raise ValueError(
                f"{info.name} is not an image classification set: it needs one {kind.__name__} "
                f"feature, and has {list(info.features.keys())}"
            )
        keys += chosen
    return keys


def _read_splits(builder: Any, side: int | None) -> tuple[Rows, Rows, list[str]]:
    train = _read_split(builder, "train", side)
    for split in ("test", "validation"):
        if split in builder.info.splits:
            test = _read_split(builder, split, side)
            if test[0].shape[1:] != train[0].shape[1:]:
                raise _MixedSizesError
            if test[1].max() >= 0:  # some sets hide their test labels behind -1
                return train, test, [] if split == "test" else [f"tested on its {split} split"]
    images, labels = train
    held = np.random.RandomState(0).permutation(len(labels)) < len(labels) // 5
    remark = "a fifth held out for testing"
    return (images[~held], labels[~held]), (images[held], labels[held]), [remark]


def _read_split(builder: Any, split: str, side: int | None) -> Rows:
    image_key, label_key = _feature_keys(builder.info)
    channels = builder.info.features[image_key].shape[-1] or 3
    count = builder.info.splits[split].num_examples
    images, labels = None, np.empty(count, np.int32)
    console = rich.console.Console(stderr=True)
    starts = rich.progress.track(
        range(0, count, _CHUNK),
        f"Decoding {split}",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    try:
        source = builder.as_data_source(split=split)
        for start in starts:
            rows = range(start, min(start + _CHUNK, count))
            for row, example in zip(rows, source.__getitems__(rows), strict=True):
                image = _pixels(example[image_key], channels, side)
                if images is None:
                    images = np.empty((count, *image.shape), np.uint8)
                if image.shape != images.shape[1:]:
                    raise _MixedSizesError
                images[row], labels[row] = image, example[label_key]
    except (RuntimeError, ValueError, OSError, IndexError) as error:
        raise _damaged(builder.data_dir, error) from error
    if images is None:
        raise ValueError(f"the {split} split in {builder.data_dir} is empty")
    return images, labels


def _damaged(folder: Path, error: Exception) -> ValueError:
    return ValueError(f"cannot read {folder} ({error}); remove that folder and prepare it again")


def _pixels(image: np.ndarray, channels: int, side: int | None) -> np.ndarray:
    if image.dtype != np.uint8:
        raise ValueError(f"its images are {image.dtype}, not uint8")
    image = np.atleast_3d(image)
    if side is None and image.shape[-1] == channels:
        return image
    picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    picture = picture.convert({1: "L", 4: "RGBA"}.get(channels, "RGB"))
    return np.atleast_3d(np.asarray(ImageOps.fit(picture, (side, side)) if side else picture))
