"""The colours of the experiments' plots."""

import itertools
from collections.abc import Iterable

BLUE, RED, GREY = "#2166ac", "#b2182b", "#777777"
_METHODS = {"erm": RED, "mixup": BLUE, "early-stopping": "#e08214"}
_OTHERS = ("#1b7837", "#762a83", "#67a9cf", "#8c510a", "#de77ae", "#7fbc41", "#222222")


def method_colours(methods: Iterable[str]) -> dict[str, str]:
    others = itertools.cycle(_OTHERS)
    return {name: _METHODS.get(name) or next(others) for name in dict.fromkeys(methods)}
