"""Outlines and boxes in COCO's format, as most annotation tools export it."""

import functools
import posixpath
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from dbx_lib import extras
from dbx_lib.config.schema import Location
from dbx_lib.data.sources.base import Request, Source
from dbx_lib.data.sources.boxed import BoxSettings, open_boxes
from dbx_lib.data.sources.drawn import Drawing, is_background, open_drawings, outline, read_json
from dbx_lib.data.sources.fields import is_whole_number
from dbx_lib.data.sources.files import PictureFinder
from dbx_lib.errors import InputError
from dbx_lib.specs import Size
from dbx_lib.targets.box_index import Box
from dbx_lib.targets.boxes import Boxes

_LONGEST_NUMBER = 7  # letters of a packed run length


def _polygons(segmentation: list[Any]) -> list[list[float]]:
    """Those with three points or more. Some tools write a single one without its outer list."""
    nested = isinstance(next(iter(segmentation), None), list)
    return [polygon for polygon in (segmentation if nested else [segmentation]) if len(polygon) > 5]


def has_area(segmentation: Any) -> bool:
    return bool(segmentation) and (isinstance(segmentation, dict) or bool(_polygons(segmentation)))


def _runs(segmentation: Any, size: Size) -> np.ndarray:
    """The lengths of the gaps and of the object in turn, down each column.

    Raises `ValueError` for what pycocotools would misread, since its C code checks nothing.
    """
    from pycocotools import mask as coco

    if not isinstance(segmentation, dict):
        areas = [outline(polygon, size).ravel().tolist() for polygon in _polygons(segmentation)]
        return _unpacked(coco.merge(coco.frPyObjects(areas, *size))["counts"])
    if tuple(segmentation["size"]) != size:
        raise ValueError(
            f"its run lengths are for the size {segmentation['size']}, not {list(size)}"
        )
    counts = segmentation["counts"]
    runs = _unpacked(counts.encode()) if isinstance(counts, str) else np.array(counts, np.int64)
    pixels = size[0] * size[1]
    if runs.ndim != 1 or runs.sum() != pixels or runs.min() < 0 or runs.max() > pixels:
        raise ValueError("its run lengths do not add up to the picture's pixels")
    return runs


