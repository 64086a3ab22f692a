"""Writes a file again with calibrated scores, and with the columns that follow from them."""

import contextlib
import dataclasses
import functools
import gzip
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from tsmix._src.calibrators.calibrator import Calibrator, apply_calibrator
from tsmix._src.calibrators.deciding import decide_calibrated
from tsmix._src.calibrators.terms.inputs import Inputs
from tsmix._src.core.numpy_arrays import NUMPY, row_blocks
from tsmix._src.core.predictions import Predictions, two_classes
from tsmix._src.core.storage import replacing
from tsmix._src.decisions.rules import ABSENT
from tsmix._src.files import cells, columns, guards, labels, names, reading
from tsmix._src.files.pairing import join_predictions
from tsmix._src.files.scores import Known, Scores, sample
from tsmix._src.files.table import Added, Choices, ReadOptions, Table, naming

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".npz", ".npy")


def rewrite_predictions(
    calibrator: Calibrator,
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    members: Sequence[str | os.PathLike[str]] = (),
    on_progress: reading.Progress = None,
    **options: Any,
) -> tuple[Predictions, Predictions]:
    r"""Writes a file of predictions again, calibrated, as `tsmix apply` does.

    The scores keep their kind and their places. Predicted classes, confidences, ranks and marks of
    a right answer that followed from them are brought up to date. Every other cell is kept. Labels
    are not needed. Each of the calibrator's rules adds a column: `tsmix_set`, `tsmix_answer` or
    `tsmix_action`.

    Args:
      calibrator: From `fit_calibrator` or `load_calibrator`. Its classes are matched by name.
      path: The file, as for `read_predictions`.
      out: Gets the same format, gzipped if its name ends in `.gz`. `"-"` is standard output.
      members: The files of the other models, for a calibrator of several.
      on_progress: Is called with the share of a text file that has been read.
      **options: As for `read_predictions`.

    Returns:
      The predictions before and after. They have labels only if every row has a good one.
      `source.rewritten` names the columns that were changed, and `source.added` the new ones.

    Raises:
      ValueError: If the file is bad, its classes are not the calibrator's, or `out` is the file
        itself. A failed write keeps the old `out`.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path, out = (pathlib.Path(tempfile.mkdtemp(), name) for name in ("in.csv", "out.csv"))
      >>> _ = path.write_text("id,prob\n007,0.9\n")
      >>> rows, labels = tsmix.Probabilities([[0.1, 0.9]] * 4), [1, 1, 1, 0]
      >>> calibrator = tsmix.fit_calibrator(rows, labels, method="temperature")
      >>> before, after = tsmix.rewrite_predictions(calibrator, path, out)
      >>> out.read_text().split()[1][:8], after.source.rewritten
      ('007,0.75', "'prob'")
    """
    if Path(out).is_file() and any(
        Path(x).exists() and Path(out).samefile(x) for x in (path, *members)
    ):
        raise ValueError(f"`out` {out} is also an input; choose another name")
    alone = dataclasses.replace(calibrator, inputs=None)
    of_members = options | {"by": None, "feature_columns": None}
    others = [read_new_predictions(alone, other, **of_members) for other in members]
    if Path(path).resolve() in Path(out).resolve().parents:
        raise ValueError(f"`out` {out} would become a part of the input; choose another folder")
    calibrator, checked = _for_reading(calibrator, reading.read_options(**options))
    with reading.open_table(path, checked, on_progress) as table:
        suffix = Path(os.fspath(out).lower().removesuffix(".gz")).suffix
        if suffix in _SUFFIXES and suffix not in table.suffixes:
            raise ValueError(f"`out` {out}: the output is {table.format}, as the input is")
        _require_raw(table)
        before, scores = _read(table, checked, calibrator)
        table = scores.table
        with naming(table.name):
            if not before.source.kept.all() and (table.num_members > 1 or not table.may_drop):
                place = table.place(before.source.kept.argmin())
                raise ValueError(f"{place} has no scores, and cannot be left out alone; mend it")
            before = _with_sure_classes(calibrator, before, scores)
            if others and not (calibrator.inputs and calibrator.inputs.num_members):
                raise ValueError("the calibrator was fitted to one model; give one file")
            joined = join_predictions([before, *others]) if others else before
            after = apply_calibrator(calibrator, joined)
            changes = _Changes(table, scores, before, after, checked).cells
            added = _decisions(calibrator, after, table)
            with _writing(out) as file:
                table.rewrite(file, changes, added, before.source.kept)
    rewritten = table.listing(sorted(changes), 6)
    source = dataclasses.replace(before.source, rewritten=rewritten, added=tuple(added))
    return before, dataclasses.replace(after, source=source)


