"""The official image data sets: their files, with the sizes and checksums that TFDS registers."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from tsmix._src.data import layouts


@dataclasses.dataclass(frozen=True)
class OfficialFile:
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclasses.dataclass(frozen=True)
class OfficialSet:
    files: tuple[OfficialFile, ...]
    num_classes: int
    read: Callable[[Sequence[Path]], layouts.Splits]  # takes the files in the order above


_CIFAR = "https://www.cs.toronto.edu/~kriz/"
_SVHN = "http://ufldl.stanford.edu/housenumbers/"
_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"

CATALOGUE = {
    "svhn": OfficialSet(
        (
            OfficialFile(
                _SVHN + "train_32x32.mat",
                182_040_794,
                "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
            ),
            OfficialFile(
                _SVHN + "test_32x32.mat",
                64_275_384,
                "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
            ),
        ),
        10,
        layouts.read_svhn,
    ),
    "cifar10": OfficialSet(
        (
            OfficialFile(
                _CIFAR + "cifar-10-binary.tar.gz",
                170_052_171,
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            ),
        ),
        10,
        layouts.read_cifar10,
    ),
    "cifar100": OfficialSet(
        (
            OfficialFile(
                _CIFAR + "cifar-100-binary.tar.gz",
                168_513_733,
                "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
            ),
        ),
        100,
        layouts.read_cifar100,
    ),
    "fashion_mnist": OfficialSet(
        (
            OfficialFile(
                _FASHION + "train-images-idx3-ubyte.gz",
                26_421_880,
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            ),
            OfficialFile(
                _FASHION + "train-labels-idx1-ubyte.gz",
                29_515,
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            ),
            OfficialFile(
                _FASHION + "t10k-images-idx3-ubyte.gz",
                4_422_102,
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            ),
            OfficialFile(
                _FASHION + "t10k-labels-idx1-ubyte.gz",
                5_148,
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
            ),
        ),
        10,
        layouts.read_fashion_mnist,
    ),
}
