"""A blend of other methods' probabilities, with shares that cross-validation finds.

This is stacking (Wolpert, 1992), in the form that maximises the held-out likelihood of a mixture.
A member is a chain of methods, such as `curve+vector`. Its share is stored as `curve+vector.share`,
and its arrays as `curve+vector.curve.slopes` and so on.
"""

import functools
import math
from collections.abc import Collection, Iterator

from tsmix._src.calibrators import methods
from tsmix._src.calibrators.arrays import Array, Arrays, Params
from tsmix._src.calibrators.methods import _tempered
from tsmix._src.calibrators.record import Chain, Method, Stored, from_fits, positive, share
from tsmix._src.checks.options import require_choice


def _apply(xp: Arrays, params: Params, logits: Array) -> Array:
    def weighted(chain: Chain) -> Array:
        calibrated = logits
        for name in chain:
            calibrated = xp.calibrate(
                methods.find_method(name), _own(params, chain, name), calibrated
            )
        return xp.log_softmax(calibrated) + xp.log(params[field(chain, "share")])

    blended = functools.reduce(xp.logaddexp, [weighted(chain) for chain in _chains(params)])
    return _tempered.without_zeros(xp, blended, params["smoothing"])


def field(chain: Chain, *parts: str) -> str:
    return ".".join(("+".join(chain), *parts))


def _chains(names: Collection[str]) -> list[Chain]:
    return [
        tuple(x.removesuffix(".share").split("+")) for x in sorted(names) if x.endswith(".share")
    ]


def _stages(names: Collection[str]) -> Iterator[tuple[Chain, str]]:
    return ((chain, name) for chain in _chains(names) for name in chain)


def _own(params: Params, chain: Chain, name: str) -> Params:
    prefix = field(chain, name, "")
    return {key.removeprefix(prefix): x for key, x in params.items() if key.startswith(prefix)}


def _arrays(names: Collection[str]) -> dict[str, Stored]:
    arrays = {field(chain, "share"): Stored(allows=positive) for chain in _chains(names)}
    if not arrays:
        raise ValueError("the blend has no member")
    for chain, name in _stages(names):
        require_choice("a member", name, [x for x in methods.METHODS if x != METHOD.name])
        for key, stored in methods.find_method(name).stored(()).items():
            # Each member's lengths are its own.
            shape = [
                x if x == "K" or isinstance(x, int) else field(chain, name, x) for x in stored.shape
            ]
            arrays[field(chain, name, key)] = stored._replace(shape=tuple(shape))
    return arrays | {"smoothing": Stored(allows=share)}


def _compact(params: Params) -> Params:
    for chain, name in _stages(params):
        own = methods.find_method(name).compact(_own(params, chain, name))
        params = params | {field(chain, name, key): array for key, array in own.items()}
    return params


def _blend(params: Params) -> dict[str, float]:
    shares = {"+".join(chain): float(params[field(chain, "share")]) for chain in _chains(params)}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


METHOD = Method(
    "auto",
    "a cross-validated blend",
    from_fits("auto"),
    _apply,
    _arrays,
    serves=lambda rows, classes: True,
    compact=_compact,
    from_folds=from_fits("auto", "from_folds"),
    blend=_blend,
    rank=math.inf,
)