def read_new_predictions(
    calibrator: Calibrator,
    path: str | os.PathLike[str],
    *,
    on_progress: reading.Progress = None,
    **options: Any,
) -> Predictions:
    r"""Reads new rows for a calibrator, as `tsmix monitor` does. Any of them may lack a label.

    Args:
      calibrator: Its classes, its positive class and its clip say how to read the scores.
      path, on_progress: As for `read_predictions`.
      **options: Likewise.

    Returns:
      The rows, for `monitor`, `adapt`, `decide` or `apply_calibrator`. A row without a label has
      -1, or a soft label of zeros.

    Raises:
      ValueError: If the file is bad, or its classes are not the calibrator's.

    Example:
      >>> import pathlib, tempfile, tsmix
      >>> path = pathlib.Path(tempfile.mkdtemp(), "new.csv")
      >>> _ = path.write_text("prob,label\n0.9,1\n0.2,\n")
      >>> calibrator = tsmix.fit_calibrator([[4.0, 0.0]] * 4, [0, 0, 0, 1])
      >>> tsmix.read_new_predictions(calibrator, path).labels.tolist()
      [1, -1]
    """
    given = reading.read_options(**options)
    calibrator, checked = _for_reading(calibrator, given)
    checked = dataclasses.replace(checked, case_column=given.case_column, some_labels=True)
    with reading.open_table(path, checked, on_progress) as table:
        _require_raw(table)
        table.is_disposable = True
        rows, scores = reading.read(table, checked, _known(calibrator))
        with naming(table.name):
            return _with_sure_classes(calibrator, rows, scores)


def _require_raw(table: Table) -> None:
    if table.matching(names.DECIDED):
        raise ValueError(f"{table.name} has been calibrated already; give the model's own file")


def _known(calibrator: Calibrator) -> Known:
    classes, event = calibrator.classes or (), calibrator.positive_class
    lone = [classes[event]] if classes and event is not None else []
    members = calibrator.inputs.num_members if calibrator.inputs else 0
    has_event = event is not None or members > 0
    shape = calibrator.num_classes, ABSENT in calibrator.params, has_event, members
    return Known(classes, lone, False, *shape)


def _for_reading(calibrator: Calibrator, options: ReadOptions) -> tuple[Calibrator, ReadOptions]:
    """Hands a stored clip to the reader, which clipped the rows that it was fitted to."""
    if options.multilabel and not calibrator.multilabel:
        raise ValueError("the calibrator was fitted without `multilabel`")
    params = dict(calibrator.params)
    clip = max(options.clip or 0, float(str(params.pop("clip", 0)))) or None
    inputs = calibrator.inputs or Inputs()
    if options.feature_columns and not inputs.num_features:
        raise ValueError("the calibrator was fitted without `feature_columns`; leave them out")
    options = dataclasses.replace(
        options,
        feature_columns=options.feature_columns or inputs.feature_columns,
        by=options.by or inputs.group_column,
        clip=clip,
        require_classes=True,
        multilabel=calibrator.multilabel,
        case_column=options.case_column or "none",
    )
    if (inputs.num_features and not options.feature_columns) or (inputs.groups and not options.by):
        flag = "`by`" if inputs.groups and not options.by else "`feature_columns`"
        raise ValueError(f"the calibrator was fitted with more than logits; name those with {flag}")
    return dataclasses.replace(calibrator, params=params), options


def _read(table: Table, options: ReadOptions, calibrator: Calibrator) -> tuple[Predictions, Scores]:
    """Labels and weights are a bonus: they are used only if every row has good ones."""
    known = _known(calibrator)
    strict = dataclasses.replace(options, drop_missing=False, ignore_label=())
    try:
        data, scores = reading.read(table, strict, known)
        if data.source.kept.all():
            return data, scores
    except ValueError as error:
        if isinstance(error.__cause__, guards.WrongOrderError):
            raise
        if options.labels is not None and not (options.drop_missing or options.ignore_label):
            raise
    return reading.read(table, options, known, only_scores=True)


def _with_sure_classes(calibrator: Calibrator, data: Predictions, scores: Scores) -> Predictions:
    """Columns without names go by position, which for a lone score may be a guess."""
    classes = calibrator.classes or ()
    size = calibrator.num_classes or data.num_classes
    if data.num_classes != size:
        raise ValueError(f"it has {data.num_classes} classes, where {size} are expected")
    if sorted(classes) == sorted(data.class_names):  # numbers may be in any order too
        return dataclasses.replace(data, classes=data.class_names)
    if not scores.is_lone or not any(map(np.ndim, calibrator.params.values())):
        return data
    if classes and not data.classes:
        first, second = map(cells.shown, classes)
        raise ValueError(f"{scores.name} may be for {first} or {second}; give `positive_class`")
    is_yes_or_no = data.classes in names.NO_AND_YES  # which is class 1 in any calibrator
    return dataclasses.replace(data, classes=None) if is_yes_or_no and not classes else data


