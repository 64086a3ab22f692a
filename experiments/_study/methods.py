"""The training methods, by name."""

import argparse
import dataclasses
import re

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
