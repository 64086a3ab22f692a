"""From a file to checked predictions: its format, then what each of its columns means."""

import contextlib
import dataclasses
import gzip
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tsmix._src.core.lookalikes import require_aligned
from tsmix._src.core.predictions import Predictions
from tsmix._src.files import (
    arrow,
    cells,
    columns,
    guards,
    labels,
    names,
    observations,
    pairing,
    several,
)
from tsmix._src.files.numpy_format import ArrayTable
from tsmix._src.files.scores import (
    Known,
    Scores,
    find_absent,
    find_ranks,
    read_scores,
    with_letters,
)
from tsmix._src.files.table import ReadOptions, Table, damaged, naming, require_limit, require_size

Progress = Callable[[float], Any] | None
STANDARD_STREAM = "-"
KINDS = {
    "logits": "logits",
    "probs": "probabilities",
    "log_probs": "log-probabilities",
    "percent": "percentages",
}
_CLASHES = [("multilabel", "votes"), ("no_weights", "weight_column"), ("no_weights", "counts")]


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """How a file was read."""

    name: str
    reading: str
    kept: np.ndarray  # for each of the file's rows
    dropped_missing: int
    dropped_ignored: int
    clipped: int
    ids: Sequence[Any] = ()  # Arrow columns, with all of the file's rows
    rewritten: str = ""  # the columns that `rewrite_predictions` changed
    added: tuple[str, ...] = ()  # and those that it added
    feature_columns: tuple[str, ...] = ()  # as they were asked for
    group_column: str | None = None
    member_files: tuple[str, ...] = ()


def read_predictions(
    path: str | os.PathLike[str], *, on_progress: Progress = None, **options: Any
) -> Predictions:
    r"""Reads a file of predictions as the `tsmix` command does.

    Args:
      path: An .npz, .npy, CSV, TSV, JSON or Parquet file, gzipped or not, or a folder of Parquet
        parts. `"-"` is standard input.
      on_progress: Is called with the share of a text file that has been read.
      **options: The command's reading flags, as in `kind="probs"`, `label_columns=["truth"]` or
        `by="site"`. Three more refuse a file: `require_labels` if it has no labels,
        `require_classes` if it has top-label rows, and `require_support` if a row gives its true
        class probability 0.

    Returns:
      The rows that can be used, as NumPy arrays. `labels` is None if the file has none. Top-label
      rows have the kind `"confidences"`. `source.reading` says how the file was read, and
      `source.kept` which of its rows are there.

    Raises:
      ValueError: If the file is bad or ambiguous. The message names the row and the remedy.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "predictions.csv")
      >>> _ = path.write_text("prob_cat,prob_dog,label\n0.9,0.1,cat\n0.6,0.4,dog\n")
      >>> rows = tsmix.read_predictions(path)
      >>> rows.kind, rows.classes, float(tsmix.accuracy(rows))
      ('probs', ('cat', 'dog'), 0.5)
    """
    checked = read_options(**options)
    with open_table(path, checked, on_progress) as table:
        table.is_disposable = True
        predictions, _ = read(table, checked, Known())
    del table
    pa.default_memory_pool().release_unused()  # NumPy cannot reuse what Arrow keeps
    return predictions


