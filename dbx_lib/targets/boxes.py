"""Any number of boxes in each picture.

An example's label has a row for each: its class, then left, top, right and bottom as shares of the
picture's sides, and last 1, or 0 for an area that is ignored. A prediction has its score there.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.specs import IGNORED, Size
from dbx_lib.targets.base import Counted, Label, Stored, Target, Warp
from dbx_lib.targets.box_index import SHARES, Box, BoxIndexer, BoxLabels
from dbx_lib.targets.classes import ClassTarget
from dbx_lib.targets.index import Collector, LabelCells, Labels

CLASS, CORNERS, SCORE = 0, slice(1, 5), 5
PADDING = (IGNORED, 0, 0, 0, 0, 0)
LEAST_FOUND = 100  # as COCO scores
_SIZE_ENDS = (32, 96)  # COCO's, as sides in pixels
_LEAST_VISIBLE, _OVERSHOOT, _ASPECT_TOLERANCE = 0.5, 1.02, 0.02
# From a corner's x and y to the new ones: whether they change places, and which are then reversed.
_TURNS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, (True, False)),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, (False, True)),
    Image.Transpose.ROTATE_90: (True, (False, True)),
    Image.Transpose.ROTATE_180: (False, (True, True)),
    Image.Transpose.ROTATE_270: (True, (True, False)),
}


class Outlines(NamedTuple):
    """Boxes to draw over their picture."""

    boxes: np.ndarray


def areas(corners: np.ndarray) -> np.ndarray:
    return np.maximum(corners[..., 2:] - corners[..., :2], 0).prod(axis=-1)


def intersections(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The area that each of `some` has in common with each of the `others`."""
    starts = np.maximum(some[:, None, :2], others[None, :, :2])
    return np.maximum(np.minimum(some[:, None, 2:], others[None, :, 2:]) - starts, 0).prod(axis=-1)


def _sides(size: Size) -> np.ndarray:
    return np.array([size[1], size[0]] * 2, np.float64)


def _moved(label: np.ndarray, corners: np.ndarray, frame: Sequence[float] = (0, 0, 1, 1)) -> Label:
    """What is mostly cut away is no longer an object, but nor is its rest background."""
    inside = np.clip(corners, [*frame[:2]] * 2, [*frame[2:]] * 2)
    moved, visible = label.copy(), areas(inside)
    moved[:, CORNERS] = inside
    moved[:, SCORE] *= visible >= _LEAST_VISIBLE * areas(corners)
    return moved[visible > 0]


def _rows(stored: Stored) -> np.ndarray:
    return np.array(stored, np.float64).reshape(-1, 8)


