"""Boxes as they are stored: a source's index of them, and the cells of a table that hold them."""

import itertools
import json
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from dbx_lib.errors import InputError
from dbx_lib.targets.classes import ClassCollector, class_in
from dbx_lib.targets.index import NO_LABEL, Labels

# How a list of four numbers is meant: x and y of a corner, or with c of the centre, and the sides.
BoxFormat = Literal["xywh", "xyxy", "cxcywh", "yxyx"]
SHARES, UNSTATED = (1.0, 1.0), (0.0, 0.0)  # as a box's frame
MAX_BOXES = 100_000  # in one picture
_MOST_ODD, _OVERSHOOT, _LEAST_TO_TELL = 0.2, 1.05, 5


class Box(NamedTuple):
    label: Any  # a class's name or number
    numbers: Iterable[Any]  # left, top, right and bottom, unless the index `is_listed`
    is_ignored: bool = False
    frame: tuple[float, float] = UNSTATED  # the width and height that the numbers are measured in


@dataclass(frozen=True, eq=False)
class BoxLabels(Labels):
    """`values` has the class of each box."""

    # Seven floats for each, as `Box` lists them. An index holds only int64, so these are the bits.
    places: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    is_listed: bool = False  # whether the four numbers still wait for their `BoxFormat`

    @property
    def rows(self) -> np.ndarray:
        return self.places.view(np.float64).reshape(-1, 7)

    @property
    def counts(self) -> np.ndarray:
        """For each example."""
        return np.diff(np.asarray(self.ends), prepend=0)

    def with_rows(self, rows: np.ndarray, **changes: Any) -> Self:
        return replace(self, places=np.array(rows, np.float64).ravel().view(np.int64), **changes)

    def at(self, position: int) -> Any:
        """A tuple for each box: its class, and its row. Stored fingerprints are of these."""
        assert self.ends is not None
        span = slice(self.ends[position - 1] if position else 0, self.ends[position])
        if NO_LABEL in (values := self.values[span].tolist()):
            return None
        return tuple((n, *row) for n, row in zip(values, self.rows[span].tolist(), strict=True))

    def take(self, positions: np.ndarray) -> Self:
        taken, is_kept = super().take(positions), np.isin(self.owners(), positions)
        return self.with_rows(self.rows[is_kept], values=taken.values, ends=taken.ends)

    def add_to(self, digest: Any) -> None:
        super().add_to(digest)
        digest.update(self.places.astype("<i8").tobytes())

    def settled(self, box_format: BoxFormat | None) -> tuple[Self, tuple[str, ...]]:
        """With corners, and without the boxes that have no area. Also returns notes on that."""
        rows, is_box = self.rows.copy(), self.values != NO_LABEL
        if is_box.any() and (rows[is_box, :4] < 1.001).all():  # no set has only boxes of a pixel
            rows[:, 5:] = SHARES
        if self.is_listed:
            rows[:, :4] = _as_corners(rows[:, :4], box_format or _usual_format(rows[is_box]))
        is_reversed = (rows[:, 2:4] < rows[:, :2]).any(axis=1)
        if (count := is_reversed.sum()) > max(1, _MOST_ODD * is_box.sum()):
            raise BoxFormatError(
                f"{count:,} of {is_box.sum():,} boxes end before they begin, so their numbers are "
                f"not meant as they are read. {_FORMAT_ADVICE * self.is_listed}"
                + "Store left, top, right and bottom."
                * (not self.is_listed)
            )
        rows[:, :4] = np.sort(rows[:, :4].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        is_kept = (rows[:, 2:4] > rows[:, :2]).all(axis=1) | ~is_box
        ends = np.cumsum(np.bincount(self.owners()[is_kept], minlength=len(self.counts)))
        kept = self.with_rows(
            rows[is_kept], values=self.values[is_kept], ends=ends, is_listed=False
        )
        notes = {
            "box(es) have no area, and are not used": np.count_nonzero(~is_kept),
            "picture(s) have no box, so they are all background": np.count_nonzero(
                kept.counts == 0
            ),
        }
        return kept, tuple(f"{count:,} {note}." for note, count in notes.items() if count)


class BoxFormatError(InputError):
    """The labels are boxes, but it is unclear what their four numbers mean."""


_FORMAT_ADVICE = (
    "Give the source box_format: xywh for a corner and the sides, as COCO has them, xyxy for two "
    "corners, or cxcywh for the centre and the sides."
)


def _as_corners(numbers: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    if box_format in ("xyxy", "yxyx"):
        return numbers if box_format == "xyxy" else numbers[:, [1, 0, 3, 2]]
    start = numbers[:, :2] - (box_format == "cxcywh") * numbers[:, 2:] / 2
    return np.hstack([start, start + numbers[:, 2:]])


def _usual_format(rows: np.ndarray) -> BoxFormat:
    """COCO's, unless the numbers speak against it."""
    first, second, frame = rows[:, :2], rows[:, 2:4], rows[:, 5:]
    if len(rows) and (frame == SHARES).all():
        raise BoxFormatError(
            f"The boxes are lists of shares, which come in many forms. {_FORMAT_ADVICE}"
        )
    if len(rows) and frame.all():
        beyond = np.count_nonzero((first + second > _OVERSHOOT * frame).any(axis=1))
        if beyond > max(1, _MOST_ODD * len(rows)):
            raise BoxFormatError(
                f"Read as a corner and the sides, {beyond:,} of {len(rows):,} boxes reach far "
                f"beyond their pictures. {_FORMAT_ADVICE}"
            )
    elif len(rows) >= _LEAST_TO_TELL and (second >= first).all() and first.any():
        raise BoxFormatError(
            f"The four numbers of every box could be two corners, or a corner and the sides. "
            f"{_FORMAT_ADVICE}"
        )
    return "xywh"


class BoxIndexer:
    """Takes one picture's boxes after another's."""

    def __init__(self, where: str, *, is_listed: bool = False) -> None:
        self._where, self._forms = where, {True} if is_listed else set()  # whether they are listed
        self._classes, self._rows, self._ends = ClassCollector(where), array("d"), array("q")

    def add_boxes(self, boxes: Iterable[Box] | None) -> None:
        """None is a picture without a label. Raises `ValueError` or `TypeError` for a wrong box."""
        given = [Box(None, [0] * 4)] if boxes is None else list(boxes)
        if len(given) > MAX_BOXES:
            raise ValueError(f"{len(given):,} boxes in a picture, and the limit is {MAX_BOXES:,}")
        for box in given:
            numbers, label = [*map(float, box.numbers)], class_in(box.label)
            if len(numbers) != 4 or not np.isfinite([*numbers, *box.frame]).all():
                raise ValueError(f"the box {numbers[:8]}")
            if isinstance(label, str):
                self._classes.add_name(label)
            else:
                self._classes.add(label)
            self._rows.extend([*numbers, bool(box.is_ignored), *box.frame])
        self._ends.append(len(self._rows) // 7)

    def add(self, cell: Any) -> None:
        """A table's cell."""
        try:
            objects = None if cell is None else [*map(_with_plain_keys, _objects_in(cell))]
            self._forms |= {_corner_keys(one) is None for one in objects or ()}
            if len(self._forms) > 1:
                raise ValueError("some have a list of numbers, and others named corners")
            self.add_boxes(None if objects is None else map(_box_of, objects))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{self._where} cannot be read as boxes: {str(error)[:200]}. Name the column that "
                "has each picture's objects, each with a `category` and a `bbox`, or with `left`, "
                "`top`, `right` and `bottom`."
            ) from None

    def result(self) -> BoxLabels:
        classes, ends = self._classes.result(), np.array(self._ends, np.int64)
        labels = BoxLabels(classes.values, classes.names, ends, is_listed=any(self._forms))
        return labels.with_rows(np.array(self._rows))


_CLASS_KEYS = (
    *("classname", "categoryname", "category", "categories", "categoryid", "label", "labels"),
    *("class", "classes", "classid", "name"),
)
_LIST_KEYS = ("bbox", "bboxes", "box", "boxes")
_CORNER_KEYS = (
    ("left", "top", "right", "bottom"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
)
_SIDE_KEYS = (("x", "y", "width", "height"), ("x", "y", "w", "h"))


def _objects_in(cell: Any) -> list[Any]:
    """A list of objects, or as on the Hub a list for each of their fields, or either as JSON."""
    cell = json.loads(cell) if isinstance(cell, str | bytes) else cell
    if isinstance(cell, Mapping):
        lists = {key: own for key, own in cell.items() if own is not None}
        if len({*map(len, lists.values())}) > 1:
            raise ValueError("its lists differ in length")
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if not isinstance(cell, list | np.ndarray) or not all(isinstance(x, Mapping) for x in cell):
        raise ValueError(f"it holds {repr(cell)[:60]}")
    return list(cell)


def _with_plain_keys(one: Mapping[str, Any]) -> dict[str, Any]:
    inner = (own for own in one.values() if isinstance(own, Mapping))
    pairs = itertools.chain(*(own.items() for own in inner), one.items())
    return {key.casefold().replace("_", ""): value for key, value in pairs}


def _corner_keys(one: Mapping[str, Any]) -> tuple[str, ...] | None:
    return next((keys for keys in (*_CORNER_KEYS, *_SIDE_KEYS) if one.keys() >= {*keys}), None)


def _box_of(one: Mapping[str, Any]) -> Box:
    label, listed = (
        next(filter(one.__contains__, keys), None) for keys in (_CLASS_KEYS, _LIST_KEYS)
    )
    keys = _corner_keys(one)
    if label is None or not (keys or listed):
        raise ValueError(f"an object has only {', '.join(one)}")
    numbers = [float(one[key]) for key in keys] if keys else one[str(listed)]
    if keys in _SIDE_KEYS:
        numbers = _as_corners(np.array([numbers]), "xywh")[0]
    is_ignored = any(one.get(key) in (1, "1", "true") for key in ("iscrowd", "difficult"))
    return Box(one[label], numbers, is_ignored)


def holds_objects(cell: Any) -> bool:
    """Whether a cell has at least one box."""
    try:
        (indexer := BoxIndexer("")).add(cell)
    except InputError:
        return False
    return bool(indexer.result().distinct())
