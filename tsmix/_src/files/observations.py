"""What each row counts for: its weight, the case that it belongs to, and its group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tsmix._src.files import arrow, columns, labels, names
from tsmix._src.files.table import ReadOptions, Table, naming

_FEWEST_CASES = 20  # fewer values are groups, such as sites


class Weights(NamedTuple):
    values: np.ndarray | None
    are_counts: bool
    note: str


def read_weights(
    tables: Sequence[Table], status: np.ndarray, options: ReadOptions, *, may_count: bool
) -> Weights:
    """Marks in `status` the rows that have no weight. Only if `may_count` is a count looked for."""
    if options.no_weights:
        return Weights(None, False, "")
    for table in tables:
        with naming(table.name):
            found = _find_weights(table, options, table is tables[-1], may_count)
            if found:
                return _weights(table, found, status, options)
    if options.counts:
        raise ValueError("`counts` needs the column of the counts; name it with `weight_column`")
    unused = tables[0].matching(f"w|(.+_)?weights?(_.+)?|{names.COUNT}")
    return Weights(None, False, f"; not weighted by {tables[0].listing(unused)}" if unused else "")


def read_cases(
    tables: Sequence[Table], kept: np.ndarray, true: np.ndarray | None, options: ReadOptions
) -> tuple[np.ndarray | None, str]:
    """Each kept row's case if any two rows share one, and a note of it."""
    if options.case_column == "none":
        return None, ""
    owners = tables[0].owners
    if options.case_column:
        found = [(_as_cases(*_named(tables, "case_column", options, kept)), options.case_column)]
    else:
        found = _likely_cases(tables, names.CASE, kept, true, options)
        found = found or _likely_cases(tables, names.MAYBE_CASE, kept, true, options)
        if not found and owners is not None and owners[kept][0] < owners[kept][-1]:
            numbers = np.unique(owners[kept], return_inverse=True)[1].astype(np.int32)
            count = int(numbers[-1]) + 1
            note = f"; the rows of each sequence or image are one case, of {count:,}"
            return (numbers, note) if count < len(numbers) else (None, "")
    # Of patients and their visits, the patients are independent.
    cases, name = min(found, key=lambda pair: pair[0].max(), default=(None, ""))
    if cases is None or cases.max() + 1 == len(cases):
        return None, ""
    return cases, f"; rows that share their {name!r} are one case, of {cases.max() + 1:,}"


