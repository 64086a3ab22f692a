"""What a user may say about how to read a file."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Each field is the command-line flag of its name."""

    kind: str | None = None
    score_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    labels: str | None = None
    classes: Sequence[str] = ()
    first_label: int = 0
    ignore_label: Sequence[str] = ()
    missing_value: Sequence[float] = ()
    drop_missing: bool = False
    clip: float | None = None
