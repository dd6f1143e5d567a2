"""Boxes in Pascal VOC's format, which labelImg and CVAT write too: an XML file for each picture."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple
from xml.etree import ElementTree

from dbx_lib import storage
from dbx_lib.config.schema import Location
from dbx_lib.data.formats.names import is_clutter
from dbx_lib.data.sources.base import Request, Source, SourceSettings
from dbx_lib.data.sources.boxed import open_boxes
from dbx_lib.data.sources.files import PictureFinder
from dbx_lib.data.sources.lists import listed_files
from dbx_lib.data.spark_jobs import in_threads
from dbx_lib.errors import InputError
from dbx_lib.targets.box_index import Box
from dbx_lib.targets.classes import class_in, sort_classes

_PICTURES, _MOST_BYTES = "jpegimages", 64 << 20


class _Annotation(NamedTuple):
    file: str
    written: str  # the picture's name, as it says
    boxes: list[Box]
    problem: str | None = None


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: ElementTree.Element, path: str, default: str = "") -> float:
    return float((_text(element, path) or default).replace(",", "."))


def _read(folder: str, file: str) -> _Annotation | None:
    """None for XML of another kind, such as a GeoTIFF's sidecar."""
    path = storage.join(folder, file)
    try:
        root = ElementTree.fromstring(
            storage.read_text(path, "annotation", limit=_MOST_BYTES).strip()
        )
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            return None
        frame = _number(root, "size/width", "0"), _number(root, "size/height", "0")
        boxes = [
            Box(
                _text(one, "name"),
                [_number(one, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")],
                _text(one, "difficult").lower() in ("1", "true"),
                frame,
            )
            for one in root.iter("object")
        ]
        if not all(box.label for box in boxes):
            raise ValueError("an object has no name")
    except InputError as error:
        return _Annotation(file, "", [], str(error))
    except (ElementTree.ParseError, ValueError, OverflowError) as error:
        problem = f"{path} cannot be read ({error}). Give each object a name and a whole bndbox."
        return _Annotation(file, "", [], problem)
    return _Annotation(file, _text(root, "filename"), boxes)


def _counts_from_one(boxes: Iterable[Box]) -> bool:
    """The challenge names a box's first and last pixel, from 1. Many tools write edges, from 0."""
    corners = [[*box.numbers] for box in boxes]
    return all(min(own) >= 1 and not any(x % 1 for x in own) for own in corners)


def _from_zero(box: Box) -> Box:
    left, top, right, bottom = box.numbers
    has_area = left < right and top < bottom  # or it is a stray click, and not one pixel
    return box._replace(numbers=[left - has_area, top - has_area, right, bottom])


@dataclass(frozen=True, kw_only=True)
class Voc(SourceSettings):
    label_kinds: ClassVar[tuple[str, ...]] = ("boxes",)

    type: Literal["voc"] = "voc"  # pictures, each with an XML file of boxes as in Pascal VOC
    path: Location  # the folder that has the XML files, at any depth
    images: Location | None = None  # the folder of pictures; by default JPEGImages, or else `path`
    list: Location | None = None  # a text file that names the pictures to use, one on each line

    def _pictures(self) -> str:
        for home in (self.path, posixpath.dirname(self.path)):
            is_searched = (
                home == self.path or posixpath.basename(self.path).lower() == "annotations"
            )
            for name in storage.list_names(home) if is_searched else ():
                if name.lower() == _PICTURES:
                    return storage.join(home, name)
        return self.path

    def open(self, request: Request) -> Source:
        """All files are read, so that every list gets the same classes and the same corners."""
        finder = PictureFinder(self.images or self._pictures(), "images" if self.images else "path")
        listed = storage.walk_files(self.path, skip=is_clutter)
        files = [file.name for file in listed if file.name.lower().endswith(".xml")]
        found = [*filter(None, in_threads(lambda file: _read(self.path, file), files))]
        if not found:
            raise InputError(f"{self.path} holds no XML file of Pascal VOC. Check the path.")
        by_picture, left_out = dict[str, _Annotation](), []
        for one in found:
            # Renaming both files leaves the old name inside, so the XML's own name comes first.
            stem, where = posixpath.splitext(one.file)[0], storage.join(self.path, one.file)
            spellings = filter(None, (stem, posixpath.basename(stem), one.written))
            if name := next(filter(None, (finder.find(own, where) for own in spellings)), None):
                if (first := by_picture.setdefault(name, one)) is not one:
                    raise InputError(f"{first.file} and {where} are both about {name}. Remove one.")
            elif not self.list:
                left_out.append(
                    f"{where} has no picture in {finder.folder}. Add it, or give 'images'."
                )
        notes = () if self.list else finder.describe_unused(by_picture, "have no XML file")
        names = set(by_picture)
        if self.list:
            names, left_out = listed_files(self.list, finder.names, finder.folder)
            left_out += [
                f"{name}, which {self.list} names, has no XML file in {self.path}. Add one, even "
                "if it has no object."
                for name in sorted(names - by_picture.keys())
            ]
        chosen = {name: one for name, one in by_picture.items() if name in names}
        left_out += [one.problem for one in chosen.values() if one.problem]
        every = [box for one in found for box in one.boxes]
        placed = _from_zero if _counts_from_one(every) else lambda box: box
        return open_boxes(
            {name: [*map(placed, one.boxes)] for name, one in chosen.items() if not one.problem},
            finder,
            request,
            origin=self.path,
            classes=sort_classes(str(class_in(box.label)) for box in every),
            left_out=tuple(left_out),
            notes=notes,
        )