def load_predictions(path: str | os.PathLike[str], **options: Any) -> dict[str, np.ndarray]:
    r"""Reads a file as `read_predictions` does, into a dict of NumPy arrays.

    Args:
      path: An .npz, .npy, CSV, TSV, JSON or Parquet file, gzipped or not.
      **options: The command's reading flags, as in `kind="probs"`. With `multilabel=True`, each
        column is its own yes-or-no forecast. `by` names a column of groups. `positive_class` names
        the class of a lone score, where the file does not.

    Returns:
      `logits` (float32 `[N, K]`, with `-inf` for probability 0), `classes` (text `[K]`) and
      `weights` (`[N]`; ones if the file has none). If the file has them, `labels` (`[N]`, or
      `[N, K]` if soft), `cases` (integers `[N]`), `offered` (`[N, K]`) and `ids`. With
      `feature_columns` there are `features`, and with `by` there are `groups`. Groups and ids are
      arrays of `str` objects `[N]`. With `multilabel`, `logits` are log-odds `[N, L]`, `labels` are
      0 or 1 `[N, L]`, and `label_names` is `[L]`.

    Raises:
      ValueError: If the file is bad, ambiguous, or has only each row's top label.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "predictions.csv")
      >>> _ = path.write_text("logit_cat,logit_dog,label,site\n2,0,cat,a\n0,1,dog,b\n")
      >>> rows = tsmix.load_predictions(path, by="site")
      >>> rows["classes"].tolist(), rows["labels"].tolist(), rows["groups"].tolist()
      (['cat', 'dog'], [0, 1], ['a', 'b'])
    """
    data = read_predictions(path, require_classes=True, **options)
    logits = data.logits()
    found = {
        "logits": logits if data.multilabel else logits - logits.max(axis=1, keepdims=True),
        "labels": data.labels,
        "weights": np.ones(len(logits)) if data.weights is None else data.weights,
        "classes": np.array(data.class_names),
        "label_names": np.array(data.class_names) if data.multilabel else None,
        "cases": data.cases,
        "features": data.features,
        "offered": data.offered,
    }
    if data.groups is not None:
        found["groups"] = np.array(data.group_names, object)[data.groups]
    ids = data.source.ids
    if ids:
        texts, codes = observations.as_typed(ids[0] if len(ids) == 1 else pairing.as_text(ids))
        found["ids"] = np.array(texts.to_pylist(), object)[codes[data.source.kept]]
    return {key: array for key, array in found.items() if array is not None}


def read_options(**given: Any) -> ReadOptions:
    for name in (field.name for field in dataclasses.fields(ReadOptions) if field.default == ()):
        value = given.get(name)
        given[name] = [] if value is None else [value] if np.isscalar(value) else list(value)
    if len(given["classes"]) == 1:
        given["classes"] = str(given["classes"][0]).split(",")
    for name in ("classes", "ignore_label"):  # spelled as the file's labels will be
        given[name] = list(map(cells.label_text, given[name]))
    options = ReadOptions(**given)
    if options.kind not in (None, *KINDS):
        raise ValueError(f"`kind` must be one of {', '.join(KINDS)}, not {options.kind!r}")
    if not 0 <= (options.clip or 0) < 0.5:
        raise ValueError(f"`clip` must be a probability below a half, not {options.clip!r}")
    for first, second in _CLASHES:
        if getattr(options, first) and getattr(options, second):
            raise ValueError(f"give `{first}` or `{second}`, not both")
    if isinstance(options.class_axis, str) and options.class_axis != "none":
        raise ValueError(f"`class_axis` must be an integer or none, not {options.class_axis!r}")
    return options


@contextlib.contextmanager
def open_table(path: Any, options: ReadOptions, progress: Progress = None) -> Iterator[Table]:
    name = "standard input" if path == STANDARD_STREAM else os.fspath(path)
    with contextlib.ExitStack() as stack:
        with naming(name):
            table = _by_content(_seekable(path, stack), Path(path).name, options, progress, stack)
        table.name = name
        yield table


