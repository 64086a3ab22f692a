"""The flags that the training studies share, and the settings that they resolve to."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments._study.methods import CHOICES, ERM, Method, file_name, is_reference, parse_method
from tsmix._src.console.command import integer, number

# Each name's class in tsmix.models, and its attributes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnext50": ("ResNeXt", {}),
    "resnext14": ("ResNeXt", {"depths": (1, 1, 1, 1), "groups": 8, "stem_width": 16}),
    "mlp": ("MLP", {}),
}
PAPER_PRESET = {"model": "resnext50", "epochs": 200, "seeds": 5, "batch_size": 500}
_PAPER_RATES = {"learning_rate": 1e-3, "alpha": 1.0}
_SGD_RATE = 0.1
_REGMIXUP_ALPHA = 10.0  # its authors use 10 to 20
_AUGMENTATIONS = ("crop", "flip")
_DIGITS = ("svhn", "mnist")  # a mirrored digit is none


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
    # A configuration that does not name one of these means its default.
    precision: str = "float32"
    optimizer: str = "adam"
    schedule: str = "constant"
    weight_decay: float = 0.0
    augment: tuple[str, ...] = ()
    until_fit: bool = False
    regmixup_alpha: float | None = None  # where it is not `alpha`
    neighbors: int = 10
    label_smoothing: float = 0.1
    focal_gamma: float = 3.0
    patience: int = 10
    calibrators: tuple[str, ...] = ()  # beside a temperature, which every model gets

    def as_config(self) -> dict[str, Any]:
        config = vars(self) | {"methods": tuple(method.name for method in self.methods)}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in config.items()
            if name not in DEFAULTS or value != DEFAULTS[name]
        }


DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(Training)
    if field.default is not dataclasses.MISSING
}


def add_preset_flags(parser: argparse.ArgumentParser, quick: str) -> None:
    """The flags of the two studies that the paper has."""
    parser.add_argument(
        "--preset",
        choices=("quick", "paper"),
        default="quick",
        help=f"quick (default): {quick}; paper: ResNeXt-50, 200 epochs, 5 seeds",
    )
    parser.add_argument(
        "--augment",
        nargs="*",
        choices=_AUGMENTATIONS,
        help="random crops and left-right flips, or crops alone for svhn and mnist; or name them",
    )


def add_training_flags(
    parser: argparse.ArgumentParser, methods: Sequence[str], calibrators: Sequence[str] = ()
) -> None:
    add = parser.add_argument
    add(
        "--methods",
        nargs="+",
        type=parse_method,
        default=[parse_method(name) for name in methods],
        metavar="METHOD",
        help=f"{CHOICES} (default: {' '.join(methods)})",
    )
    add(
        "--model",
        type=_model,
        help="resnext50; resnext14, a narrow one; mlp, which takes seconds; or MODULE:NAME, your "
        "function from the number of classes to a Flax module",
    )
    add(
        "--calibrators",
        nargs="+",
        default=["temperature", *calibrators],
        metavar="NAME",
        help="score each model under these methods of tsmix fit; it always gets a temperature"
        + "".join(f" (default: {name})" for name in calibrators),
    )
    add("--seeds", type=integer(1), metavar="N", help="run the seeds 0 to N - 1")
    add("--out", type=Path, metavar="DIR", help="default: a folder under runs/, named by settings")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=integer(1), metavar="N", help="passes over the training data")
    add(
        "--until-fit",
        action="store_true",
        help="stop ERM once it fits 99%% of its labels, at --epochs at the latest, and train the "
        "other methods for as long",
    )
    add("--batch-size", type=integer(2), metavar="N", help="rows per step, over all devices")
    add("--optimizer", choices=("adam", "sgd"), help="adam (default), or sgd with momentum 0.9")
    add(
        "--learning-rate",
        type=number(1e-30, 1e30),
        metavar="X",
        help="the step size (default: 0.001, or 0.002 in the overlap study; 0.1 for sgd)",
    )
    add("--schedule", choices=("constant", "cosine"), help="of that size (default: constant)")
    add(
        "--weight-decay",
        type=number(0, 1e30),
        metavar="X",
        help="as in AdamW, or for sgd as an L2 penalty (default: 0)",
    )
    add(
        "--precision",
        choices=("float32", "bfloat16"),
        help="of convolutions and activations; bfloat16 is for accelerators",
    )

    add = parser.add_argument_group("the methods' settings").add_argument
    add(
        "--alpha",
        type=number(1e-30, 1e30),
        metavar="X",
        help="Dirichlet concentration of the mixing weights (default: 1, or 10 for regmixup)",
    )
    for flag, kind, metavar, text in (
        ("neighbors", integer(1), "N", "the nearest points that nn-mixup draws partners from"),
        ("label-smoothing", number(0, 1), "X", "the share that label-smoothing spreads evenly"),
        ("focal-gamma", number(0, 100), "X", "the exponent of the focal loss"),
        ("patience", integer(1), "N", "epochs that early-stopping waits for a lower held-out NLL"),
    ):
        default = DEFAULTS[flag.replace("-", "_")]
        add(f"--{flag}", type=kind, metavar=metavar, help=f"{text} (default: {default:g})")


def _model(text: str) -> str:
    if text not in MODELS and not is_reference(text):
        raise argparse.ArgumentTypeError(
            f"unknown model {text!r}; choose {', '.join(MODELS)}, or MODULE:NAME for your own"
        )
    return text


def add_data_dir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="TFDS's folder (default: $TFDS_DATA_DIR, or else ~/tensorflow_datasets)",
    )


def resolve_training(flags: argparse.Namespace, quick: Mapping[str, Any]) -> Training:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    preset = given.get("preset", "quick")
    chosen: dict[str, Any] = (
        DEFAULTS | PAPER_PRESET | _PAPER_RATES | dict(quick if preset == "quick" else {})
    )
    if flags.optimizer == "sgd":
        chosen["learning_rate"] = _SGD_RATE
    chosen |= {name: given[name] for name in chosen if name in given}
    if "augment" in given:
        usual = ("crop",) if given.get("dataset") in _DIGITS else _AUGMENTATIONS
        chosen["augment"] = tuple(sorted(set(given["augment"] or usual)))
    if "alpha" not in given and any(method.family == "regmixup" for method in flags.methods):
        chosen["regmixup_alpha"] = _REGMIXUP_ALPHA
    chosen["calibrators"] = tuple(sorted(set(flags.calibrators) - {"temperature", "none"}))
    methods = {*flags.methods, *[ERM] * chosen["until_fit"]}
    # A cosine schedule has no step size left after its last epoch.
    fixed = "epochs" in given or chosen["until_fit"] or chosen["schedule"] == "cosine"
    return Training(
        **chosen,
        methods=tuple(sorted(methods)),
        preset=preset,
        erm_max_epochs=chosen["epochs"] * (1 if fixed or preset == "paper" else 3),
    )


def default_folder(stem: str, training: Training) -> Path:
    """Runs that could not share a folder get different ones."""
    epochs = "to".join(map(str, sorted({training.epochs, training.erm_max_epochs})))
    parts = [stem, file_name(training.model), f"{epochs}epochs"]
    usual = {"batch_size": 500} | _PAPER_RATES | DEFAULTS
    for name, value in vars(training).items():
        if name in ("calibrators", "regmixup_alpha") or usual.get(name, value) == value:
            continue
        if isinstance(value, str | tuple):
            parts += [value] if isinstance(value, str) else value
        else:
            parts.append(name.replace("_", "") + ("" if value is True else str(value)))
    return Path("runs", "-".join(parts))


def reductions(config: Mapping[str, Any]) -> list[str]:
    """How a configuration departs from the paper's training."""
    paper = PAPER_PRESET | _PAPER_RATES | {"augment": "none"}
    paper |= {name: DEFAULTS[name] for name in ("precision", "optimizer", "schedule")}
    paper["weight_decay"] = 0
    shown = dict(config) | {"augment": " and ".join(config.get("augment", ["none"]))}
    if config["erm_max_epochs"] > config["epochs"]:
        shown["epochs"] = f"{config['epochs']}, ERM up to {config['erm_max_epochs']} until it fits"
    if config.get("until_fit"):
        shown["epochs"] = f"until ERM fits, at most {config['epochs']}"
    return [
        f"{name.replace('_', ' ')} {shown[name]} (paper: {value})"
        for name, value in paper.items()
        if shown.get(name, value) != value
    ]
