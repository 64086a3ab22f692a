"""What an unfinished run keeps beside its checkpoints."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
from flax import serialization

from experiments._study.own_code import Fingerprints
from tsmix.storage import read_json, replacing, write_json

_FORMAT = 1
Point = dict[str, Any]  # of a curve: an epoch's figures


def read_plan(checkpoints: Path) -> dict[str, Any]:
    file = checkpoints / "plan.json"
    return read_json(file, newest=_FORMAT, what="a training plan") if file.exists() else {}


@dataclasses.dataclass
class Plan:
    """The epochs that a run has been given, its curve so far, and early stopping's best weights.

    It may be ahead of the newest checkpoint. A resumed run then takes the same steps again, and
    keeps what is recorded of them. Of several processes, all but the leader have an empty one.
    """

    checkpoints: Path = Path()
    epochs: int = 0
    curve: list[Point] = dataclasses.field(default_factory=list)
    code: Fingerprints = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, checkpoints: Path, epochs: int, code: Fingerprints) -> "Plan":
        saved = read_plan(checkpoints)
        if saved.get("code", {}) != code and not any(checkpoints.glob("step-*")):
            saved = {}  # of code that has been mended since
        plan = cls(checkpoints, saved.get("epochs", epochs), saved.get("curve", []), code)
        checkpoints.mkdir(exist_ok=True)
        plan.save()
        return plan

    def save(self) -> None:
        content = {"epochs": self.epochs, "curve": self.curve, "code": self.code}
        write_json(self.checkpoints / "plan.json", {"format": _FORMAT} | content, indent=None)

    @property
    def best_epoch(self) -> int:
        return min(self.curve, key=lambda point: point["held_out_nll"])["epoch"]

    def save_best(self, variables: Any) -> None:
        """Call it before `save`. The best of the saved curve is kept until the next call."""
        kept = sorted(self.checkpoints.glob("best-*"), key=lambda path: int(path.stem[5:]))
        with replacing(self.checkpoints / f"best-{self.best_epoch}.msgpack") as file:
            content = {"format": _FORMAT, "variables": jax.device_get(variables)}
            file.write(serialization.to_bytes(content))
        for old in [path for path in kept if int(path.stem[5:]) < self.best_epoch][:-1]:
            old.unlink()

    def load_best(self, like: Any) -> Any:
        content = (self.checkpoints / f"best-{self.best_epoch}.msgpack").read_bytes()
        return serialization.from_bytes({"format": _FORMAT, "variables": like}, content)[
            "variables"
        ]
