"""The training methods, by name."""

import argparse
import dataclasses
import re

_MAX_D = 1000


@dataclasses.dataclass(frozen=True, order=True)
class Method:
    regmixup: bool
    d: int

    @property
    def label(self) -> str:
        if self.d == 0:
            return "ERM"
        return (f"{self.d}-" if self.d > 1 else "") + ("RegMixup" if self.regmixup else "Mixup")

    @property
    def name(self) -> str:
        return self.label.lower()


def parse_method(text: str) -> Method:
    if text.lower() in ("erm", "0-mixup"):
        return Method(False, 0)
    match = re.fullmatch(r"(?:([1-9][0-9]{0,3})-)?(reg)?mixup", text.lower())
    if match is None or int(match[1] or 1) > _MAX_D:
        raise argparse.ArgumentTypeError(
            f"unknown method {text!r}; choose erm, mixup, regmixup, D-mixup or D-regmixup "
            f"with D up to {_MAX_D}"
        )
    return Method(bool(match[2]), int(match[1] or 1))