def _decisions(calibrator: Calibrator, calibrated: Predictions, table: Table) -> Added:
    if calibrator.rules is None:
        return {}
    if table.format == ".npy" or not table.has_header:
        raise ValueError("the decisions need named columns; add a header, or save an .npy as .npz")
    found, added = decide_calibrated(calibrator, calibrated), {}
    classes = calibrated.classes or calibrator.classes or calibrated.class_names
    if found.sets is not None:
        added["tsmix_set"] = Choices(found.sets, classes)
    if found.answered is not None:
        added["tsmix_answer"] = Choices(np.where(found.answered, found.predicted, -1), classes)
    if calibrator.rules.actions is not None:
        added["tsmix_action"] = Choices(found.action, calibrator.rules.actions)
    return added


class _Changes:
    """The new cells. A column follows from the scores if its name and its old values say so."""

    def __init__(
        self, table: Table, scores: Scores, old: Predictions, new: Predictions, options: ReadOptions
    ) -> None:
        self.cells: dict[int, np.ndarray] = {}
        self._table, self._scores, self._options = table, scores, options
        self._old, self._new, self._kept = old, new, old.source.kept
        self._some = sample(old.scores, 2**18)
        self._old_values = functools.cache(functools.partial(_as_kind, old.take(self._some)))
        self._new_values = functools.cache(functools.partial(_as_kind, new))
        self._put_scores()
        free = sorted({*table.free} - {*table.matching(names.AS_IT_WAS)})
        for run in columns.runs(table, free):
            with contextlib.suppress(ValueError):  # so it holds something else
                self._put_if_scores(run)
            with contextlib.suppress(ValueError):
                self._put_if_classes(run)
        for column in table.matching(names.CORRECT, free):
            with contextlib.suppress(ValueError):
                self._put_if_correct(column)

    def _put(self, run: list[int], matrix: np.ndarray) -> None:
        if self._table.length(run[0]):
            self.cells[run[0]] = matrix
        else:
            self.cells.update(zip(run, matrix.T, strict=True))

    def _put_scores(self) -> None:
        scores = self._scores
        is_log_odds = scores.is_lone and scores.written == "logits"
        values = self._new_values("log_odds" if is_log_odds else scores.written)
        if scores.is_lone:
            values = values[:, 1:] if scores.order is None else values[:, :1]
        elif scores.ranked and scores.order is not None:
            order = scores.order[self._kept]
            old, values = (np.take_along_axis(x, order, 1) for x in (self._old.scores, values))
            falls = (old[:, 1:] <= old[:, :-1]).all()
            if falls or (old[:, 1:] >= old[:, :-1]).all():
                moves = np.argsort(-values if falls else values, axis=1, kind="stable")
                values = np.take_along_axis(values, moves, 1)
                if (moves != np.arange(scores.size)).any():
                    self._put_ranked_classes(scores.ranked.classes, moves)
        values, count = values[:, : scores.width], self._table.num_members
        self._put(scores.columns, values if count == 1 else values.repeat(count, axis=0))

    def _put_ranked_classes(self, run: list[int], moves: np.ndarray) -> None:
        """With whatever else a list of objects says of each class, such as its id."""
        table = self._table
        beside = [[c] for c in table.free if table.paths[c][0] == table.paths[run[0]][0]]
        for each in [run, *beside]:
            found = table.categories(each, str)
            codes = np.take_along_axis(found.codes[self._kept], moves, 1)
            self._put(each, np.array(found.texts, object)[codes])

    def _put_if_scores(self, run: list[int]) -> None:
        """Confidences, the largest few scores, or the scores as another kind of value."""
        table, size = self._table, self._old.num_classes
        if not (table.matching(names.OF_SCORES, run) and columns.is_numeric(table, run[0])):
            return
        found = table.numbers(run, ragged=self._old.offered is not None)
        if len(found) != len(self._kept) or found.shape[1] > size:
            return
        found = found[self._kept][self._some]
        titles = [table.names[column] for column in run]
        pattern = names.SCORES.get(names.kind(*titles) or "unsaid", "")
        named = [cells.label_text(names.class_of(pattern, title) or "") for title in titles]
        places = labels.match(named, self._old.class_names)
        choices = [(False, places)] if min(places) >= 0 and len(places) == found.shape[1] else []
        if found.shape[1] == self._scores.width > 1:
            choices.append((False, list(range(found.shape[1]))))
        elif found.shape[1] == size or (size == 2 and not any(named)):
            choices.append((False, list(range(size - found.shape[1], size))))
        if not self._old.multilabel:
            choices.append((True, list(range(found.shape[1]))))
        kinds = [*reading.KINDS, "log_odds"] if size == 2 else reading.KINDS
        for (is_sorted, places), kind in itertools.product(choices, reversed(kinds)):
            old = self._old_values(kind, is_sorted)[:, places]
            errors = np.where(np.isnan(found) & np.isnan(old), 0, abs(found - old))
            errors /= 100 if kind == "percent" else 1
            if errors.mean() < 0.006 and errors.max() < 0.05:  # as rounding to two places leaves
                return self._put(run, self._new_values(kind, is_sorted)[:, places])

    def _put_if_classes(self, run: list[int]) -> None:
        """The predicted class, the first few by rank, or one of several labels' yes or no."""
        table, name = self._table, self._table.names[run[0]]
        is_ranking = (table.length(run[0]) or len(run)) > 1
        is_said = names.matches(names.RANKED if is_ranking else names.OF_CLASSES, name)
        is_said = is_said or name == self._options.predicted_column
        if not (is_said and columns.is_classes(table, run[0])):
            return
        if not self._old.multilabel:
            self._put_ranks(run, self._old.scores, self._new.scores, self._scores.classes)
            return
        for column in run:
            label = names.class_of(names.PREDICTED, table.names[column]) or ""
            (index,) = labels.match([label], self._old.class_names)
            if index >= 0:
                old, new = (two_classes(x.logits()[:, index]) for x in (self._old, self._new))
                self._put_ranks([column], old, new, [])

    def _put_if_correct(self, column: int) -> None:
        """A yes where the predicted class is the label."""
        true = self._old.labels
        if true is not None and true.ndim == 1:
            old, new = (x.scores.argmax(axis=1) == true for x in (self._old, self._new))
            self._put_ranks([column], two_classes(old - 0.5), two_classes(new - 0.5), [])

    def _put_ranks(
        self, run: list[int], old: np.ndarray, new: np.ndarray, classes: list[str]
    ) -> None:
        """If the `run` lists the first classes by the `old` scores, it gets those by the `new`."""
        found, options = self._table.categories(run, str), self._options
        width, size = self._table.length(run[0]) or len(run), old.shape[1]
        if found.codes.shape != (len(self._kept), width) or width > size:
            return
        codes = found.codes[self._kept]
        texts = list(map(cells.label_text, found.texts))
        spellings = np.array(labels.spelled(texts, classes, size, options), object)
        of_text = labels.indices(texts, list(spellings), options)
        ranks = _ranks(old, width)
        # Names of its own follow from the scores if each stands for one class in every row.
        learned = np.full(len(texts), -1)
        learned[codes] = ranks
        used = learned[learned >= 0]
        if len(set(used)) == len(used) > 1 and (learned[codes] == ranks).all():
            of_text = learned
        held = of_text[codes]
        # A decision between two classes may be taken at a threshold of the user's own.
        if _are_tied(old, held, ranks).mean() < (1 if size == 2 else 0.99):
            return
        ranks = _ranks(new, width)
        ranks = np.where(_are_tied(new, held, ranks)[:, None], held, ranks)
        spellings[of_text[of_text >= 0]] = np.array(found.texts, object)[of_text >= 0]
        if (ranks != held).any():
            self._put(run, spellings[ranks])


