"""Limits that the figures must stay under."""

import math
from collections.abc import Iterator, Mapping

from tsmix._src.audit.figures import Figures
from tsmix._src.metrics.table import METRICS

_KEYS = (*(key for key in METRICS if key != "accuracy"), "event.ece", "event.adaptive_ce")


def require_limits(limits: Mapping[str, float]) -> None:
    for key, limit in limits.items():
        if key not in _KEYS:
            raise ValueError(f"`fail_above` takes {', '.join(_KEYS)}; not {key!r}")
        if not 0 <= limit < math.inf:
            raise ValueError(f"`fail_above` needs a limit from 0 up for {key}, not {limit}")


def failures(figures: Figures, limits: Mapping[str, float]) -> list[Figures]:
    """Over all rows, then in each label, and in each group that is large enough to judge."""
    found = []
    for key, limit in limits.items():
        if (_value(figures, key)) is None:
            raise ValueError(f"`fail_above` names {key}, which these predictions cannot give")
        for where, part in _parts(figures):
            if not (value := _value(part, key)) <= limit:  # type: ignore[operator]
                failure = {"key": key, "value": value, "limit": limit}
                found.append(failure | {"group": None, "label": None} | where)
    return found


def _parts(figures: Figures) -> Iterator[tuple[dict[str, str], Figures]]:
    yield {}, figures
    for name, part in figures.get("labels", {}).items():
        yield {"label": name}, part
    for name, part in figures.get("groups", {}).items():
        if not part["too_small"]:
            yield {"group": name}, part


def _value(figures: Figures, key: str) -> float | None:
    return (figures.get("event", {}) if "." in key else figures).get(key.removeprefix("event."))
