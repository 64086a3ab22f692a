"""Finds the columns of the scores and of the labels."""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence

from tsmix._src.io.predictions import cells, names
from tsmix._src.io.predictions.sheet import Sheet


@dataclasses.dataclass(frozen=True)
class Selection:
    """Columns, with the class that each one's name gives and the kind that the names state."""

    columns: list[int]
    classes: list[str] | None = None
    kind: str | None = None


def find_labels(sheet: Sheet, chosen: Sequence[str], *, alone: bool = False) -> Selection | None:
    """`alone` says that the file holds nothing but labels."""
    if chosen:
        return _with_classes(sheet, _chosen(sheet, chosen, "--label-column"), names.LABEL_PREFIXES)
    for pattern in names.LABELS:
        found = matching(sheet, pattern)
        if len(found) > 1:
            raise ValueError(
                f"{listing(sheet, found)} could each be the labels; choose with --label-column"
            )
        if found:
            return Selection(found)
    others = [c for c, name in enumerate(sheet.columns) if not names.is_known(name)]
    family = _family(sheet, others, names.LABEL_PREFIXES)
    if len(family) > 1:
        return _with_classes(sheet, family, names.LABEL_PREFIXES)
    rest = [c for c, name in enumerate(sheet.columns) if not names.matches(names.ROW_NAME, name)]
    if alone and 1 in (len(rest), len(sheet.columns)):
        return Selection(rest or [0])
    return None


def find_scores(
    sheet: Sheet, chosen: Sequence[str], kind: str | None, taken: Sequence[int], classes: set[str]
) -> Selection:
    """`classes` are folded names that a class's column may bear. Top-label rows get that kind."""
    confidence = matching(sheet, names.CONFIDENCE)
    top_label = len(confidence) == 1 and find_outcome(sheet) is not None
    if chosen:
        columns = _chosen(sheet, chosen, "--score-columns")
        if set(columns) & set(taken):
            raise ValueError("--score-columns includes the labels; name other columns")
        if top_label and columns == confidence:
            return Selection(columns, kind="top_label")
        return _scores(sheet, columns)

    free = [column for column in range(len(sheet.columns)) if column not in taken]
    patterns = [
        names.SCORES[name] for name in sorted(names.SCORES, key=lambda x: not kind or x != kind)
    ]
    for pattern in patterns:
        lists = [c for c in free if names.matches(pattern, sheet.columns[c]) and _is_list(sheet, c)]
        family = _family(sheet, free, pattern)
        if lists or len(family) > 1:
            return _scores(sheet, lists or family)
    if top_label:
        return Selection(confidence, kind="top_label")

    rest = [column for column in free if _may_be_scores(sheet, column)]
    folded = [cells.folded(sheet.columns[column]) for column in rest]
    stems = {re.sub(r"\d+$", "#", name) for name in folded}
    if len(rest) > 1 and (len(stems) == 1 or (classes and classes <= set(folded))):
        return _scores(sheet, rest)
    for pattern in patterns:
        single = [c for c in free if _states(pattern, sheet.columns[c]) and _is_numeric(sheet, c)]
        if fractional := [column for column in single if not _is_whole(sheet, column)]:
            single = fractional  # beside a score, y_pred is the predicted class
        if single:
            if len(single) > 1:
                break
            return _scores(sheet, single)
    if len(rest) == 1 and (kind or _is_list(sheet, rest[0]) or len(sheet.columns) == 1):
        return _scores(sheet, rest)
    raise ValueError(
        f"cannot tell which of {listing(sheet)} hold the predictions; "
        "name them with --score-columns, and give --kind"
    )


def find_outcome(sheet: Sheet) -> int | None:
    """For top-label rows: the predicted label's column."""
    return next(iter(matching(sheet, names.PREDICTED_LABEL)), None)


def matching(sheet: Sheet, pattern: str) -> list[int]:
    return [column for column, name in enumerate(sheet.columns) if names.matches(pattern, name)]


