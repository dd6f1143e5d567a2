"""Boxes in YOLO's format: a text file for each picture, and a YAML file for classes and splits."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from dbx_lib import storage
from dbx_lib.config.document import read_document
from dbx_lib.config.schema import Location
from dbx_lib.data.formats.names import is_clutter
from dbx_lib.data.sources.base import Request, Source, SourceSettings
from dbx_lib.data.sources.boxed import open_boxes
from dbx_lib.data.sources.files import PictureFinder
from dbx_lib.data.sources.lists import listed_files, stem_of
from dbx_lib.data.spark_jobs import in_threads
from dbx_lib.data.stated import split_named
from dbx_lib.errors import InputError
from dbx_lib.targets.box_index import SHARES, Box

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_LEVELS_ABOVE, _MOST_SHARE = 2, 1.5
_IMAGES = re.compile(r"(.*/)images(/.*|)", re.IGNORECASE)


class Description(NamedTuple):
    """What a data.yaml says."""

    names: dict[int, str]
    places: dict[str, list[str]]  # by split: folders, or files that list pictures
    has_keypoints: bool = False


def describe(path: str) -> Description:
    document = {str(key).lower(): value for key, value in read_document(path).items()}
    given: Any = document.get("names") or {}
    try:
        names = {
            int(n): str(x)
            for n, x in (given.items() if isinstance(given, dict) else enumerate(given))
        }
    except (ValueError, TypeError):
        names = {}
    if isinstance(given, str) or len(names) < len(np.atleast_1d(given)) * bool(given):
        raise InputError(f"'names' in {path} must list the classes, or map their numbers to them.")
    top = str(document.get("path") or "")
    places = {
        split: [_locate(str(one), top, posixpath.dirname(path)) for one in np.atleast_1d(entry)]
        for key, entry in document.items()
        if (split := split_named(key)) and entry
    }
    return Description(names, places, "kpt_shape" in document)


def _locate(entry: str, top: str, home: str) -> str:
    """The folders before it are often another machine's, so ever fewer of them are tried."""
    written = posixpath.join(top.replace("\\", "/"), entry.replace("\\", "/"))
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    # The copy beside the file comes first, since the old place may still hold an older one.
    tried = [storage.join(home, *parts[start:]) for start in range(len(parts))]
    tried += [storage.join(posixpath.dirname(home), *parts), *[written] * written.startswith("/")]
    return next(filter(storage.exists, tried), tried[0] if parts else home)


def _names_near(folder: str) -> Description:
    homes = [storage.join(folder, "labels"), _label_place(folder), folder]
    for _ in range(_LEVELS_ABOVE):
        homes.append(posixpath.dirname(homes[-1]))
    for path in filter(storage.exists, (storage.join(h, n) for h in homes for n in _NAME_FILES)):
        if path.endswith(YAML_SUFFIXES):
            return describe(path)
        return Description(dict(enumerate(storage.read_names(path, "classes").values())), {})
    return Description({}, {})


def _label_place(path: str) -> str:
    return _IMAGES.sub(r"\1labels\2", path) if _IMAGES.fullmatch(path) else path


def _around(folders: Sequence[str]) -> str:
    """The deepest folder that holds them all."""
    home = folders[0]
    while not all(f"{folder}/".startswith(f"{home.rstrip('/')}/") for folder in folders):
        if home == (home := posixpath.dirname(home)):
            break
    return home