@dataclass(frozen=True, kw_only=True)
class Boxes(ClassTarget):
    kind = "boxes"
    per_box = spans_tiles = True
    size_names = ("small", "medium", "large")
    dtype = "float32"
    blank = math.nan
    least_shared = least_classes = 1

    capacity: int = 1  # the rows of an example in a batch
    most_found: int = LEAST_FOUND  # the boxes that a model may give for one input

    # How it is read.

    @classmethod
    def collector(cls, where: str) -> Collector:
        return BoxIndexer(where)

    @classmethod
    def read_sheet(cls, cells: LabelCells, order: Sequence[str] | None) -> Labels:
        raise InputError(
            f"{cells.path} is a sheet, from which boxes are not read. Use a source of type coco, "
            "voc, yolo or labelme, or Parquet with a list of objects in each row."
        )

    @classmethod
    def join(cls, parts: Sequence[Labels], order: Sequence[str] | None, where: str) -> BoxLabels:
        own = [part for part in parts if isinstance(part, BoxLabels)]
        if len(forms := {part.is_listed for part in own if part.distinct()}) > 1:
            raise InputError(f"The files in {where} write their boxes differently. Part them.")
        joined = super().join(parts, order, where)
        return BoxLabels(
            joined.values,
            joined.names or (None if joined.distinct() or not order else tuple(order)),
            np.zeros(0, np.int64) if joined.ends is None else joined.ends,
            places=np.concatenate([np.zeros(0, np.int64), *(part.places for part in own)]),
            is_listed=any(forms),
        )

    def fitted(
        self,
        labels: Labels | None,
        names: Sequence[str] | None,
        label_map: Mapping[int | str, int],
        label_offset: int,
    ) -> Self:
        return super().fitted(labels, names, label_map, label_offset).holding(labels)

    def holding(self, labels: Labels | None) -> Self:
        return replace(self, capacity=-(-max(1, _most_boxes(labels)) // 8) * 8)

    def study(self, labels: Labels | None) -> dict[str, Any]:
        return {"most_found": max(LEAST_FOUND, 2 * _most_boxes(labels))}

    def placed(self, stored: Any, size: Size, name: str) -> Any:
        """In shares of the picture's sides, and within them."""
        if not len(rows := _rows(stored)):
            return stored
        corners = rows[:, CORNERS] / np.tile(_frame(rows, size, name), 2)
        inside = corners.clip(0, 1)
        if len(lost := np.flatnonzero(areas(inside) <= 0)):
            raise UnreadableError(
                f"{name} is {size[1]}x{size[0]} when upright, but has a box outside it, at "
                f"{rows[lost[0], CORNERS].tolist()}. Correct or remove that box."
            )
        parts = zip(stored, inside.tolist(), strict=True)
        return tuple((own[0], *four, own[5], *SHARES) for own, four in parts)

    def code(self, stored: Stored, name: str) -> Label:
        label = _rows(stored)[:, :6]
        values, places = np.unique(label[:, CLASS].astype(np.int64), return_inverse=True)
        label[:, CLASS] = np.array(self.classes_of(values.tolist(), name))[places]
        label[:, SCORE] = 1 - label[:, SCORE]
        return label[label[:, CLASS] >= 0].astype(np.float32)

    def seen_by(self, model: Target, numbers: Mapping[int, int]) -> Self:
        assert isinstance(model, Boxes)
        return replace(super().seen_by(model, numbers), most_found=model.most_found)

    def of_tiles(
        self, whole: Labels | None, pictures: Iterable[tuple[int, Size, Iterable[Sequence[range]]]]
    ) -> Labels | None:
        assert whole
        indexer = BoxIndexer("the tiles")
        for position, size, tiles in pictures:
            label = _rows(self.placed(whole.at(position), size, ""))[:, :6]
            label[:, SCORE] = 1 - label[:, SCORE]
            for rows, columns in tiles:
                own = self.window(label, size, rows.start, columns.start, (len(rows), len(columns)))
                indexer.add_boxes(Box(int(x[CLASS]), x[CORNERS], not x[SCORE], SHARES) for x in own)
        return replace(indexer.result(), names=whole.names)

    # Its place in a batch.

    def shape(self, size: Size) -> tuple[Any, ...]:
        return size[0] and self.capacity, len(PADDING)

    def logits_shape(self, size: Size) -> tuple[Any, ...]:
        return None, 8 + self.num_classes

    def answer_shape(self, size: Size) -> tuple[Any, ...]:
        return None, len(PADDING)

    def array(self, label: Label) -> np.ndarray:
        padding = np.tile(np.array(PADDING, np.float32), (max(0, self.capacity - len(label)), 1))
        return np.concatenate([label, padding], dtype=np.float32)

    @property
    def compact_type(self) -> np.dtype:
        return np.dtype(self.dtype)

    def dense(self, labels: np.ndarray) -> np.ndarray:
        raise InputError("Only `train` can mix pictures with boxes. Remove mixup and cutmix.")

    def in_pixels(self, answer: np.ndarray, size: Size) -> np.ndarray:
        return answer * np.array([1, *_sides(size), 1])

    def check_levels(self, levels: int) -> None:
        raise InputError(
            f"int8 would give a detector's corners and scores only {levels} levels between them. "
            "Export it without --int8."
        )

    # How geometry moves it. Shares stay as they are when a picture is resized.

    def transposed(self, label: Label, how: Image.Transpose) -> Label:
        is_swapped, are_reversed = _TURNS[how]
        points = label[:, CORNERS].reshape(-1, 2, 2)[..., :: -1 if is_swapped else 1]
        points = np.sort(np.where(are_reversed, 1 - points, points), axis=1)
        return _moved(label, points.reshape(-1, 4))

    def warped(self, label: Label, warp: Warp) -> Label:
        """The box around the old one's four corners."""
        sides, forward = _sides(warp.size), np.linalg.inv(warp.linear)
        starts, ends = np.split((label[:, CORNERS] - 0.5) * sides, 2, axis=1)
        centres, halves = (starts + ends) / 2 @ forward.T, (ends - starts) / 2 @ np.abs(forward).T
        return _moved(label, np.hstack([centres - halves, centres + halves]) / sides + 0.5)

    def window(self, label: Label, whole: Size, top: int, left: int, size: Size) -> Label:
        return _moved(label, (label[:, CORNERS] * _sides(whole) - [left, top] * 2) / _sides(size))

    def pasted(
        self, own: np.ndarray, other: np.ndarray, box: tuple[slice, ...], size: Size
    ) -> Label | None:
        rows, columns = box
        frame = (
            np.array([columns.start, rows.start, columns.stop, rows.stop]) / _sides(size)
        ).clip(0, 1)
        own, other = own[own[:, CLASS] >= 0], other[other[:, CLASS] >= 0]
        covered = intersections(own[:, CORNERS], frame[None])[:, 0] / areas(own[:, CORNERS])
        own[:, SCORE] *= covered <= 1 - _LEAST_VISIBLE
        both = np.concatenate(
            [own[covered < 0.999], _moved(other, other[:, CORNERS], frame.tolist())]
        )
        return self.array(both) if len(both) <= self.capacity else None

    def lent(self, label: np.ndarray, size: Size) -> np.ndarray:
        return self.in_pixels(label[label[:, CLASS] >= 0], size)

    def taken_back(self, label: Label, moved: np.ndarray, size: Size, origin: str) -> Label:
        is_shaped = moved.shape[1:] == (len(PADDING),) and len(moved) <= self.capacity
        if not (is_shaped and np.isin(moved[:, CLASS], range(self.num_classes)).all()):
            raise InputError(
                f"{origin} returned boxes of shape {moved.shape}, or of unknown classes. Return "
                f"the rows that it was given, moved as the pixels are, and at most {self.capacity}."
            )
        return _moved(moved.astype(np.float32), moved[:, CORNERS] / _sides(size))

    def draw_place(self, label: np.ndarray, size: Size, random: Random) -> tuple[int, int] | None:
        """Each class is as likely as any other, however few its boxes."""
        if not len(classes := np.unique((boxes := label[label[:, SCORE] > 0])[:, CLASS])):
            return None
        boxes = boxes[boxes[:, CLASS] == classes[int(random.random() * len(classes))]]
        left, top, right, bottom = boxes[int(random.random() * len(boxes)), CORNERS] * _sides(size)
        return int((top + bottom) / 2), int((left + right) / 2)

    # How it is counted, checked and packed.

    def count(self, stored: Stored) -> Counted:
        return np.unique(_rows(stored)[:, CLASS].astype(np.int64), return_counts=True)

    def sizes(self, stored: Stored, size: Size) -> list[tuple[int, str]]:
        rows = _rows(stored)
        kinds = np.searchsorted(
            _SIZE_ENDS, np.sqrt(areas(rows[:, CORNERS] * _sides(size))), "right"
        )
        return [
            (int(row[CLASS]), self.size_names[kind]) for row, kind in zip(rows, kinds, strict=True)
        ]

    def describe_sameness(self, holders: Mapping[Any, str], *, training: bool) -> str | None:
        return None if holders else "No picture has a box. Check the path of the labels."

    def describe(self, labels: Labels | None, names: Sequence[str]) -> list[str]:
        assert isinstance(labels, BoxLabels)
        ignored = int(labels.rows[:, 4].sum())
        return [
            f"An example has up to {_most_boxes(labels):,} box(es).",
            *[f"{ignored:,} box(es) are crowds, difficult or cut off, and so are ignored."]
            * bool(ignored),
        ]

    def packed(self, stored: Stored, size: Size, labels: Labels | None) -> Any:
        """JSON, which a TFRecord can hold too."""
        keys = ("category", "left", "top", "right", "bottom", "iscrowd")
        rows = ((int(x[CLASS]), *x[CORNERS] * _sides(size), int(x[SCORE])) for x in _rows(stored))
        return json.dumps([dict(zip(keys, row, strict=True)) for row in rows])

    def packed_type(self) -> Any:
        import pyarrow as pa

        return pa.string()


def _most_boxes(labels: Labels | None) -> int:
    return int(labels.counts.max(initial=0)) if isinstance(labels, BoxLabels) else 0


def _frame(rows: np.ndarray, size: Size, name: str) -> np.ndarray:
    """The width and height that a picture's boxes are measured in."""
    own, stated, reach = _sides(size)[:2], rows[0, 6:], rows[:, 3:5].max(axis=0)
    if not stated.all() or (stated == own).all():
        return own
    if tuple(stated) == SHARES:
        return stated
    fits_own, fits_stated = ((reach <= _OVERSHOOT * sides).all() for sides in (own, stated))
    if fits_own and not fits_stated:  # only the stated size is wrong
        return own
    growth = own / stated
    if fits_stated and abs(growth[0] / growth[1] - 1) <= _ASPECT_TOLERANCE:  # it was resized since
        return stated
    cause = "It may have been labelled without its EXIF orientation. " * (stated[::-1] == own).all()
    raise UnreadableError(
        f"{name} is {size[1]}x{size[0]} when upright, but its boxes are for {stated[0]:g}x"
        f"{stated[1]:g}. {cause}Give the boxes and the size for the upright picture."
    )