def listing(sheet: Sheet, columns: Sequence[int] | None = None, most: int = 24) -> str:
    chosen = sheet.columns if columns is None else [sheet.columns[column] for column in columns]
    if len(chosen) > most:
        return f"{cells.shown(chosen[0])} to {cells.shown(chosen[-1])} ({len(chosen)} columns)"
    return ", ".join(map(cells.shown, chosen))


def _scores(sheet: Sheet, columns: list[int]) -> Selection:
    if len(columns) > 1 and any(_is_list(sheet, column) for column in columns):
        raise ValueError(
            f"{listing(sheet, columns)} could each be the predictions; "
            "choose one with --score-columns"
        )
    for kind, pattern in names.SCORES.items():
        if all(_states(pattern, sheet.columns[column]) for column in columns):
            return dataclasses.replace(_with_classes(sheet, columns, pattern), kind=kind)
    return _with_classes(sheet, columns, None)


def _with_classes(sheet: Sheet, columns: list[int], pattern: str | None) -> Selection:
    """Numbered classes go in the order of their numbers, and named ones stay in theirs."""
    titles = [sheet.columns[column] for column in columns]
    found = [name for title in titles if pattern and (name := names.class_of(pattern, title))]
    if _is_list(sheet, columns[0]) or not sheet.has_header or (len(columns) == 1 and not found):
        return Selection(columns)
    if len(found) < len(titles):
        numbered = [re.fullmatch(r"(\D*)(\d+)", title[:1000]) for title in titles]
        found = titles
        if all(numbered) and len({match[1] for match in numbered if match}) == 1:
            found = [match[2] for match in numbered if match]
    classes = [cells.label_text(name) for name in found]
    if len(set(classes)) < len(classes):
        twice = next(name for name in classes if classes.count(name) > 1)
        raise ValueError(f"two columns are for class {cells.shown(twice)}; rename or remove one")
    if all(re.fullmatch(r"-?\d{1,15}", name) for name in classes):
        order = sorted(range(len(columns)), key=lambda index: int(classes[index]))
        columns, classes = [columns[i] for i in order], [classes[i] for i in order]
    return Selection(columns, classes)


def _chosen(sheet: Sheet, wanted: Sequence[str], flag: str) -> list[int]:
    columns: list[int] = []
    for name in wanted:
        found = [c for c, title in enumerate(sheet.columns) if title == name] or [
            column
            for part in name.split(",")
            for column, title in enumerate(sheet.columns)
            if fnmatch.fnmatchcase(cells.folded(title), cells.folded(part))
        ]
        if not found or (
            "," in name and len(found) <= name.count(",") and name not in sheet.columns
        ):
            raise ValueError(f"{flag} names {name!r}, but the columns are {listing(sheet)}")
        columns += found
    return list(dict.fromkeys(columns))


def _family(sheet: Sheet, among: Sequence[int], pattern: str) -> list[int]:
    """The columns that are each named for a class. Beside numbered ones, others are not."""
    found = {c: name for c in among if (name := names.class_of(pattern, sheet.columns[c]))}
    numbered = [column for column, name in found.items() if name.isdigit()]
    return numbered if len(numbered) > max(1, len(found) / 2) else list(found)


def _states(pattern: str, name: str) -> bool:
    return names.matches(pattern, name) or names.class_of(pattern, name) is not None


def _is_list(sheet: Sheet, column: int) -> bool:
    return cells.list_length(sheet.preview(column)) is not None


def _is_numeric(sheet: Sheet, column: int) -> bool:
    return _is_list(sheet, column) or any(map(cells.is_number, sheet.preview(column)))


def _is_whole(sheet: Sheet, column: int) -> bool:
    return all(cells.label_text(x).isdigit() for x in sheet.preview(column) if cells.is_number(x))


def _may_be_scores(sheet: Sheet, column: int) -> bool:
    others = names.ROW_NAME, names.PREDICTED_LABEL, names.CONFIDENCE, *names.LABELS, names.CLASSES
    if any(names.matches(pattern, sheet.columns[column]) for pattern in others):
        return False
    first = [cells.label_text(cell) for cell in sheet.preview(column)[:8]]
    counts_rows = any(first == [str(row + start) for row in range(8)] for start in (0, 1))
    return _is_numeric(sheet, column) and not counts_rows