def _unpacked(text: bytes) -> np.ndarray:
    """Each number is signed, in groups of five bits. From the fourth on, it is a difference."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    if not len(ends) or max(lengths.max(), len(codes) - ends[-1]) > _LONGEST_NUMBER:
        raise ValueError(
            f"a run length is cut short, or over the limit of {_LONGEST_NUMBER} letters"
        )
    places = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
    runs = np.add.reduceat((codes[: ends[-1]] & 31) << 5 * places, ends - lengths)
    runs -= (codes[ends - 1] >> 4 & 1) << 5 * lengths
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs


def paint(shapes: list[tuple[int, Any]], mask: np.ndarray, *, by_area: bool = True) -> None:
    """The largest first, so that what lies on it is kept. Only an object's columns are touched."""
    height, width = mask.shape
    objects = [(value, _runs(shape, (height, width))) for value, shape in shapes]
    if by_area:
        objects.sort(key=lambda one: (-one[1][1::2].sum(), one[0]))
    for value, runs in objects:
        if not len(inside := runs[1 : len(runs) // 2 * 2]):
            continue
        left, top = divmod(int(runs[0]), height)
        lengths = [top, *inside, -(top + inside.sum()) % height]
        columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, height)
        if len(rows := np.flatnonzero(columns.any(axis=0))):
            box = slice(rows[0], rows[-1] + 1)
            mask[box, left : left + len(columns)][columns[:, box].T] = value


def _box(annotation: Any, name: str, frame: tuple[float, float]) -> Box:
    """Some tools leave out the box of an outline."""
    numbers, shape = annotation.get("bbox"), annotation.get("segmentation")
    if not numbers and isinstance(shape, list) and has_area(shape):
        points = np.concatenate(_polygons(shape)).reshape(-1, 2)
        numbers = [*points.min(axis=0), *np.ptp(points, axis=0)]
    is_ignored = any(_id(annotation.get(key)) == 1 for key in ("iscrowd", "ignore"))
    return Box(name, numbers or annotation["bbox"], is_ignored, frame)


def _box_classes(categories: list[Any], boxes: dict[str, list[Box]]) -> list[str]:
    """Roboflow lists the data set itself as a category without boxes, above all the others."""
    used = {box.label for own in boxes.values() for box in own}
    roots = {
        _name(c.get("supercategory")) for c in categories if c.get("supercategory") != c["name"]
    }
    names = dict.fromkeys(_name(category["name"]) for category in categories)
    return [name for name in names if name in used or not (name in roots or is_background(name))]


def _name(given: Any) -> str:
    return unicodedata.normalize("NFC", str(given))


def _id(given: Any) -> Any:
    """Some tools write numbers as text, and not always in every place."""
    return (
        int(given.removesuffix(".0"))
        if isinstance(given, str) and is_whole_number(given)
        else given
    )


@dataclass(frozen=True, kw_only=True)
class Coco(BoxSettings):
    label_kinds: ClassVar[tuple[str, ...]] = ("mask", "boxes")

    type: Literal["coco"] = "coco"  # pictures, with outlines or boxes in one JSON file
    path: Location  # the JSON file
    images: Location | None = None  # the folder to find the pictures in; by default the file's

    def open(self, request: Request) -> Source:
        if request.wants_labels and request.label_kind != Boxes.kind:
            extras.require("pycocotools")
        document = read_json(self.path)
        finder = PictureFinder(self.images or posixpath.dirname(self.path), "images")
        try:
            return self._index(document, finder, request)
        except InputError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            lack = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{self.path} is not a COCO file of instances: {lack}. Name a file with images, "
                "annotations and categories."
            ) from None

    def _index(self, document: Any, finder: PictureFinder, request: Request) -> Source:
        def place(category: Any) -> tuple[bool, Any]:
            own = category["id"] if request.is_literal else _id(category["id"])
            return isinstance(own, str), own

        categories = sorted(document["categories"], key=place)
        classes = {_id(c["id"]): _name(c["name"]) for c in categories}
        by_image = defaultdict(list)
        for annotation in document["annotations"]:
            if _id(annotation["category_id"]) not in classes:
                raise InputError(
                    f"{self.path} has an annotation of the category {annotation['category_id']!r}, "
                    "which it does not list. Export it again."
                )
            by_image[_id(annotation["image_id"])].append(annotation)
        ids = [_id(image["id"]) for image in document["images"]]
        if len(set(ids)) < len(ids) or not by_image.keys() <= set(ids):
            raise InputError(
                f"{self.path} has two images of one id, or annotations of an image that it does "
                "not list. Export it again."
            )
        drawings: dict[str, Drawing] = {}
        boxes: dict[str, list[Box]] = {}
        left_out, found = [], set()
        for image in document["images"]:
            where, own = f"Image {image['id']} of {self.path}", by_image[_id(image["id"])]
            if (name := finder.find(image["file_name"], where)) in found:
                raise InputError(f"{self.path} lists {name} twice. Merge or remove one.")
            if name is None:
                left_out.append(
                    f"{where}, '{image['file_name']}', is not in {finder.folder}. Add the "
                    "picture, or correct 'images'."
                )
                continue
            found.add(name)
            if not request.wants_labels:
                boxes[name] = []
                continue
            if request.label_kind == Boxes.kind:
                frame = float(image.get("width") or 0), float(image.get("height") or 0)
                boxes[name] = [_box(one, classes[_id(one["category_id"])], frame) for one in own]
                continue
            if not all(has_area(one.get("segmentation")) for one in own):
                left_out.append(
                    f"{where}, {name}, has an object with no outline, which would be learned as "
                    "background. Export polygons or masks, or for boxes use task: detection."
                )
                continue
            if request.is_literal:  # by what the exporter noted
                own.sort(key=lambda one: (not one.get("iscrowd"), -float(one.get("area") or 0)))
            shapes = [(classes[_id(one["category_id"])], one.get("segmentation")) for one in own]
            drawings[name] = (int(image["height"]), int(image["width"])), shapes
        notes = finder.describe_unused(found, "are not in the annotations")
        if request.label_kind == Boxes.kind or not request.wants_labels:
            return open_boxes(
                boxes,
                finder,
                request,
                origin=self.path,
                classes=_box_classes(categories, boxes),
                is_listed=True,
                left_out=tuple(left_out),
                notes=notes,
            )
        if empty := sum(not shapes for _, shapes in drawings.values()):
            notes += (f"{empty:,} picture(s) have no annotation, so they are all background.",)
        about = {
            "origin": self.path,
            "paint": functools.partial(paint, by_area=not request.is_literal),
            "left_out": tuple(left_out),
            "notes": notes,
        }
        names = list(dict.fromkeys(classes.values()))
        return open_drawings(drawings, names, finder, request, {}, **about)