def read(
    table: Table, options: ReadOptions, known: Known, *, only_scores: bool = False
) -> tuple[Predictions, Scores]:
    """A calibrator's `known` classes help to find the columns."""
    with contextlib.ExitStack() as stack, naming(table.name):
        tables = [table]
        if options.labels and not only_scores:
            tables.append(stack.enter_context(open_table(options.labels, options)))
        tables = several.as_rows(tables, options, known, needs_labels=not only_scores)
        table = tables[0]
        table.claim(table.matching(names.DECIDED))
        features = table.claim(columns.chosen(table, options.feature_columns, "feature_columns"))
        if not (options.label_columns or options.labels or options.multilabel):
            pairs = columns.find_outcomes(table)
            chosen = options.score_columns or list(pairs)
            options = dataclasses.replace(
                options, score_columns=chosen, label_columns=[*pairs.values()]
            )
        ranked = find_ranks(table, options)
        written = None
        try:
            with naming(tables[-1].name):
                written = _find_labels(tables[-1], table, options)
        except ValueError:
            if not only_scores:  # labels that are not wanted only tell which columns are no scores
                raise
        seen = written.seen if written else []
        are_placed = bool(written and not written.categories)
        lone = _event(options) or known.lone
        known = known._replace(classes=known.classes or seen, lone=lone, are_placed=are_placed)
        scores = read_scores(table, options, ranked, known)
        if scores.is_top_label and options.require_classes:
            raise ValueError(
                "its top-label rows give the accuracy and the ECE, but this needs every class's "
                "logit or probability; save those from the model"
            )
        if are_placed and all(map(str.isdigit, scores.classes)):
            scores = scores._replace(classes=seen or scores.classes)  # the labels' names
        scores = with_letters(scores, seen)
        if only_scores:
            written, options = None, dataclasses.replace(options, no_weights=True)
        data = _rows(tables, scores, written, options, known)
        if features:
            data = dataclasses.replace(data, features=_features(table, features, data.source.kept))
        return _with_keys(data, tables, options), scores


def _seekable(path: Any, stack: contextlib.ExitStack) -> IO[bytes]:
    def temporary() -> IO[bytes]:
        """With a name, by which Arrow opens it."""
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return stack.enter_context(Path(folder, "copy").open("w+b"))

    def copy(stream: Any, packed: IO[bytes] | None = None) -> IO[bytes]:
        plain = temporary()
        while plain.write(stream.read(2**22)):
            require_size((packed or plain).tell(), plain.tell())
        plain.seek(0)
        return plain

    if path == STANDARD_STREAM and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("nothing is piped in")
    if path != STANDARD_STREAM and Path(path).is_dir():
        from tsmix._src.files.parquet_format import merge_parts

        file = temporary()
        merge_parts(Path(path), file)
        file.seek(0)
        return file
    file = copy(sys.stdin.buffer) if path == STANDARD_STREAM else Path(path).open("rb")  # noqa: SIM115
    stack.enter_context(file)
    if not file.seekable():
        file = copy(file)
    if file.read(2) == b"\x1f\x8b":
        file.seek(0)
        with damaged("its gzip stream", ValueError):
            file = copy(gzip.GzipFile(fileobj=file), file)
    require_limit(file.seek(0, 2), "bytes")
    file.seek(0)
    return file