def _box(line: str, about: Description) -> Box:
    """A class with a centre and the sides, or with an outline, whose box is taken."""
    words = line.split() if len(line.split()) > 1 else re.split("[,;]", line)
    label, *numbers = (float(word.strip(",;").replace(",", ".")) for word in words)
    if len(numbers) in (4, 5) or (about.has_keypoints and numbers[4:]):  # a fifth is a score
        x, y, width, height = numbers = numbers[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(numbers) > 5 and len(numbers) % 2 == 0:
        points = np.reshape(numbers, (-1, 2))
        corners = [*points.min(axis=0), *points.max(axis=0)]
    else:
        raise ValueError("a box is a class, the x and y of its centre, its width and its height")
    if not all(abs(number) <= _MOST_SHARE for number in numbers):
        raise ValueError("the numbers must be shares of the picture's sides, and not pixels")
    if label % 1 != 0 or label < 0 or (about.names and label not in about.names):
        raise ValueError(f"{label:g} is not the number of a class")
    return Box(about.names.get(int(label), int(label)), corners, frame=SHARES)


def _read(path: str, about: Description) -> list[Box] | str:
    boxes = []
    try:
        lines = storage.read_names(path, "label file")
    except InputError as error:
        return str(error)
    for number, line in lines.items():
        try:
            boxes += [] if line.startswith("#") or not line.strip(",; \t") else [_box(line, about)]
        except ValueError as error:
            return f"Line {number} of {path}, '{line[:80]}', cannot be read: {error}. Correct it."
    return boxes


@dataclass(frozen=True, kw_only=True)
class Yolo(SourceSettings):
    label_kinds: ClassVar[tuple[str, ...]] = ("boxes",)

    type: Literal["yolo"] = "yolo"  # pictures, each with a text file of boxes as YOLO has them
    path: Location  # the data.yaml, or else one split's folder of pictures
    split: str | None = None  # which of the data.yaml's: train, val or test
    list: Location | None = None  # a text file that names the pictures to use, one on each line

    def _places(self) -> tuple[Description, Sequence[str]]:
        path, inside = self.path, storage.join(self.path, _NAME_FILES[0])
        if not path.lower().endswith(YAML_SUFFIXES):
            if not self.split:
                return _names_near(path), [path]
            path = inside
        about = describe(path)
        split = split_named(self.split) if self.split else next(iter(about.places), None)
        if split not in about.places or (not self.split and len(about.places) > 1):
            raise InputError(
                f"{path} has the splits {', '.join(about.places) or 'none'}. Set 'split' to one of "
                "them, or give the pictures' folder as 'path'."
            )
        if lost := [place for place in about.places[split] if not storage.exists(place)]:
            raise InputError(
                f"The {split} split of {path} is not at {lost[0]}, nor near it. Correct that file, "
                "or give the pictures' folder as 'path'."
            )
        return about, about.places[split]

    def open(self, request: Request) -> Source:
        about, places = self._places()
        lists = [place for place in places if not storage.is_folder(place)]
        homes = [posixpath.dirname(self.path) if own in lists else own for own in places]
        finder = PictureFinder(_around(homes), "path")
        folders = tuple(f"{place}/" for place in places if place not in lists)
        names = {n for n in finder.names if storage.join(finder.folder, n).startswith(folders)}
        left_out = list[str]()
        for path in [*lists, *filter(None, [self.list])]:
            chosen, missing = listed_files(path, finder.names, finder.folder)
            names, left_out = (
                names & chosen if path == self.list else names | chosen,
                left_out + missing,
            )
        texts = {
            stem_of(path := storage.join(home, file.name)): path
            for home in filter(storage.is_folder, {finder.folder, _label_place(finder.folder)})
            for file in storage.walk_files(home, skip=is_clutter)
            if file.name.lower().endswith(".txt")
        }
        stems = {name: stem_of(storage.join(finder.folder, name)) for name in sorted(names)}
        files = {n: texts.get(_label_place(stem)) or texts.get(stem) for n, stem in stems.items()}
        labelled = {name: path for name, path in files.items() if path and request.wants_labels}
        if names and request.wants_labels and not labelled:
            raise InputError(
                f"No picture in {places[0]} has a .txt file of its name, beside it or in a folder "
                "`labels` beside `images`. Check the path."
            )
        found = dict(
            zip(labelled, in_threads(lambda p: _read(p, about), [*labelled.values()]), strict=True)
        )
        notes = []
        if bare := [name for name in files if name not in labelled and request.wants_labels]:
            notes.append(f"{len(bare):,} picture(s) have no label file, such as {bare[0]}.")
        return open_boxes(
            {n: own for n in names if not isinstance(own := found.get(n, []), str)},
            finder,
            request,
            origin=self.path,
            classes=[*dict.fromkeys(name for _, name in sorted(about.names.items()))],
            left_out=(*left_out, *(own for own in found.values() if isinstance(own, str))),
            notes=tuple(notes),
        )
