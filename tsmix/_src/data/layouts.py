"""Reads and checks the layouts that image data sets come in. Nothing is extracted or unpickled."""

import contextlib
import dataclasses
import gzip
import math
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

_MAX_MEMBER_BYTES = 2**31


@dataclasses.dataclass
class Split:
    """Images and labels as a file gave them, until `checked_splits` has seen them."""

    path: Path
    images: np.ndarray
    labels: np.ndarray
    class_names: tuple[str, ...] | None = None


Splits = tuple[Split, Split]  # training, test


def read_npz(paths: Sequence[Path]) -> Splits:
    def read(path: Path) -> Split:
        with _reading(path):
            with path.open("rb") as file:
                if file.read(2) != b"PK":
                    raise ValueError("it is not an .npz archive")
            with np.load(path, allow_pickle=False) as arrays:
                if not {"image", "label"} <= set(arrays):
                    raise ValueError(f"it must hold 'image' and 'label', but holds {list(arrays)}")
                names = None
                if "class_names" in arrays:
                    names = tuple(arrays["class_names"].astype(str).ravel().tolist())
                return Split(path, arrays["image"], arrays["label"], names)

    return read(paths[0]), read(paths[1])


def read_cifar10(paths: Sequence[Path]) -> Splits:
    batches = [f"data_batch_{number}.bin" for number in range(1, 6)]
    return _read_cifar(paths[0], batches, "test_batch.bin", "batches.meta.txt", label_bytes=1)


def read_cifar100(paths: Sequence[Path]) -> Splits:
    # A record starts with its coarse label, then the fine one.
    return _read_cifar(paths[0], ["train.bin"], "test.bin", "fine_label_names.txt", label_bytes=2)


def read_svhn(paths: Sequence[Path]) -> Splits:
    from scipy.io import loadmat

    def read(path: Path) -> Split:
        with _reading(path):
            arrays = loadmat(path, variable_names=("X", "y"))
            if "X" not in arrays or "y" not in arrays or arrays["X"].ndim != 4:
                raise ValueError("it must hold the images X [H, W, C, N] and the labels y")
            labels = arrays["y"].ravel()
            return Split(path, np.moveaxis(arrays["X"], 3, 0), np.where(labels == 10, 0, labels))

    return read(paths[0]), read(paths[1])


def read_fashion_mnist(paths: Sequence[Path]) -> Splits:
    train_images, train_labels, test_images, test_labels = map(_read_idx, paths)
    return Split(paths[1], train_images, train_labels), Split(paths[3], test_images, test_labels)


def _read_cifar(path: Path, train: list[str], test: str, names: str, label_bytes: int) -> Splits:
    wanted, members = {*train, test, names}, {}
    with _reading(path), gzip.open(path) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                name = member.name.rpartition("/")[2]
                if name in wanted and member.isfile() and member.size < _MAX_MEMBER_BYTES:
                    members[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
        while stream.read(2**20):  # gzip checks its CRC only at the very end
            pass
        missing = sorted(wanted - set(members))
        if missing:
            raise ValueError(f"it lacks {', '.join(missing)}")
        class_names = tuple(filter(None, map(str.strip, members[names].decode().splitlines())))

        def split(files: list[str]) -> Split:
            size = label_bytes + 3 * 32 * 32
            for name in files:
                if len(members[name]) % size:
                    raise ValueError(f"{name} is not a whole number of records of {size} bytes")
            records = np.frombuffer(b"".join(map(members.pop, files)), np.uint8).reshape(-1, size)
            images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            return Split(path, images, records[:, label_bytes - 1], class_names)

        return split(train), split([test])


def _read_idx(path: Path) -> np.ndarray:
    with _reading(path), gzip.open(path) as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist()
        values = stream.read(min(math.prod(shape), _MAX_MEMBER_BYTES) + 1)
        if len(values) != math.prod(shape):
            raise ValueError(f"its header gives the shape {shape}, which its length does not fit")
        return np.frombuffer(values, np.uint8).reshape(shape)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each format's reader has its own types for a damaged file
        raise ValueError(
            f"cannot read {path}; it is truncated, damaged or of another layout: {error}"
        ) from error


def checked_splits(splits: Splits, num_classes: int | None) -> Splits:
    """Uint8 images `[N, H, W, C]`, int32 labels `[N]` and class names, or a `ValueError`."""
    train, test = splits
    for split in splits:
        split.images = _images(split)
        split.labels = _labels(split)
        if len(split.images) != len(split.labels):
            raise ValueError(
                f"{split.path} has {len(split.labels)} labels for {len(split.images)} images"
            )
    if train.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(
            f"{test.path} has images of shape {test.images.shape[1:]}, "
            f"but the training images have {train.images.shape[1:]}"
        )
    names = _class_names(train, test, num_classes)
    for split in splits:
        bad = np.flatnonzero((split.labels < 0) | (split.labels >= len(names)))
        if bad.size:
            raise ValueError(
                f"{split.path} has label {split.labels[bad[0]]:g} in row {bad[0]}, "
                f"but there are {len(names)} classes, 0 to {len(names) - 1}"
            )
        split.labels = split.labels.astype(np.int32)
        split.class_names = names
    return splits


def _images(split: Split) -> np.ndarray:
    images = split.images[..., None] if split.images.ndim == 3 else split.images
    if images.ndim != 4 or images.shape[-1] not in (1, 3, 4) or images.size == 0:
        raise ValueError(
            f"{split.path} has images of shape {split.images.shape}; they must be [N, H, W] or "
            "[N, H, W, C] with 1, 3 or 4 channels last, and not empty"
        )
    if images.dtype.kind in "iu" and images.min() >= 0 and images.max() <= 255:
        return images.astype(np.uint8, copy=False)
    raise ValueError(f"{split.path} has {images.dtype} images; store them as uint8, 0 to 255")


def _labels(split: Split) -> np.ndarray:
    labels = split.labels[:, 0] if split.labels.shape[1:] == (1,) else split.labels
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        raise ValueError(
            f"{split.path} has {labels.dtype} labels of shape {labels.shape}; "
            "they must be one class number per image"
        )
    labels = labels.astype(np.float64)
    bad = np.flatnonzero(~np.isfinite(labels) | (labels != np.round(labels)))
    if bad.size:
        raise ValueError(
            f"{split.path} has label {labels[bad[0]]} in row {bad[0]}, which is not a whole number"
        )
    return labels


def _class_names(train: Split, test: Split, num_classes: int | None) -> tuple[str, ...]:
    if train.class_names and test.class_names and train.class_names != test.class_names:
        raise ValueError(f"{train.path} and {test.path} have different class_names")
    names = train.class_names or test.class_names
    if names is None and num_classes is None:
        num_classes = int(train.labels.max()) + 1
        if num_classes > 2 * len(np.unique(train.labels)):
            raise ValueError(
                f"{train.path} has label {num_classes - 1} in row {train.labels.argmax()}, but "
                "most smaller labels never occur; number the classes from 0, or add class_names"
            )
    names = names or tuple(map(str, range(num_classes or 0)))
    if len(names) < 2:
        raise ValueError(f"{train.path} has fewer than two classes")
    return names
