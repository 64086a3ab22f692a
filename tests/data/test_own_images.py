import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tests.support import archives
from tsmix.data import load_images

TRAIN, TEST = archives.learnable_splits()
IMAGES, LABELS = TRAIN


@pytest.mark.parametrize("channels", [slice(None), 0], ids=["colour", "grey"])
def test_any_name_works_and_new_content_gets_a_new_entry(channels, tmp_path):
    names = ["$x$", "two\nlines", "$x$"]
    for flip in (0, 255):
        train, test = ((images[..., channels] ^ flip, labels) for images, labels in (TRAIN, TEST))
        archives.write_npz(tmp_path, "My Set-2", train, test, class_names=names)
        dataset = load_images("My Set-2", source=tmp_path, data_dir=tmp_path / "tfds")
        assert_array_equal(dataset.train_images.squeeze(), train[0])
        assert_array_equal(dataset.test_labels, test[1])
        assert dataset.class_names == tuple(names) and not dataset.official


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ((IMAGES, LABELS[:-1]), "199 labels for 200 images"),
        ((IMAGES, LABELS - 1), "label -1 in row 0"),
        ((IMAGES, LABELS % 2), "label 2 in row 2, but there are 2 classes"),
        ((IMAGES, LABELS + 2**32), "most smaller labels never occur"),
        ((IMAGES, LABELS / 2), "0.5 in row 1, which is not a whole number"),
        ((IMAGES, LABELS.astype(object)), "cannot read"),
        ((IMAGES / 255, LABELS), "store them as uint8"),
        ((IMAGES.transpose(0, 3, 1, 2), LABELS), "channels last"),
        ((IMAGES[:, :4], LABELS), "but the training images have"),
        ((IMAGES[:0], LABELS[:0]), "not empty"),
    ],
)
def test_bad_arrays_are_named(train, message, tmp_path):
    archives.write_npz(tmp_path, "set", train, TEST)
    with pytest.raises(ValueError, match=message):
        load_images("set", source=tmp_path, data_dir=tmp_path / "tfds")
    assert not list(tmp_path.glob("tfds/*/*/*"))


@pytest.mark.parametrize("name", list(archives.SHAPES))
def test_a_truncated_archive_is_named(name, tmp_path):
    archives.write_official(name, tmp_path / "source", *archives.random_splits(name))
    path = min((tmp_path / "source").iterdir())
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"cannot read .*{path.name}; it is truncated"):
        load_images(name, source=path.parent, data_dir=tmp_path / "tfds")


def test_missing_files_and_unknown_names_are_named(tmp_path):
    with pytest.raises(OSError, match=r"svhn_test\.npz, or else train_32x32\.mat"):
        load_images("svhn", source=tmp_path, data_dir=tmp_path)
    for name in ("mnist", "../x", "a:b:c", ""):
        with pytest.raises(ValueError, match="unknown data set"):
            load_images(name, data_dir=tmp_path)


def test_a_killed_preparation_does_not_look_finished(python, tmp_path):
    archives.write_npz(tmp_path, "set", TRAIN, TEST)
    script = """
import itertools, os, sys, tsmix.data
from PIL import Image
real, calls = Image.fromarray, itertools.count()
Image.fromarray = lambda pixels: os._exit(9) if next(calls) == 250 else real(pixels)
tsmix.data.load_images("set", source=sys.argv[1], data_dir=sys.argv[1] + "/tfds")
"""
    assert python("-c", script, tmp_path).returncode == 9
    dataset = load_images("set", source=tmp_path, data_dir=tmp_path / "tfds")
    assert_array_equal(dataset.test_images, TEST[0])
    assert [path.name for path in tmp_path.glob("tfds/*/*/*")] == ["1.0.0"]


def test_a_damaged_entry_is_named(tmp_path):
    archives.write_npz(tmp_path, "set", TRAIN, TEST)
    load_images("set", source=tmp_path, data_dir=tmp_path / "tfds")
    for pattern in ("*train.array_record*", "metadata.json", "dataset_info.json"):
        (path,) = tmp_path.rglob(pattern)
        whole = path.read_bytes()
        path.write_bytes(whole[:20])
        with pytest.raises(ValueError, match="remove that folder"):
            load_images("set", source=tmp_path, data_dir=tmp_path / "tfds")
        path.write_bytes(whole)


def test_a_users_own_tfds_set_works_by_name(tmp_path):
    import tensorflow_datasets as tfds

    class Flowers(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("2.1.0")

        def _info(self):
            features = {
                "photo": tfds.features.Image(shape=(None, None, 3), encoding_format="png"),
                "kind": tfds.features.ClassLabel(names=["rose", "tulip"]),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for row in range(20):
                yield row, {"photo": Image.new("RGB", (9 + row, 40), (row, 0, 0)), "kind": row % 2}

    Flowers(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    dataset = load_images("flowers", data_dir=tmp_path)
    assert dataset.train_images.shape == (16, 32, 32, 3) and not dataset.official
    rows = np.concatenate([dataset.train_images, dataset.test_images])[:, 5, 5, 0]
    assert sorted(rows) == list(range(20)) and dataset.class_names == ("rose", "tulip")
    assert_array_equal(np.concatenate([dataset.train_labels, dataset.test_labels]), rows % 2)