def _by_content(
    file: IO[bytes],
    name: str,
    options: ReadOptions,
    progress: Progress,
    stack: contextlib.ExitStack,
) -> Table:
    start = file.read(16)
    file.seek(0)
    if re.match(rb"\x80[\x02-\x05]|\((dp|lp)0\n|cnumpy\.", start):
        raise ValueError("it is a pickle, which could run code; save the arrays with numpy.savez")
    if re.match(rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b", start):
        raise ValueError("only plain gzip is read; unpack it first")
    if re.match(rb"PK\x03\x04|PK\x05\x06|\x93NUMPY", start):
        return ArrayTable(file, name.split(".")[0] if start[0] == 0x93 else None)
    # The other formats' libraries are slow to load.
    if start.startswith(b"PAR1"):
        from tsmix._src.files.parquet_format import ParquetTable

        return ParquetTable(stack.enter_context(arrow.reopened(file)))
    from tsmix._src.files.text_formats import open_text

    return open_text(file, options, progress)


def _find_labels(table: Table, of_scores: Table, options: ReadOptions) -> labels.Written | None:
    """With a note of how they were joined to the scores."""
    is_apart = table is not of_scores
    may_pair = options.multilabel and not options.label_columns
    found = columns.find_label_flags(table, of_scores) if may_pair else []
    found = table.claim(found or columns.find_labels(table, options, alone=is_apart))
    joined = pairing.join(table, of_scores, options) if is_apart else ""
    return labels.as_written(table, found, options)._replace(joined=joined) if found else None


def _labels(written: labels.Written, scores: Scores, options: ReadOptions) -> labels.Read:
    table = written.table
    num_rows, size = len(scores.matrix) // scores.table.num_members, scores.matrix.shape[1]
    count = len(table.column(written.columns[0]))
    if count != num_rows:
        remedy = "; for an ensemble's members, give `member_axis`" if count == size else ""
        raise ValueError(f"it has {count} labels for {num_rows} rows{remedy}")
    if scores.is_top_label:
        true, status, form = labels.read_outcomes(written.categories, scores.predicted, options)
    else:
        is_ragged = not (written.categories or options.multilabel) and scores.may_lack_options
        true, status, form = labels.read_labels(
            written, scores.classes, scores.size, options, is_ragged=is_ragged
        )
    if options.some_labels and (status == labels.MISSING).any():
        true = true.copy()
        true[status == labels.MISSING] = -1 if true.ndim == 1 else 0
        status = np.where(status == labels.MISSING, 0, status)
    observations.refuse_missing(status == labels.MISSING, "no label", table, options)
    axes = scores.table.axes
    if axes and true.shape == (len(scores.matrix),):
        require_aligned(scores.matrix.reshape(*axes, size), true.reshape(axes))
    return (
        true,
        status.copy(),
        f"; labels from {table.listing(written.columns)}, {form}{written.joined}",
    )


def _rows(
    tables: list[Table],
    scores: Scores,
    written: labels.Written | None,
    options: ReadOptions,
    known: Known,
) -> Predictions:
    """Those that can be used, checked."""
    table, num_members = tables[0], tables[0].num_members
    true, status, note = None, np.zeros(len(scores.matrix) // num_members, np.int32), ""
    if written:
        with naming(written.table.name):
            true, status, note = _labels(written, scores, options)
    may_count = true is not None and (true.ndim == 1 or options.multilabel)
    weights = observations.read_weights(tables, status, options, may_count=may_count)
    gaps = np.isnan(scores.matrix).reshape(len(status), -1)
    absent = None if options.multilabel else find_absent(scores, gaps, true, known)
    missing = (gaps if absent is None else gaps & ~absent).any(axis=1)
    ignored = status == labels.IGNORED
    what = "a missing or NaN prediction"
    if (~gaps[missing]).sum(axis=1).max(initial=0) > 1 and not options.multilabel:
        what += "; an option that a row lacks, and that is not its label, has the logit -inf"
    observations.refuse_missing(missing & ~ignored, what, table, options)
    kept = (status >= 0) & ~missing
    if not kept.any():
        raise ValueError("no row is left once missing and ignored ones are dropped")
    rows = slice(None) if kept.all() else kept

    def place(row: Any) -> str:
        return table.place(np.flatnonzero(kept)[row])

    offered = None if absent is None else ~absent[rows]
    each = rows if kept.all() else kept.repeat(num_members)
    matrix, kind, clipped = guards.checked(
        scores, each, offered, options, lambda row: place(row // num_members)
    )
    members = matrix.reshape(-1, num_members, matrix.shape[1]) if num_members > 1 else None
    if members is not None:
        matrix = several.mean_of(members, kind, options.multilabel)
    reading = _described(scores, offered, options) + note + weights.note
    dropped = int((~kept & ~ignored).sum()), int(ignored.sum())
    data = Predictions(
        matrix,
        None if true is None else true[rows],
        weights=None if weights.values is None else weights.values[rows],
        members=members,
        offered=offered,
        kind=kind,
        multilabel=options.multilabel,
        counts=weights.are_counts,
        classes=_classes(scores, options),
        positive_class=_positive_class(scores, options),
        source=Source(table.name, reading, kept, *dropped, clipped),
    )
    if scores.is_top_label:
        return dataclasses.replace(data, scores=matrix[:, 1].copy(), kind="confidences")
    if options.require_support and written:
        guards.require_support(data, place)
    if not options.multilabel:
        guards.require_likely(data, scores, options)
    return data


def _features(table: Table, chosen: list[int], kept: np.ndarray) -> np.ndarray:
    parts = [table.numbers([column]).astype(np.float32, copy=False) for column in chosen]
    if any(len(part) != len(kept) for part in parts):
        raise ValueError(f"`feature_columns` must hold numbers for each of the {len(kept):,} rows")
    features = np.hstack(parts)
    is_bad = ~np.isfinite(features).all(axis=1) & kept
    if is_bad.any():
        raise ValueError(f"{table.place(is_bad.argmax())} lacks a feature; fill it in")
    return features if kept.all() else features[kept]


def _with_keys(data: Predictions, tables: list[Table], options: ReadOptions) -> Predictions:
    """With the rows' cases, groups and ids."""
    kept = data.source.kept
    groups, group_names = observations.read_groups(tables, kept, options)
    cases, note = observations.read_cases(tables, kept, data.labels, options)
    ids = pairing.find_ids(tables[0], len(kept))
    source = dataclasses.replace(data.source, reading=data.source.reading + note, ids=ids)
    source = dataclasses.replace(
        source, feature_columns=tuple(options.feature_columns), group_column=options.by
    )
    return dataclasses.replace(
        data, cases=cases, groups=groups, group_names=group_names, source=source
    )


def _described(scores: Scores, offered: np.ndarray | None, options: ReadOptions) -> str:
    what = f"{scores.size:,} {'yes-or-no labels' if options.multilabel else 'classes'}"
    if scores.is_top_label:
        what = "the predicted class"
    elif scores.is_lone:
        first, second = scores.classes or ["0", "1"]
        what = f"class {second if scores.order is None else first} of 2"
    elif offered is not None:
        fewer = np.sum(~offered.all(axis=1))
        what = f"up to {scores.size:,} options, with fewer in {fewer:,} of the rows,"
    if scores.table.num_members > 1:
        what += f", as the mean of {scores.table.num_members:,} members,"
    why = "by their values"
    if scores.is_said:
        why = "as asked" if options.kind else "by name"
    return f"{KINDS[scores.written]} of {what} from {scores.name} ({why})"


def _classes(scores: Scores, options: ReadOptions) -> tuple[str, ...] | None:
    """None where they are only numbered from 0."""
    if scores.classes and scores.classes != list(map(str, range(scores.size))):
        return tuple(scores.classes)
    is_from_1 = options.first_label and not scores.is_top_label
    return tuple(map(str, range(1, scores.size + 1))) if is_from_1 else None


def _positive_class(scores: Scores, options: ReadOptions) -> int | None:
    """The class that `positive_class` names, or else a lone score's if that has a name."""
    event = _event(options)
    if not event:
        return 1 if scores.is_lone and (scores.classes or scores.table.axes) else None
    if scores.is_top_label or options.multilabel:
        raise ValueError("`positive_class` is not for top-label rows, nor for `multilabel`")
    classes = labels.spelled(event, scores.classes, scores.size, options)
    (index,) = labels.match(event, classes)
    if index < 0:
        known = " or ".join(map(cells.shown, classes[:2]))
        known += " or the like" if scores.size > 2 else ""
        raise ValueError(f"`positive_class` is {cells.shown(event[0])}, not {known}; see `classes`")
    return index


def _event(options: ReadOptions) -> list[str]:
    return [] if options.positive_class is None else [cells.label_text(options.positive_class)]
