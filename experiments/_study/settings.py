"""What a study trains and how: the methods by name, and the flags that the studies share.

It loads no JAX, so that --help and a bad flag need not wait for that.
"""

import argparse
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tsmix
from tsmix._src.console.command import integer, number

_MAX_D = 1000
# Each family's label, in the order of the tables.
_MIXING = {"mixup": "Mixup", "regmixup": "RegMixup", "nn-mixup": "NN-Mixup"}
_PLAIN = {
    "erm": "ERM",
    "early-stopping": "Early stopping",
    "label-smoothing": "Label smoothing",
    "focal": "Focal loss",
}
_FAMILIES = (*_PLAIN, *_MIXING, "own")
CHOICES = (
    f"{', '.join(_PLAIN)}; {', '.join(_MIXING)}, or one of these three with D partners, such as "
    "4-nn-mixup; or MODULE:NAME, an Objective of your own"
)
# Each name's class in tsmix.models, and its attributes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnext50": ("ResNeXt", {}),
    "resnext14": ("ResNeXt", {"depths": (1, 1, 1, 1), "groups": 8, "stem_width": 16}),
    "mlp": ("MLP", {}),
}
PAPER = {"model": "resnext50", "epochs": 200, "seeds": 5, "batch_size": 500}
PAPER |= {"learning_rate": 1e-3, "alpha": 1.0}
_SGD_RATE = 0.1
_REGMIXUP_ALPHA = 10.0  # its authors use 10 to 20
_AUGMENTATIONS = ("crop", "flip")
_UNMIRRORED = r"svhn|[ekq]?mnist"  # a mirrored digit or letter is none


@dataclasses.dataclass(frozen=True)
class Method:
    family: str
    d: int = 0  # partners of each point
    reference: str = ""  # MODULE:NAME, of a user's own

    def __lt__(self, other: "Method") -> bool:
        first, second = ((_FAMILIES.index(x.family), x.d, x.reference) for x in (self, other))
        return first < second

    @property
    def label(self) -> str:
        return self.reference or self._prefix + (_PLAIN | _MIXING)[self.family]

    @property
    def name(self) -> str:
        return self.reference or self._prefix + self.family

    @property
    def _prefix(self) -> str:
        return f"{self.d}-" if self.d > 1 else ""


ERM = Method("erm")


def parse_method(text: str) -> Method:
    if is_reference(text):
        return Method("own", reference=text)
    name = "erm" if text.lower() == "0-mixup" else text.lower()
    if name in _PLAIN:
        return Method(name)
    match = re.fullmatch(rf"(?:([1-9][0-9]{{0,3}})-)?({'|'.join(_MIXING)})", name)
    if match is None or int(match[1] or 1) > _MAX_D:
        raise argparse.ArgumentTypeError(
            f"unknown method {text!r}; choose {CHOICES}. D goes up to {_MAX_D}"
        )
    return Method(match[2], int(match[1] or 1))


def is_reference(text: str) -> bool:
    return re.fullmatch(r"[\w-]+(\.[\w-]+)*:\w+(\.\w+)*", text) is not None


def file_name(name: str) -> str:
    return name.replace(":", ".")  # Windows allows no colon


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
    regmixup_alpha: float | None = None  # only a study with RegMixup has one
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


def resolve_training(flags: argparse.Namespace, quick: Mapping[str, Any]) -> Training:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    preset = given.get("preset", "quick")
    chosen: dict[str, Any] = DEFAULTS | PAPER | dict(quick if preset == "quick" else {})
    if flags.optimizer == "sgd":
        chosen["learning_rate"] = _SGD_RATE
    chosen |= {name: given[name] for name in chosen if name in given}
    if "augment" in given:
        usual = ("crop",) if re.match(_UNMIRRORED, given.get("dataset", "")) else _AUGMENTATIONS
        chosen["augment"] = tuple(sorted(set(given["augment"] or usual)))
    if any(method.family == "regmixup" for method in flags.methods):
        chosen["regmixup_alpha"] = given.get("alpha", _REGMIXUP_ALPHA)
    chosen["calibrators"] = tuple(sorted(set(flags.calibrators) - {"temperature", "none"}))
    methods = {*flags.methods, ERM} if chosen["until_fit"] else set(flags.methods)
    # A cosine schedule has no step size left after its last epoch.
    fixed = "epochs" in given or chosen["until_fit"] or chosen["schedule"] == "cosine"
    erm_max_epochs = chosen["epochs"] * (1 if fixed or preset == "paper" else 3)
    return Training(
        **chosen, methods=tuple(sorted(methods)), preset=preset, erm_max_epochs=erm_max_epochs
    )


def require_sensible(settings: Training, rows: int) -> None:
    for name in settings.calibrators:
        if name not in tsmix.CALIBRATORS:
            raise ValueError(
                f"--calibrators: unknown calibrator {name!r}; choose {', '.join(tsmix.CALIBRATORS)}"
            )
    for method in settings.methods:
        if method.family == "nn-mixup" and not method.d <= settings.neighbors < rows:
            raise ValueError(
                f"{method.name} needs --neighbors from {method.d} to {rows - 1}, "
                f"not {settings.neighbors}"
            )
    if is_reference(settings.model) and settings.precision != "float32":
        raise ValueError(f"--precision does not reach {settings.model}; set the dtype in the model")


def default_folder(stem: str, training: Training) -> Path:
    """Runs that could not share a folder get different ones."""
    epochs = "to".join(map(str, sorted({training.epochs, training.erm_max_epochs})))
    parts = [stem, file_name(training.model), f"{epochs}epochs"]
    usual = DEFAULTS | {name: PAPER[name] for name in ("batch_size", "learning_rate", "alpha")}
    for name, value in vars(training).items():
        if name in ("calibrators", "regmixup_alpha") or usual.get(name, value) == value:
            continue
        if isinstance(value, str | tuple):
            parts += [value] if isinstance(value, str) else value
        else:
            parts.append(name.replace("_", "") + ("" if value is True else str(value)))
    return Path("runs", "-".join(parts))
