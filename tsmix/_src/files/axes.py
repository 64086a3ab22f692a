"""Which axes of an array of scores hold the rows, the classes and an ensemble's members."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from tsmix._src.files import cells
from tsmix._src.files.scores import Known
from tsmix._src.files.table import ReadOptions

_IN_MASKS = (0, 1, 255, -1, -100)  # no, yes, and the usual marks of a pixel without a label


class Layout(NamedTuple):
    """Without a class axis, each value is a lone score, as a mask's are."""

    shape: tuple[int, ...]
    class_axis: int | None
    member_axis: int | None

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self._inner)

    @property
    def num_members(self) -> int:
        return 1 if self.member_axis is None else self.shape[self.member_axis]

    @property
    def is_usual(self) -> bool:
        """Whether any members come first, and each has its rows before its classes."""
        return self.member_axis is None or (self.member_axis == 0 and self.class_axis != 1)

    @property
    def of_one_member(self) -> "Layout":
        shape, classes, members = self
        if members is None:
            return self
        classes = None if classes is None else classes - (classes > members)
        return Layout(shape[:members] + shape[members + 1 :], classes, None)

    @property
    def _inner(self) -> list[int]:
        return [axis for axis in (self.member_axis, self.class_axis) if axis is not None]

    def as_rows(self, array: np.ndarray) -> np.ndarray:
        """An array that does not lie as the scores or the rows do stays as it is."""
        if not self.shape or not array.size:
            return array
        for layout in (self, self.of_one_member):
            if array.shape == layout.shape:
                moved = np.moveaxis(array, layout._inner, range(-len(layout._inner), 0))
                return moved.reshape(-1, *([] if self.class_axis is None else moved.shape[-1:]))
        if _squeezed(array.shape) == _squeezed(self.rows):
            return array.reshape(-1)
        if array.shape[: len(self.rows)] == self.rows:
            return array.reshape(-1, *array.shape[len(self.rows) :])
        return array

    def from_rows(self, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if not self.shape:
            return rows.reshape(shape)
        array = np.empty(rows.size, rows.dtype)
        array[self.as_rows(np.arange(rows.size).reshape(shape)).ravel()] = rows.ravel()
        return array.reshape(shape)


def find_layout(
    scores: np.ndarray, labels: np.ndarray | None, options: ReadOptions, known: Known
) -> Layout:
    """The one that fits the labels, or without labels, a calibrator's number of classes."""
    shape, rank = scores.shape, scores.ndim
    of_classes: list[int | None] = [axis for axis in range(1, rank) if shape[axis] > 1]
    of_members: list[int | None] = [
        None,
        *(axis for axis in (0, 1) if labels is not None and shape[axis] > 1),
    ]
    if options.member_axis is not None:
        of_members = [_axis("member_axis", options.member_axis, shape)]
    if options.class_axis is not None:
        of_classes = [_axis("class_axis", options.class_axis, shape)]
    elif not (options.multilabel or options.votes):
        of_classes.append(None)
    found = [
        Layout(shape, classes, members)
        for classes, members in itertools.product(of_classes, of_members)
        if members is None or members != classes
        if classes is not None or members is None or options.member_axis is not None
    ]
    found = [layout for layout in found if layout.rows]
    if labels is not None:
        found = _fitting_labels(found, scores, labels, options)
    elif options.class_axis is None:
        found = _fitting_classes(found, known)
    if len(found) == 1 and (found[0].is_usual or options.member_axis is not None):
        return found[0]
    beside = "" if labels is None else f", with labels of shape {labels.shape},"
    fault = "leave their axes in doubt" if found else "do not fit"
    raise ValueError(
        f"scores of shape {shape}{beside} {fault}; name the classes' axis with `class_axis` (none "
        "if each value is a yes-or-no score), and an ensemble's with `member_axis`"
    )


def known_member_axis(shape: tuple[int, ...], known: Known) -> int | None:
    """The one axis, of the first two, that is as long as a calibrator's members are many."""
    has_classes = shape[-1] == known.size
    found = [
        axis for axis in range(min(2, len(shape) - has_classes)) if shape[axis] == known.num_members
    ]
    return found[0] if len(found) == 1 and len(shape) - has_classes > 1 else None


def _axis(name: str, axis: Any, shape: tuple[int, ...]) -> int | None:
    if axis != "none" and not -len(shape) <= axis < len(shape):
        raise ValueError(f"`{name}` is {axis}, but the scores have the shape {shape}")
    return None if axis == "none" else axis % len(shape)


def _fitting_labels(
    layouts: list[Layout], scores: np.ndarray, labels: np.ndarray, options: ReadOptions
) -> list[Layout]:
    classed = [x for x in layouts if x.class_axis is not None]
    whole = [x for x in classed if labels.shape == x.of_one_member.shape]  # a value for each class
    found = [x for x in whole if _are_shares(x.as_rows(labels))]
    found += [x for x in classed if _squeezed(labels.shape) == _squeezed(x.rows)]
    if not found:
        lone = [x for x in layouts if x.class_axis is None and _are_masks(labels, options)]
        found = [x for x in lone if _squeezed(labels.shape) == _squeezed(x.rows)]
    if not found:
        flat = [x for x in layouts if x.member_axis is None and len(labels) == math.prod(x.rows)]
        is_said = options.member_axis is not None
        found = flat or _last_if_sequences([x for x in whole if is_said or x.member_axis is None])
    if len(found) > 1 and labels.dtype.kind in "iu" and all(x.member_axis is None for x in found):
        # As many positions as classes: the last axis is the classes' if the labels clearly say so.
        hits = [_hits(layout, scores, labels) for layout in found]
        if hits[-1] - max(hits[:-1]) > 2 * math.sqrt(labels.size):
            return found[-1:]
    return found


def _fitting_classes(layouts: list[Layout], known: Known) -> list[Layout]:
    classed = [x for x in layouts if x.class_axis is not None]
    lone = [x for x in layouts if x.class_axis is None and known.size in (None, 2)]
    if any(x.shape[-1] == 1 or (len(x.shape) > 3 and x.shape[1] == 1) for x in lone):
        return lone
    found = [x for x in classed if known.size in (None, x.shape[x.class_axis or 0])]
    return _last_if_sequences(found) or (lone if known.has_event else [])


def _last_if_sequences(layouts: list[Layout]) -> list[Layout]:
    """Three axes are `[batch, length, K]`, or an ensemble's, unless something says otherwise."""
    return [x for x in layouts if len(x.shape) == 3 and x.class_axis == 2] or layouts


def _are_shares(rows: np.ndarray) -> bool:
    """Whether most rows sum to 1, and the rest are padding."""
    if rows.dtype.kind not in "biuf" or rows.min() < 0:
        return False
    sums = rows.sum(axis=1) / (255 if rows.max() == 255 else 1)
    is_one = abs(sums - 1) < 0.02
    return bool((is_one | (sums == 0)).all() and is_one.mean() > 0.25)


def _are_masks(labels: np.ndarray, options: ReadOptions) -> bool:
    usual = [*_IN_MASKS, *map(cells.number, options.ignore_label)]
    is_said = options.class_axis is not None or labels.dtype.kind not in "biuf"
    return is_said or bool((np.isin(labels, usual) | np.isnan(labels)).all())


def _hits(layout: Layout, scores: np.ndarray, labels: np.ndarray) -> int:
    rows, true = layout.as_rows(scores), layout.as_rows(labels)
    return int(np.sum(rows.argmax(1) == true)) if rows.ndim - 1 == true.ndim == 1 else 0


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
