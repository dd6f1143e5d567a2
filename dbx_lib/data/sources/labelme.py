"""Outlines and boxes as LabelMe saves it: a JSON file beside each picture."""

import base64
import math
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image, ImageDraw

from dbx_lib import storage
from dbx_lib.config.schema import Location
from dbx_lib.data.decode.masks import decode_mask
from dbx_lib.data.formats.names import is_clutter
from dbx_lib.data.sources.base import Request, Source, SourceSettings
from dbx_lib.data.sources.boxed import open_boxes
from dbx_lib.data.sources.drawn import Drawing, open_drawings, outline, read_json
from dbx_lib.data.sources.files import PictureFinder
from dbx_lib.data.spark_jobs import in_threads
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.specs import Size
from dbx_lib.targets.box_index import Box
from dbx_lib.targets.boxes import Boxes
from dbx_lib.targets.classes import doubt_names, sort_classes

_IGNORE = {"__ignore__": 255}
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # in pixels, as in LabelMe's own export


@dataclass(frozen=True, kw_only=True)
class Labelme(SourceSettings):
    label_kinds: ClassVar[tuple[str, ...]] = ("mask", "boxes")

    type: Literal["labelme"] = "labelme"  # pictures, each with LabelMe's JSON file
    path: Location  # the folder that holds both

    def open(self, request: Request) -> Source:
        finder = PictureFinder(self.path, "path")
        listed = storage.walk_files(self.path, skip=is_clutter)
        files = [file.name for file in listed if file.name.lower().endswith(".json")]
        if not files:
            raise InputError(f"{self.path} holds no JSON file. Name the folder that has LabelMe's.")
        drawings: dict[str, Drawing] = {}
        left_out = []
        for found in in_threads(lambda file: self._read(file, finder), files):
            if isinstance(found, str):
                left_out.append(found)
            elif drawings.setdefault(*found) is not found[1]:
                raise InputError(f"{self.path} has two JSON files for {found[0]}. Remove one.")
        labels = {label for _, shapes in drawings.values() for label, _ in shapes} - _IGNORE.keys()
        notes = finder.describe_unused(drawings, "have no JSON file")
        if request.label_kind == Boxes.kind:
            classes = request.class_names or sort_classes(labels)
            boxes = {name: [*_boxes(name, *own, classes)] for name, own in drawings.items()}
            more: Any = {"classes": classes, "left_out": tuple(left_out), "notes": notes}
            return open_boxes(boxes, finder, request, origin=self.path, **more)
        notes += doubt_names(sorted(labels))
        about = {"origin": self.path, "paint": _paint, "left_out": tuple(left_out), "notes": notes}
        return open_drawings(drawings, sort_classes(labels), finder, request, _IGNORE, **about)

    def _read(self, file: str, finder: PictureFinder) -> tuple[str, Drawing] | str:
        path = storage.join(self.path, file)
        try:
            document = read_json(path)
            written = document["imagePath"].replace("\\", "/")
            size = int(document["imageHeight"]), int(document["imageWidth"])
            shapes = [
                (
                    unicodedata.normalize("NFC", shape["label"].strip()),
                    [shape.get("shape_type") or "polygon", shape["points"], shape.get("mask")],
                )
                for shape in document["shapes"]
            ]
        except UnreadableError as error:
            return str(error)
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
            return f"{path} is not an annotation of LabelMe. Move or remove it."
        # Renaming both files leaves the old name inside, so the JSON's own name comes first.
        beside = posixpath.join(posixpath.dirname(file), written)
        stem = posixpath.splitext(file)[0]
        for spelling in (*[beside] * (posixpath.splitext(beside)[0] == stem), stem, beside):
            if name := finder.find(spelling, path):
                return name, (size, shapes)
        return f"{path} is about '{written}', which is not in {self.path}. Add the picture."


def _boxes(
    name: str, size: Size, shapes: list[tuple[str, Any]], classes: Sequence[str]
) -> Iterator[Box]:
    """The box around each shape. One that is to be ignored is so for every class."""
    for label, (kind, given, _) in shapes:
        try:
            points = np.array(given, np.float64).reshape(-1, 2)
            if kind == "circle":
                points = points[0] + math.dist(*points) * np.array([[-1], [1]])
            corners = [*points.min(axis=0), *points.max(axis=0)]
        except (ValueError, TypeError):
            raise InputError(f"A {kind} of {name} has no points. Correct or remove it.") from None
        for own in classes if label in _IGNORE else [label]:
            yield Box(own, corners, label in _IGNORE, size[::-1])


def _paint(shapes: list[tuple[int, Any]], mask: np.ndarray) -> None:
    """In the order in which they were drawn."""
    height, width = mask.shape
    draw = ImageDraw.Draw(canvas := Image.new("L" if mask.itemsize == 1 else "I", (width, height)))
    for value, (kind, given, bitmap) in shapes:
        points = list(map(tuple, outline(given, (height, width)).tolist()))
        if kind in ("circle", "point"):
            (x, y), radius = points[0], math.dist(*points) if kind == "circle" else _POINT_RADIUS
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=value)
        elif kind == "rectangle":
            draw.rectangle((*np.min(points, axis=0), *np.max(points, axis=0)), fill=value)
        elif kind in ("line", "linestrip"):
            draw.line(points, fill=value, width=_LINE_WIDTH)
        elif kind in ("polygon", "oriented_rectangle"):
            draw.polygon(points, fill=value, outline=value)
        elif kind == "mask":
            pixels = Image.fromarray(decode_mask(base64.b64decode(bitmap), "its mask") > 0)
            draw.bitmap((int(points[0][0]), int(points[0][1])), pixels, fill=value)
        else:
            raise ValueError(f"its shape '{kind}' covers no known area")
    mask[:] = np.asarray(canvas)
