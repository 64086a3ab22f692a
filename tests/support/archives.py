"""Small image sets, written in the layouts that their makers describe."""

import gzip
import io
import struct
import tarfile

import numpy as np
from scipy.io import savemat

SHAPES = {"svhn": (32, 32, 3), "cifar10": (32, 32, 3), "cifar100": (32, 32, 3)}
SHAPES["fashion_mnist"] = (28, 28, 1)


def random_splits(name):
    random = np.random.default_rng(len(name))
    classes = 100 if name == "cifar100" else 10
    return [
        (random.integers(256, size=(n, *SHAPES[name]), dtype=np.uint8), np.arange(n) * 7 % classes)
        for n in (30, 12)
    ]


def write_official(name, folder, train, test):
    folder.mkdir(parents=True, exist_ok=True)
    {"svhn": _svhn, "fashion_mnist": _fashion, "cifar10": _cifar10, "cifar100": _cifar100}[name](
        folder, train, test
    )


def write_npz(folder, name, train, test, **extra):
    folder.mkdir(parents=True, exist_ok=True)
    for split, (images, labels) in (("train", train), ("test", test)):
        np.savez(folder / f"{name}_{split}.npz", image=images, label=labels, **extra)


def learnable_splits():
    """Three classes of 8x8 images, each brighter in one channel."""
    random = np.random.RandomState(0)
    splits = []
    for count in (200, 90):
        labels = np.arange(count) % 3
        images = random.randint(200, size=(count, 8, 8, 3)) + 40 * np.eye(3)[labels, None, None]
        splits.append((images.astype(np.uint8), labels))
    return splits


def _svhn(folder, train, test):
    for split, (images, labels) in (("train", train), ("test", test)):
        digits = np.where(labels == 0, 10, labels).astype(np.uint8)[:, None]
        savemat(folder / f"{split}_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": digits})


def _fashion(folder, train, test):
    for split, (images, labels) in (("train", train), ("t10k", test)):
        pixels = struct.pack(">4i", 2051, len(images), 28, 28) + images.tobytes()
        classes = struct.pack(">2i", 2049, len(labels)) + bytes(labels.tolist())
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(classes))


def _records(images, labels, coarse=b""):
    return b"".join(
        coarse + bytes([label]) + b"".join(image[:, :, channel].tobytes() for channel in range(3))
        for image, label in zip(images, labels, strict=True)
    )


def _cifar10(folder, train, test):
    members = {"test_batch.bin": _records(*test)}
    for number in (4, 1, 3, 2, 5):  # the official archive is not in order either
        rows = slice(6 * number - 6, 6 * number)
        members[f"data_batch_{number}.bin"] = _records(train[0][rows], train[1][rows])
    members["batches.meta.txt"] = "".join(f"class{k}\n" for k in range(10)).encode() + b"\n"
    _tar(folder / "cifar-10-binary.tar.gz", "cifar-10-batches-bin", members)


def _cifar100(folder, train, test):
    members = {"train.bin": _records(*train, b"\x03"), "test.bin": _records(*test, b"\x03")}
    members["fine_label_names.txt"] = "".join(f"class{k}\n" for k in range(100)).encode()
    _tar(folder / "cifar-100-binary.tar.gz", "cifar-100-binary", members)


def _tar(path, inner, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(f"{inner}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
