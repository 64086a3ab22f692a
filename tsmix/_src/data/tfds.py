"""Writes image sets into a TFDS data folder, and decodes prepared ones into memory."""

import contextlib
import io
import json
import logging
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from absl.logging import get_absl_logger
from PIL import Image, ImageOps
from tensorflow_datasets.core import read_only_builder

from tsmix._src.console.command import note
from tsmix._src.console.progress import stage
from tsmix._src.data.dataset import ImageDataset
from tsmix._src.data.layouts import Split, Splits, checked_splits
from tsmix._src.data.sources import CATALOGUE, Source

_BUILDER = "tsmix_images"
_VERSION = "1.0.0"
_SIDE_FOR_MIXED_SIZES = 32
_CHUNK = 256

Rows = tuple[np.ndarray, np.ndarray]


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """TFDS's advice is meant for the authors of builders."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    get_absl_logger().addFilter(is_error)
    try:
        yield
    finally:
        get_absl_logger().removeFilter(is_error)


class TsmixImages(tfds.core.GeneratorBasedBuilder):
    """Checked images, in their files' order. TFDS's own builders need TensorFlow to read theirs."""

    VERSION = tfds.core.Version(_VERSION)

    def __init__(self, *, splits: Splits, facts: dict[str, Any], **options: Any) -> None:
        self._given, self._facts = splits, facts
        super().__init__(**options)

    def _info(self) -> Any:
        train = self._given[0]
        names = list(train.class_names or ())
        features = {
            "image": tfds.features.Image(shape=train.images.shape[1:], encoding_format="png"),
            "label": tfds.features.ClassLabel(num_classes=len(names)),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            # Names go here: a ClassLabel stores them as lines, which loses odd or repeated ones.
            metadata=tfds.core.MetadataDict(self._facts, class_names=names),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        train, test = self._given
        return {"train": self._generate_examples(train), "test": self._generate_examples(test)}

    def _generate_examples(self, split: Split) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            yield index, {"image": _as_picture(image), "label": int(label)}


def prepare(root: Path, source: Source) -> str:
    """The TFDS name of an entry, which is written if need be. A second process waits for that."""
    config = f"{re.sub('[^a-z0-9]+', '_', source.name.lower())[:40]}_{source.fingerprint}"
    folder = root / _BUILDER / config
    if not (folder / _VERSION).exists():  # TFDS renames a finished entry into place
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f".{config}.lock")):
            for unfinished in folder.glob("*incomplete*"):
                shutil.rmtree(unfinished)
            if not (folder / _VERSION).exists():
                _write(root, config, source)
    return f"{_BUILDER}/{config}:{_VERSION}"


@_without_advice()
def _write(root: Path, config: str, source: Source) -> None:
    official = CATALOGUE.get(source.name)
    splits = checked_splits(source.read(), official.num_classes if official else None)
    count = sum(len(split.labels) for split in splits)
    note(f"Preparing {count:,} images with TFDS in {root}, once")
    builder = TsmixImages(
        splits=splits,
        facts={"name": source.name, "official": source.fingerprint == "official"},
        data_dir=root,
        config=tfds.core.BuilderConfig(name=config, version=_VERSION),
        file_format="array_record",  # TFDS's parquet writer drops rows
    )
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    # TFDS reports on stdout, and draws its bars on stderr even where that is a file.
    bars = sys.stderr if sys.stderr.isatty() else io.StringIO()
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(bars):
        builder.download_and_prepare(download_config=offline)


class _MixedSizesError(Exception):
    """Reading starts again, with one size for all images."""


@_without_advice()
def read_prepared(name: str, root: Path, image_size: int | None) -> ImageDataset:
    builder = _find_builder(name, root)
    info = builder.info
    try:
        train, test, remarks = _read_splits(builder, image_size)
    except _MixedSizesError:
        image_size = _SIDE_FOR_MIXED_SIZES
        train, test, remarks = _read_splits(builder, image_size)
    if image_size is not None:
        remarks.append(f"resized to {image_size}x{image_size}")

    if info.name == _BUILDER:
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
    try:
        source = builder.as_data_source(split=split)
        with stage(f"Decoding {split}") as show:
            for start in range(0, count, _CHUNK):
                rows = range(start, min(start + _CHUNK, count))
                for row, example in zip(rows, source.__getitems__(rows), strict=True):
                    image = _pixels(example[image_key], channels, side)
                    if images is None:
                        images = np.empty((count, *image.shape), np.uint8)
                    if image.shape != images.shape[1:]:
                        raise _MixedSizesError
                    images[row], labels[row] = image, example[label_key]
                show(rows.stop / count)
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
    picture = _as_picture(image).convert({1: "L", 4: "RGBA"}.get(channels, "RGB"))
    return np.atleast_3d(np.asarray(ImageOps.fit(picture, (side, side)) if side else picture))


def _as_picture(image: np.ndarray) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(image[..., 0] if image.shape[-1] == 1 else image))