def _as_kind(data: Predictions, kind: str, is_sorted: bool = False) -> np.ndarray:
    """With NaN for an option that a row lacks."""
    if kind == data.kind == "logits" and not is_sorted and data.offered is None:
        return data.scores
    values = np.empty(data.scores.shape, np.promote_types(data.scores.dtype, np.float32))
    for rows in row_blocks(values):
        block = data.take(rows).logits(np.float64)
        if kind == "log_odds":
            block = block - block[:, ::-1]
        elif kind != "logits" and data.multilabel:
            block = -np.logaddexp(0, -block)
        elif kind != "logits":
            block = NUMPY.log_softmax(block)
        if kind in ("probs", "percent"):
            block = np.exp(block) * (100 if kind == "percent" else 1)
        if data.offered is not None:
            block = np.where(data.offered[rows], block, np.nan)
        values[rows] = -np.sort(-block) if is_sorted else block
    return values


def _ranks(scores: np.ndarray, count: int) -> np.ndarray:
    blocks = (np.argsort(-scores[rows], kind="stable")[:, :count] for rows in row_blocks(scores))
    return np.concatenate([block.astype(np.int32) for block in blocks])


def _are_tied(scores: np.ndarray, held: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """For each row, whether the classes that it holds score as those `ranks` do."""
    ours, theirs = (np.take_along_axis(scores, x.clip(0), 1) for x in (held, ranks))
    return ((ours == theirs) & (held >= 0)).all(axis=1)


@contextlib.contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    if path == reading.STANDARD_STREAM:
        yield sys.stdout.buffer
    elif os.fspath(path).lower().endswith(".gz"):
        with replacing(path) as file, gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            yield packed  # type: ignore[misc]
    else:
        with replacing(path) as file:
            yield file
