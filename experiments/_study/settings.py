"""What a study trains and how: the methods by name, and the flags that the studies share.

It loads no JAX, so that --help and a bad flag need not wait for that.
"""

import argparse
import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tsmix
from tsmix._src.console.command import integer, number

Config = dict[str, Any]  # an experiment's settings, as results.json holds them

_MAX_D = 1000
# The families of methods, and their labels.
_MIXING = {"mixup": "Mixup", "regmixup": "RegMixup", "nn-mixup": "NN-Mixup", "cutmix": "CutMix"}
_PLAIN = {
    "erm": "ERM",
    "early-stopping": "Early stopping",
    "label-smoothing": "Label smoothing",
    "focal": "Focal loss",
}
_LABELS = _PLAIN | _MIXING  # in the order of the tables
_CHOICES = (
    f"{', '.join(_PLAIN)}; {', '.join(_MIXING)}, or one of these four with D partners, such as "
    "4-nn-mixup; or MODULE:NAME, an Objective of your own"
)
# Each name's class in tsmix.models, and its attributes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnext50": ("ResNeXt", {}),
    "resnext14": ("ResNeXt", {"depths": (1, 1, 1, 1), "groups": 8, "stem_width": 16}),
    "mlp": ("MLP", {}),
}
# What a preset may change.
PAPER: Config = {
    "model": "resnext50",
    "epochs": 200,
    "seeds": 5,
    "batch_size": 500,
    "learning_rate": 1e-3,
    "alpha": 1.0,
}
# What is the same in all presets.
WITH_FEATURES = "auto-features"  # a calibrator: auto, with the last hidden layer
DEFAULTS: Config = {
    "precision": "float32",
    "optimizer": "adam",
    "schedule": "constant",
    "weight_decay": 0.0,
    "augment": [],
    "until_fit": False,
    "neighbors": 10,
    "label_smoothing": 0.1,
    "focal_gamma": 3.0,
    "patience": 10,
    "calibrators": [],  # beside a temperature, which every model gets
}
_SGD_RATE = 0.1
_REGMIXUP_ALPHA = 10.0  # its authors use 10 to 20
_AUGMENTATIONS = ("crop", "flip")
_UNMIRRORED = r"svhn|[ekq]?mnist"  # a mirrored digit or letter is none


@dataclasses.dataclass(frozen=True, order=True)
class Method:
    """Methods sort as the tables list them."""

    rank: int  # of its family
    d: int  # partners of each point
    name: str
    family: str
    label: str


def parse_method(text: str) -> Method:
    if is_reference(text):
        return Method(len(_LABELS), 0, text, "own", text)
    name = "erm" if text.lower() == "0-mixup" else text.lower()
    if name in _PLAIN:
        return Method(list(_LABELS).index(name), 0, name, name, _LABELS[name])
    match = re.fullmatch(rf"(?:([1-9][0-9]{{0,3}})-)?({'|'.join(_MIXING)})", name)
    if match is None or int(match[1] or 1) > _MAX_D:
        raise argparse.ArgumentTypeError(
            f"unknown method {text!r}; choose {_CHOICES}. D goes up to {_MAX_D}"
        )
    family, d = match[2], int(match[1] or 1)
    prefix = f"{d}-" if d > 1 else ""
    return Method(list(_LABELS).index(family), d, prefix + family, family, prefix + _LABELS[family])


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[\w-]+(\.[\w-]+)*:\w+(\.\w+)*", text) is not None


def file_name(name: str) -> str:
    return name.replace(":", ".")  # Windows allows no colon


def add_number(parser: Any, flag: str, kind: Any, default: Any, text: str) -> None:
    """A flag whose help states its default. If that is a list, the flag takes several numbers."""
    values = default if isinstance(default, list) else [default]
    parser.add_argument(
        flag,
        nargs="+" if isinstance(default, list) else None,
        type=kind,
        default=default,
        metavar="N" if isinstance(values[0], int) else "X",
        help=f"{text} (default: {' '.join(f'{x:g}' for x in values)})",
    )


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
        help="random crops and left-right flips, or crops alone for digits; or name them",
    )