def read_groups(
    tables: Sequence[Table], kept: np.ndarray, options: ReadOptions
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Each kept row's place among the groups' names, which are sorted and as typed."""
    if options.by is None:
        return None, ()
    texts, codes = _named(tables, "by", options, kept)
    used = np.flatnonzero(np.bincount(codes))
    found = dict(zip(texts.take(arrow.from_numpy(used)).to_pylist(), used, strict=True))
    places = np.zeros(len(texts), np.int32)
    places[[found[name] for name in sorted(found)]] = np.arange(len(found))
    return places[codes], tuple(sorted(found))


def as_typed(array: Any) -> tuple[pa.Array, np.ndarray]:
    """The distinct cells as text, and each row's place among them."""
    distinct, codes = arrow.coded(array)
    texts = [arrow.joined_text([distinct]), arrow.text_array([""])]
    texts, merged = arrow.coded(pa.chunked_array(texts))
    return texts, merged[codes]


def refuse_missing(missing: np.ndarray, what: str, table: Table, options: ReadOptions) -> None:
    if missing.any() and not options.drop_missing:
        raise ValueError(
            f"{table.place(missing.argmax())} has {what}; `drop_missing` leaves such rows out "
            f"({missing.sum():,} of {len(missing):,})"
        )


def _find_weights(table: Table, options: ReadOptions, is_last: bool, may_count: bool) -> list[int]:
    """Unless this table `is_last`, another may hold the column that was asked for."""
    name = options.weight_column
    if name:
        is_here = is_last or name in table.names
        found = columns.chosen(table, [name], "weight_column") if is_here else []
    else:
        found = table.matching(names.WEIGHT)
        found += table.matching("(attention_|loss_)?mask") if table.axes else []
        # A row with an id is one example, so a number beside it counts something else.
        if not found and (options.counts or (may_count and not table.matching(names.MAYBE_CASE))):
            found = [c for c in table.matching(names.COUNT) if columns.is_classes(table, c)]
        found = [c for c in found if columns.is_numeric(table, c) and not table.length(c)]
    return columns.only(table, found, "weights", "weight_column")


def _weights(table: Table, column: list[int], status: np.ndarray, options: ReadOptions) -> Weights:
    weights = table.numbers(column).astype(np.float64).ravel()
    name = table.listing(column)
    remedy = "if these are not the rows' weights, give `no_weights`"
    if len(weights) != len(status):
        raise ValueError(f"{name} has {len(weights)} values for {len(status)} rows; {remedy}")
    missing = (np.isnan(weights) | np.isin(weights, options.missing_value)) & (status >= 0)
    bad = ((weights < 0) | (weights > 1e30)) & ~missing & (status >= 0)
    if bad.any():
        raise ValueError(f"{table.place(bad.argmax())} has a negative or infinite {name}; {remedy}")
    refuse_missing(missing, f"no {name}; {remedy}", table, options)
    status[weights == 0] = labels.IGNORED
    status[missing] = labels.MISSING
    broken = (weights != weights.round()) & (status >= 0)
    if options.counts and broken.any():
        row = table.place(broken.argmax())
        raise ValueError(f"`counts` needs whole numbers, which {row} lacks")
    if options.counts or (table.matching(names.COUNT, column) and not broken.any()):
        return Weights(weights, True, f"; each row stands for as many as {name} counts")
    return Weights(weights, False, f"; rows weighted by {name}")


def _named(
    tables: Sequence[Table], option: str, options: ReadOptions, kept: np.ndarray
) -> tuple[pa.Array, np.ndarray]:
    """The kept cells of the column that an option names, from the first table that has it."""
    name = getattr(options, option)
    table = next((x for x in tables if name in x.names), tables[0])
    (column,) = columns.only(table, columns.chosen(table, [name], option), "one meant", option)
    if table.length(column):
        raise ValueError(f"`{option}` names {name!r}, which holds lists; name single values")
    texts, codes = as_typed(table.column(column))
    if len(codes) != len(kept):
        raise ValueError(f"`{option}` names {len(codes)} values for {len(kept)} rows")
    return texts, codes[kept]


def _as_cases(texts: pa.Array, codes: np.ndarray) -> np.ndarray:
    """Numbered from 0. A row without an id is a case of its own."""
    is_gap = arrow.places(texts, arrow.text_array(["", "NA", "nan", "NaN", "null", "None"])) >= 0
    codes = np.where(is_gap[codes], len(texts) + np.arange(len(codes)), codes)
    return (np.cumsum(np.bincount(codes) > 0, dtype=np.int32) - 1)[codes]


def _likely_cases(
    tables: Sequence[Table], pattern: str, kept: np.ndarray, true: Any, options: ReadOptions
) -> list[tuple[np.ndarray, str]]:
    found = []
    for table, column in ((x, column) for x in tables for column in x.matching(pattern)):
        name = table.names[column]
        if name == options.by or not _holds_repeated_ids(table, column, len(kept)):
            continue
        texts, codes = as_typed(table.column(column))
        cases = _as_cases(texts, codes[kept])
        count = int(cases.max()) + 1
        if count <= 2 or count == len(cases) or _spell_classes(cases, true):
            continue
        if tables[0].owners is not None and count >= len(np.unique(tables[0].owners[kept])):
            continue  # they only name the sequences or the images, or their parts
        if pattern == names.CASE and count < _FEWEST_CASES:
            raise ValueError(
                f"{name!r} has only {count} values; if the rows of each are one case, give "
                f"`case_column={name}`, and if they are independent, `case_column=none`"
            )
        # Under another name, values that have more rows each than they are many are groups.
        if pattern == names.CASE or count >= max(_FEWEST_CASES, len(cases) / count):
            found.append((cases, name))
    return found


def _holds_repeated_ids(table: Table, column: int, num_rows: int) -> bool:
    name, head = table.names[column], table.head[column]
    is_words = not any(map(str.isdigit, str(head)))  # as a school subject is
    if names.matches(names.NOT_CASE, name) or (is_words and names.matches(names.TOPIC, name)):
        return False
    if table.length(column) or not columns.is_classes(table, column):
        return False
    if len(table.column(column)) != num_rows:
        return False
    # In so many rows, any repeats that could matter show.
    is_drawn = np.random.default_rng(0).random(num_rows, np.float32) < 2**18 / num_rows
    some = table.column(column).filter(arrow.from_numpy(is_drawn))
    return len(arrow.coded(some)[0]) < len(some)


def _spell_classes(cases: np.ndarray, true: np.ndarray | None) -> bool:
    """Whether each value is another name for one label."""
    if true is None or true.ndim > 1:
        return False
    of_case = np.zeros(cases.max() + 1, true.dtype)
    cases, true = cases[true >= 0], true[true >= 0]  # a new row may lack its label
    of_case[cases] = true
    are_as_many = np.count_nonzero(np.bincount(true)) == len(of_case)
    return bool(are_as_many and (of_case[cases] == true).all())
