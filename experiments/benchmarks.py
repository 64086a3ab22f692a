"""Trains ERM and Mixup models on images with label noise; reports the paper's Tables 1 and 3-8."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments._study import execution, options
from experiments._study.process import tune_process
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
    options.add_data_dir_flag(parser)
    add(
        "--noise",
        nargs="+",
        type=number(0, 1),
        default=_PAPER_NOISE,
        metavar="X",
        help="the share of training labels sent to a paired class (default: 0 0.25 0.5)",
    )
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
    options.add_preset_flags(parser, quick)
    options.add_training_flags(parser, ("erm", "mixup"))
    execution.add_flags(parser)
    flags = parser.parse_args(argv)
    settings = options.resolve_training(flags, _QUICK)
    noise = sorted(set(flags.noise))

    def study() -> None:
        # Imported here, so that --help and a bad flag need not wait for JAX.
        from tsmix.data import load_images

        dataset = load_images(
            flags.dataset, source=flags.source, data_dir=flags.data_dir, image_size=flags.image_size
        )
        from experiments._study.image_study import ImageSettings, run_image_study

        parts: list[Any] = [
            re.sub(r"[^\w.]+", "_", flags.dataset),
            flags.source and "local",
            noise != _PAPER_NOISE and f"noise{'_'.join(map(str, noise))}",
            flags.clean_calibration and "clean",
            flags.test_labels == "noisy" and "noisytest",
            flags.train_size and f"{flags.train_size}images",
            flags.image_size and f"{flags.image_size}px",
        ]
        out = flags.out or options.default_folder("-".join(filter(None, parts)), settings)
        limit = flags.train_size or (_QUICK_IMAGES if flags.preset == "quick" else None)
        images = ImageSettings(
            flags.dataset, noise, flags.clean_calibration, flags.image_size, flags.test_labels
        )
        run_image_study(out, dataset, limit, images, settings, execution.start(flags))

    return run_command(parser, study)


if __name__ == "__main__":
    tune_process()
    sys.exit(main())