def add_training_flags(
    parser: argparse.ArgumentParser,
    methods: Sequence[str],
    calibrators: Sequence[str] = ("temperature",),
) -> None:
    add = parser.add_argument
    add(
        "--methods",
        nargs="+",
        type=parse_method,
        default=[parse_method(name) for name in methods],
        metavar="METHOD",
        help=f"{_CHOICES} (default: {' '.join(methods)})",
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
        default=calibrators,
        metavar="NAME",
        help="score each model under these methods of tsmix fit, or auto-features "
        f"(default: {' '.join(calibrators)})",
    )
    add("--seeds", type=integer(1), metavar="N", help="run the seeds 0 to N - 1")
    add("--out", type=Path, metavar="DIR", help="default: a folder under runs/, named by settings")

    group = parser.add_argument_group("training")
    add = group.add_argument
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
    add_number(group, "--weight-decay", number(0, 1e30), 0.0, "as in AdamW; for sgd, an L2 penalty")
    add(
        "--precision",
        choices=("float32", "bfloat16"),
        help="of convolutions and activations; bfloat16 is for accelerators",
    )

    group = parser.add_argument_group("the methods' settings")
    group.add_argument(
        "--alpha",
        type=number(1e-30, 1e30),
        metavar="X",
        help="Dirichlet concentration of the mixing weights (default: 1, or 10 for regmixup)",
    )
    for flag, kind, text in (
        ("neighbors", integer(1), "the nearest points that nn-mixup draws partners from"),
        ("label-smoothing", number(0, 1), "the share that label-smoothing spreads evenly"),
        ("focal-gamma", number(0, 100), "the exponent of the focal loss"),
        ("patience", integer(1), "epochs that early-stopping waits for a lower held-out NLL"),
    ):
        add_number(group, f"--{flag}", kind, DEFAULTS[flag.replace("-", "_")], text)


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


def training_config(flags: argparse.Namespace, quick: Config) -> Config:
    """The flags that were given, over the preset. `quick` is where that departs from the paper."""
    given = {name: value for name, value in vars(flags).items() if value is not None}
    preset = given.get("preset", "quick")
    config = PAPER | DEFAULTS | (quick if preset == "quick" else {})
    if flags.optimizer == "sgd":
        config["learning_rate"] = _SGD_RATE
    config |= {name: given[name] for name in config if name in given}

    if "augment" in given:
        usual = ("crop",) if re.match(_UNMIRRORED, given.get("dataset", "")) else _AUGMENTATIONS
        config["augment"] = sorted(set(flags.augment or usual))
    if any(method.family == "regmixup" for method in flags.methods):
        config["regmixup_alpha"] = given.get("alpha", _REGMIXUP_ALPHA)
    config["calibrators"] = sorted(set(flags.calibrators) - {"temperature", "none"})
    methods = {method.name for method in flags.methods} | ({"erm"} if flags.until_fit else set())
    config["methods"] = sorted(methods, key=parse_method)

    # ERM may go on past `epochs` until it fits its labels; a cosine has no step size left by then.
    fixed = preset == "paper" or flags.epochs or flags.until_fit or flags.schedule == "cosine"
    return config | {"preset": preset, "erm_max_epochs": config["epochs"] * (1 if fixed else 3)}


def require_sensible(config: Config) -> None:
    for name in config["calibrators"]:
        known = *tsmix.CALIBRATORS, WITH_FEATURES
        if name not in known:
            raise ValueError(
                f"--calibrators: unknown calibrator {name!r}; choose {', '.join(known)}"
            )
    neighbors, rows = config["neighbors"], config["train_size"]
    for method in map(parse_method, config["methods"]):
        if method.family == "nn-mixup" and not method.d <= neighbors < rows:
            raise ValueError(
                f"{method.name} needs --neighbors from {method.d} to {rows - 1}, not {neighbors}"
            )
        if method.family == "cutmix" and config["experiment"] == "overlap":
            raise ValueError(f"{method.name} needs images, and this study has rows of numbers")
    if is_reference(config["model"]) and config["precision"] != "float32":
        raise ValueError(
            f"--precision does not reach {config['model']}; set the dtype in the model"
        )


def steps_per_epoch(config: Config) -> int:
    return math.ceil(config["train_size"] / config["batch_size"])


def default_folder(stem: str, config: Config) -> Path:
    """Runs that could not share a folder get different ones."""
    epochs = "to".join(map(str, sorted({config["epochs"], config["erm_max_epochs"]})))
    parts = [stem, file_name(config["model"]), f"{epochs}epochs"]
    for name, usual in (PAPER | DEFAULTS).items():
        value = config[name]
        word = name.replace("_", "")
        if value == usual or name in ("model", "epochs", "seeds", "calibrators"):
            continue
        match value:
            case list():
                parts += value
            case str():
                parts.append(value)
            case _:
                parts.append(word if value is True else f"{word}{value}")
    return Path("runs", "-".join(parts))
