"""The TFDS builder. The stock ones need TensorFlow to extract, open and encode their files."""

import contextlib
import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from tsmix._src.data.layouts import Split, Splits
from tsmix._src.data.tfds.entries import VERSION, Entry
from tsmix._src.data.tfds.quiet import without_advice


class TsmixImages(tfds.core.GeneratorBasedBuilder):
    """Images and labels that tsmix has read and checked, in their files' order."""

    VERSION = tfds.core.Version(VERSION)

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
        return dict(zip(("train", "test"), map(self._generate_examples, self._given), strict=True))

    def _generate_examples(self, split: Split) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            pixels = np.ascontiguousarray(image[..., 0] if image.shape[-1] == 1 else image)
            yield index, {"image": Image.fromarray(pixels), "label": int(label)}


@without_advice()
def write_entry(entry: Entry, splits: Splits) -> None:
    require_array_record()
    count = sum(len(split.labels) for split in splits)
    print(f"Preparing {count:,} images with TFDS in {entry.root}, once", file=sys.stderr)
    builder = TsmixImages(
        splits=splits,
        facts={"name": entry.name, "official": entry.fingerprint == "official"},
        data_dir=entry.root,
        config=tfds.core.BuilderConfig(name=entry.config, version=VERSION),
        file_format="array_record",  # TFDS's parquet writer drops rows
    )
    with contextlib.ExitStack() as stack:
        # TFDS reports on stdout, and draws its bars on stderr even where that is a file.
        stack.enter_context(contextlib.redirect_stdout(None))
        if not sys.stderr.isatty():
            quiet = stack.enter_context(tempfile.TemporaryFile("w"))
            stack.enter_context(contextlib.redirect_stderr(quiet))
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )


def require_array_record() -> None:
    if importlib.util.find_spec("array_record") is None:
        raise OSError(
            "image data needs the package array_record, which exists for Linux and Apple-silicon "
            "macOS: pip install array_record"
        )
