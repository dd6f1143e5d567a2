"""Segmentation data in COCO's format, as most annotation tools export it."""

import posixpath
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from dbx_lib import extras
from dbx_lib.config.schema import Location
from dbx_lib.data.sources.base import Request, Source, SourceSettings
from dbx_lib.data.sources.drawn import Drawing, open_drawings, read_json
from dbx_lib.data.sources.files import PictureFinder
from dbx_lib.errors import InputError
from dbx_lib.specs import Size


def _polygons(segmentation: list[Any]) -> list[list[float]]:
    """Those with three points or more. Some tools write a single one without its outer list."""
    nested = isinstance(next(iter(segmentation), None), list)
    return [polygon for polygon in (segmentation if nested else [segmentation]) if len(polygon) > 5]


def has_area(segmentation: Any) -> bool:
    return bool(segmentation) and (isinstance(segmentation, dict) or bool(_polygons(segmentation)))


def cover(segmentation: Any, size: Size) -> np.ndarray:
    """Raises `ValueError` for what pycocotools would misread, since its C code checks nothing."""
    from pycocotools import mask as coco

    if not isinstance(segmentation, dict):
        flat = [np.array(polygon, np.float64).reshape(-1, 2) for polygon in _polygons(segmentation)]
        if not all((np.abs(points) <= 16 * max(size)).all() for points in flat):
            raise ValueError("a polygon has a point far outside the picture")
        areas = [points.ravel().tolist() for points in flat]
        return coco.decode(coco.merge(coco.frPyObjects(areas, *size))).astype(bool)
    if tuple(segmentation["size"]) != size:
        raise ValueError(
            f"its run lengths are for the size {segmentation['size']}, not {list(size)}"
        )
    counts = segmentation["counts"]
    runs = _unpacked(counts) if isinstance(counts, str) else counts
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError("its run lengths do not add up to the picture's pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size, order="F")


def _unpacked(text: str) -> list[int]:
    """Each number is signed, in groups of five bits. From the fourth on, it is a difference."""
    runs: list[int] = []
    value = bits = 0
    for code in (ord(letter) - 48 for letter in text):
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            value -= bool(code & 16) << bits
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return runs


@dataclass(frozen=True, kw_only=True)
class Coco(SourceSettings):
    label_kind: ClassVar[str] = "mask"

    type: Literal["coco"] = "coco"  # pictures, with polygons or run lengths in one JSON file
    path: Location  # the JSON file
    images: Location | None = None  # the folder to find the pictures in; by default the file's

    def open(self, request: Request) -> Source:
        extras.require("pycocotools")
        document = read_json(self.path)
        finder = PictureFinder(self.images or posixpath.dirname(self.path), "images")
        try:
            return self._index(document, finder, request)
        except InputError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            lack = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{self.path} is not a COCO file of instances: {lack}. Name a file with images, "
                "annotations and categories."
            ) from None

    def _index(self, document: Any, finder: PictureFinder, request: Request) -> Source:
        categories = sorted(document["categories"], key=lambda category: category["id"])
        classes = {c["id"]: unicodedata.normalize("NFC", str(c["name"])) for c in categories}
        by_image = defaultdict(list)
        for annotation in document["annotations"]:
            if annotation["category_id"] not in classes:
                raise InputError(
                    f"{self.path} has an annotation of the category {annotation['category_id']!r}, "
                    "which it does not list. Export it again."
                )
            by_image[annotation["image_id"]].append(annotation)
        ids = [image["id"] for image in document["images"]]
        if len(set(ids)) < len(ids) or not by_image.keys() <= set(ids):
            raise InputError(
                f"{self.path} has two images of one id, or annotations of an image that it does "
                "not list. Export it again."
            )
        drawings: dict[str, Drawing] = {}
        left_out, found = [], set()
        for image in document["images"]:
            where, own = f"Image {image['id']} of {self.path}", by_image[image["id"]]
            if (name := finder.find(image["file_name"], where)) in found:
                raise InputError(f"{self.path} lists {name} twice. Merge or remove one.")
            if name is None:
                left_out.append(
                    f"{where}, '{image['file_name']}', is not in {finder.folder}. Add the "
                    "picture, or correct 'images'."
                )
                continue
            found.add(name)
            if request.wants_labels and not all(has_area(one.get("segmentation")) for one in own):
                left_out.append(
                    f"{where}, {name}, has an object with no outline, which would be learned as "
                    "background. Export polygons or masks, and not boxes alone."
                )
                continue
            own.sort(key=_size_first)
            shapes = [(classes[one["category_id"]], one.get("segmentation")) for one in own]
            drawings[name] = (int(image["height"]), int(image["width"])), shapes
        notes = finder.describe_unused(found, "are not in the annotations")
        if empty := sum(not shapes for _, shapes in drawings.values()):
            notes += (f"{empty:,} picture(s) have no annotation, so they are all background.",)
        about = {
            "origin": self.path,
            "cover": cover,
            "left_out": tuple(left_out),
            "notes": notes,
        }
        names = list(dict.fromkeys(classes.values()))
        return open_drawings(drawings, names, finder, request, {}, **about)


def _size_first(annotation: Any) -> tuple[bool, float]:
    """Crowds and large objects are painted first, so that what lies on them is kept."""
    return not annotation.get("iscrowd"), -float(annotation.get("area") or 0)
