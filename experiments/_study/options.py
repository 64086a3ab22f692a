"""The flags that the training studies share, and the settings that they resolve to."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments._study.methods import Method, parse_method
from tsmix._src.console.command import integer, number

# Each name's class in tsmix.models, and its attributes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnext50": ("ResNeXt", {}),
    "resnext14": ("ResNeXt", {"depths": (1, 1, 1, 1), "groups": 8, "stem_width": 16}),
    "mlp": ("MLP", {}),
}
PAPER_PRESET = {"model": "resnext50", "epochs": 200, "seeds": 5, "batch_size": 500}


@dataclasses.dataclass(frozen=True)
class Training:
    model: str
    epochs: int
    batch_size: int
    learning_rate: float
    alpha: float
    seeds: int
    methods: tuple[Method, ...]
    preset: str
    erm_max_epochs: int  # ERM goes on past `epochs`, up to this, until it fits its labels
    precision: str = "float32"

    def as_config(self) -> dict[str, Any]:
        config = vars(self) | {"methods": [method.name for method in self.methods]}
        if self.precision == "float32":  # a configuration that names no precision means this one
            del config["precision"]
        return config


def add_training_flags(parser: argparse.ArgumentParser, methods: Sequence[str], quick: str) -> None:
    add = parser.add_argument
    add(
        "--preset",
        choices=("quick", "paper"),
        default="quick",
        help=f"quick (default): {quick}; paper: ResNeXt-50, 200 epochs, 5 seeds",
    )
    add(
        "--methods",
        nargs="+",
        type=parse_method,
        default=[parse_method(name) for name in methods],
        metavar="METHOD",
        help=f"erm, mixup, regmixup, D-mixup or D-regmixup (default: {' '.join(methods)})",
    )
    add("--model", choices=MODELS, help="resnext14 is a narrow ResNeXt; mlp takes seconds")
    add("--epochs", type=integer(1), metavar="N", help="passes over the training data")
    add("--seeds", type=integer(1), metavar="N", help="run the seeds 0 to N - 1")
    add("--batch-size", type=integer(2), metavar="N", help="rows per step, over all devices")
    add(
        "--learning-rate",
        type=number(1e-30, 1e30),
        default=1e-3,
        metavar="X",
        help="Adam's step size (default: 0.001)",
    )
    add(
        "--alpha",
        type=number(1e-30, 1e30),
        default=1.0,
        metavar="X",
        help="Dirichlet concentration of the mixing weights (default: 1, uniform)",
    )
    add(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="of convolutions and activations; bfloat16 is for accelerators",
    )
    add("--out", type=Path, metavar="DIR", help="default: a folder under runs/, named by settings")


def add_data_dir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="TFDS's folder (default: $TFDS_DATA_DIR, or else ~/tensorflow_datasets)",
    )


def resolve_training(flags: argparse.Namespace, quick: Mapping[str, Any]) -> Training:
    preset = PAPER_PRESET if flags.preset == "paper" else PAPER_PRESET | dict(quick)
    chosen: dict[str, Any] = {name: getattr(flags, name) or preset[name] for name in PAPER_PRESET}
    extends = flags.preset == "quick" and flags.epochs is None
    return Training(
        **chosen,
        learning_rate=flags.learning_rate,
        alpha=flags.alpha,
        methods=tuple(sorted(set(flags.methods))),
        preset=flags.preset,
        precision=flags.precision,
        erm_max_epochs=chosen["epochs"] * (3 if extends else 1),
    )


def default_folder(stem: str, training: Training) -> Path:
    """Runs that could not share a folder get different ones."""
    epochs = "to".join(map(str, sorted({training.epochs, training.erm_max_epochs})))
    parts = [stem, training.model, f"{epochs}epochs"]
    for name, usual in (("batch_size", 500), ("learning_rate", 1e-3), ("alpha", 1.0)):
        if getattr(training, name) != usual:
            parts.append(f"{name.replace('_', '')}{getattr(training, name)}")
    if training.precision != "float32":
        parts.append(training.precision)
    return Path("runs", "-".join(parts))


def reductions(config: Mapping[str, Any]) -> list[str]:
    """How a configuration departs from the paper's training."""
    paper = PAPER_PRESET | {"learning_rate": 1e-3, "alpha": 1.0, "precision": "float32"}
    shown = dict(config)
    if config["erm_max_epochs"] > config["epochs"]:
        shown["epochs"] = f"{config['epochs']}, ERM up to {config['erm_max_epochs']} until it fits"
    return [
        f"{name.replace('_', ' ')} {shown[name]} (paper: {value})"
        for name, value in paper.items()
        if config.get(name, value) != value
    ]
