"""Trains ERM and Mixup models on images with label noise; reports the paper's Tables 1 and 3-8."""

import argparse
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments._study import execution, settings
from tsmix._src.console.command import Parser, integer, number, run_command

_QUICK = {"model": "resnext14", "epochs": 16, "seeds": 1, "batch_size": 100}
_QUICK_IMAGES = 10_000
_PAPER_NOISE = [0.0, 0.25, 0.5]


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m experiments.benchmarks", __doc__)
    add = parser.add_argument
    add(
        "--dataset",
        required=True,
        metavar="NAME",
        help="svhn, cifar10, cifar100, fashion_mnist, a prepared TFDS set, or a name in --source",
    )
    add(
        "--source",
        type=Path,
        metavar="DIR",
        help="a folder with the official archives, or with NAME_train.npz and NAME_test.npz",
    )
    settings.add_data_dir_flag(parser)
    text = "the share of training labels sent to a paired class"
    settings.add_number(parser, "--noise", number(0, 1), _PAPER_NOISE, text)
    add("--clean-calibration", action="store_true", help="keep the calibration labels clean")
    add(
        "--test-labels",
        choices=("clean", "noisy"),
        default="clean",
        help="clean (default), as in the paper; or noisy, with the training labels' noise",
    )
    add(
        "--train-size",
        type=integer(20),
        metavar="N",
        help="use at most N training images, a tenth of them for calibration",
    )
    add("--image-size", type=integer(1), metavar="N", help="crop and resize the images to N x N")
    quick = f"a narrow ResNeXt-14, {_QUICK_IMAGES:,} images, one seed"
    settings.add_preset_flags(parser, quick)
    settings.add_training_flags(parser, ("erm", "mixup"))
    execution.add_flags(parser)
    flags = parser.parse_args(argv)
    flags.noise = sorted(set(flags.noise))
    return run_command(parser, lambda: _study(flags))


def _study(flags: argparse.Namespace) -> None:
    # Imported here, so that --help and a bad flag need not wait for JAX.
    from experiments._study.grid import Study
    from experiments._study.problems import image_problem, split_sizes
    from experiments._study.published import caption
    from tsmix.data import load_images

    dataset = load_images(
        flags.dataset, source=flags.source, data_dir=flags.data_dir, image_size=flags.image_size
    )
    limit = flags.train_size or (_QUICK_IMAGES if flags.preset == "quick" else None)
    chosen = ("dataset", "noise", "clean_calibration", "image_size", "test_labels")
    config = {"experiment": "benchmarks"} | {name: getattr(flags, name) for name in chosen}
    config |= {"data": dataset.description, "official": dataset.official, "tfds": dataset.tfds_name}
    config |= split_sizes(dataset, limit) | settings.training_config(flags, quick=_QUICK)
    load = functools.partial(image_problem, dataset, config)
    Study(flags, config, _stem(flags), load).run(caption(config))


def _stem(flags: argparse.Namespace) -> str:
    departures = {
        "local": flags.source,
        f"noise{'_'.join(map(str, flags.noise))}": flags.noise != _PAPER_NOISE,
        "clean": flags.clean_calibration,
        "noisytest": flags.test_labels == "noisy",
        f"{flags.train_size}images": flags.train_size,
        f"{flags.image_size}px": flags.image_size,
    }
    words = [word for word, applies in departures.items() if applies]
    return "-".join([re.sub(r"[^\w.]+", "_", flags.dataset), *words])


if __name__ == "__main__":
    execution.tune_process()
    sys.exit(main())
