"""Which features or columns of a row hold its picture, its label and its name."""

import difflib
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dbx_lib.data.formats.names import (
    CLUTTER_NAMES,
    SIDECAR_NAMES,
    SIDECAR_SUFFIXES,
    has_picture_suffix,
)
from dbx_lib.data.record import Identity, Shape
from dbx_lib.data.stated import group_rank, may_state_splits
from dbx_lib.errors import InputError
from dbx_lib.targets import TARGETS
from dbx_lib.targets.classes import OneClass, class_in
from dbx_lib.targets.index import Labels
from dbx_lib.targets.masks import Mask

Sides = Sequence[int | str]

_NAMES = ("path", "file_name", "filename", "image/filename", "name", "id")
_SIDES = (("height",), ("width",), ("depth", "channels"))


class MissingFieldError(InputError):
    """The data has no feature or column of the name that was asked for."""


def require(name: str, setting: str, present: Collection[str], path: str) -> None:
    """An empty name asks for nothing: prediction reads no labels."""
    if name not in present and (name or "label" not in setting):
        nearest = difflib.get_close_matches(name, present, n=1, cutoff=0.7)
        raise MissingFieldError(
            f"{path} has no '{name}'. It has: {', '.join(sorted(present)) or 'nothing'}. "
            f"Set '{setting}' to one of those{f', such as {nearest[0]}' if nearest else ''}."
        )


def find_name(present: Collection[str], taken: Collection[str]) -> str | None:
    """The field that tells a person which example this is."""
    return next((name for name in _NAMES if name in present and name not in taken), None)


def find_sides(given: Sides | None, present: Collection[str], path: str) -> Sides | None:
    for side in given or ():
        if isinstance(side, str):
            require(side, "shape", present, path)
    for prefix in () if given else ("", "image/", "image_"):
        found = [next((prefix + n for n in ns if prefix + n in present), "") for ns in _SIDES]
        if all(found[:2]):
            return list(filter(None, found))
    return given


def shape_of(sides: Sides | None, cell: Any, get: Callable[[str], Any]) -> Shape | None:
    """The shape of the picture in `cell`, should it be raw."""
    if sides is None or not isinstance(cell, bytes | np.ndarray):
        return None
    values = [np.ravel(get(side) if isinstance(side, str) else side) for side in sides]
    if not all(v.size == 1 and v.dtype.kind in "iuf" and v[0] >= 1 for v in values):
        return None
    shape = tuple(int(value[0]) for value in values)
    count = len(cell) if isinstance(cell, bytes) else cell.size
    if len(shape) == 2 and isinstance(sides[0], str) and count == 3 * shape[0] * shape[1]:
        return (*shape, 3)
    return shape


def as_text(cell: Any) -> str:
    """A name or an identifier, the same whether it is stored as text or as a number."""
    cell = cell.item() if isinstance(cell, np.ndarray | np.generic) and cell.size == 1 else cell
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, float):
        return "" if cell != cell else repr(cell).removesuffix(".0")
    return "" if cell is None else str(cell)


def renamed(column: str) -> str:
    """What packed data calls a column of groups that has the title of one of its own fields."""
    return f"{column}_before_packing"


def stored_as(column: str, present: Collection[str]) -> str:
    return renamed(column) if renamed(column) in present else column


def require_name(name: str | None, present: Collection[str], path: str) -> str:
    if name is None:
        raise InputError(
            f"{path} has no names for validation_groups.pattern. Also give the 'column' to search, "
            f"one of: {', '.join(sorted(present))}."
        )
    require(name, "validation_groups.column' or 'where", present, path)
    return name


# Packed data keeps what its examples were called: in lists and patterns, and in results.
PACKED_NAME, PACKED_FILE = "dbx_lib_name", "dbx_lib_file"
# Not a patient, a class or a category, which many examples share.
_THING = (
    "(image|img|picture|pic|photo|frame|tile|patch|scan|scene|slide|file|sample|example|record|row"
    "|item|instance|asset|unique|tfds|imagesource)"
)
# For a title's letters and digits, in lower case. The first pattern that fits any title is used.
_ID_TITLES = (
    re.compile(f"{_THING}?(id|uid|uuid|guid|identifier)"),
    re.compile(f"{_THING}(name|filename|path|key|number|index)|file|fname|key|name|path"),
)
_LONGEST_NAME = 1000


@dataclass(frozen=True, kw_only=True)
class IdFields:
    """The fields of one file, table or record that say which example a row is."""

    name: str | None
    ids: tuple[str, ...]  # they may include `name`
    is_packed: bool

    @classmethod
    def find(cls, present: Collection[str], taken: Collection[str]) -> Self:
        """`taken` are the fields of the picture and the label."""
        titles = sorted(set(present) - set(taken), key=lambda title: (len(title), title))
        letters = {title: re.sub("[^a-z0-9]", "", title.lower()) for title in titles}
        name = find_name(present, taken)
        patterns = _ID_TITLES[:1] if name else _ID_TITLES
        found = (tuple(t for t in titles if pattern.fullmatch(letters[t])) for pattern in patterns)
        is_packed = PACKED_NAME in present and PACKED_FILE in present
        return cls(name=name, ids=next(filter(None, found), ()), is_packed=is_packed)

    @property
    def own_name(self) -> str | None:
        """The field that `leave_out` and `validation_groups.pattern` go by."""
        return PACKED_NAME if self.is_packed else self.name

    def further_fields(self) -> list[str]:
        """What `identify` reads beside `name`."""
        return [*self.ids, *[PACKED_NAME, PACKED_FILE] * self.is_packed]

    def identify(self, place: str, get: Callable[[str], Any], path: str | None = None) -> Identity:
        """Such as `17 (row 3 of a.parquet)`, or `b.jpg (row 3 of a.parquet, image_id 17)`."""
        if self.is_packed and (before := as_name(get(PACKED_FILE))):
            return Identity.parse(before)
        ids = {title: text for title in self.ids if (text := as_name(get(title)))}
        name = path or (self.name and as_name(get(self.name))) or next(iter(ids.values()), "")
        place += "".join(f", {title} {text}" for title, text in ids.items() if text != name)
        return Identity(name, place) if name else Identity(place)


def as_name(cell: Any) -> str:
    """Empty for a null, and for a cell that holds several values."""
    if isinstance(cell, list | dict) or (isinstance(cell, np.ndarray) and cell.size != 1):
        return ""
    if isinstance(cell, bytes):
        text = cell[:_LONGEST_NAME].decode(errors="replace")
        is_uuid = len(cell) == 16 and ("\ufffd" in text or not text.isprintable())
        return cell.hex() if is_uuid else text
    return as_text(cell)


def stating_fields(present: Collection[str], taken: Collection[str]) -> list[str]:
    """Those whose titles suggest splits or groups."""
    return [
        title
        for title in present
        if title not in taken and (may_state_splits(title) or group_rank(title) is not None)
    ]


NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_CLUTTER_NAMES = "|".join(map(re.escape, (*CLUTTER_NAMES, *SIDECAR_NAMES)))
_CLUTTER_SUFFIXES = "|".join(map(re.escape, SIDECAR_SUFFIXES))
# Spark's `binaryFile` loads whatever lies among the pictures.
CLUTTER_PATH = f"(?i)(/({_CLUTTER_NAMES})|{_CLUTTER_SUFFIXES})$"


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Which columns of one file or table hold what."""

    image: str
    labels: tuple[str, ...]
    labels_are_folders: bool  # their one column holds each picture's path, as in `binaryFile`
    id_fields: IdFields
    sides: Sides | None

    @property
    def are_binary_files(self) -> bool:
        return (self.image, self.id_fields.name) == ("content", "path")

    def all(self) -> list[str]:
        """Their bytes decide the order of training, so stored runs need this list to stay."""
        named = (self.image, *self.labels, self.id_fields.name, *(self.sides or ()))
        return list(dict.fromkeys(name for name in named if name and isinstance(name, str)))

    def with_ids(self) -> list[str]:
        return list(dict.fromkeys([*self.all(), *self.id_fields.further_fields()]))

    def label_in(self, row: dict[str, Any]) -> Any:
        cell, *more = map(row.get, self.labels)
        if more:
            return None if any(one is None for one in (cell, *more)) else np.array([cell, *more])
        if self.labels_are_folders and isinstance(cell, str):
            return posixpath.basename(posixpath.dirname(cell))
        return cell


@dataclass(frozen=True)
class ColumnChoice:
    image_column: str
    label_column: str | tuple[str, ...]
    shape: Sides | None

    def find(self, present: Collection[str], where: str) -> Columns:
        image, label = self.image_column, self.label_column
        if image == "image" and image not in present and "content" in present:
            image = "content"
        require(image, "image_column", present, where)
        by_folder = (image, label) == ("content", "label") and label not in present
        if by_folder := by_folder and "path" in present:
            label = "path"
        for title in (labels := (label,) if isinstance(label, str) else label):
            require(title, "label_column", present, where)
        return Columns(
            image=image,
            labels=labels,
            labels_are_folders=by_folder,
            id_fields=IdFields.find(present, [image] if by_folder else [image, *labels]),
            sides=find_sides(self.shape, present, where),
        )


def partitions_of(path: str) -> dict[str, str | None]:
    """The columns that Spark moves into folder names, such as `label=cat`."""
    pairs = (part.partition("=") for part in path.split("/")[:-1] if "=" in part)
    return {
        urllib.parse.unquote(name): None if text == NULL_PARTITION else urllib.parse.unquote(text)
        for name, _, text in pairs
    }


def is_whole_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}(\.0)?", text))


class LabelColumn:
    """Reads a column of labels, of the kind that the task wants or that its first cell shows."""

    def __init__(self, kind: str | None, where: str) -> None:
        self._target, self._where = TARGETS[kind] if kind else None, where
        is_indexed = self._target and not self._target.per_pixel
        self._collector = (self._target if self._target and is_indexed else OneClass).collector(
            where
        )
        self._is_settled = bool(is_indexed)
        self.is_complete = False  # whether further cells would tell nothing

    def add(self, cell: Any) -> None:
        if cell is not None and not self._is_settled:
            self.is_complete = _is_mask(cell, self._where, is_wanted=self._target is Mask)
            self._is_settled = True
        if not self.is_complete:
            self._collector.add(cell)

    @property
    def list_length(self) -> int:
        """Of the lists that stand for one class each. Every file must have the same."""
        return getattr(self._collector, "length", 0)

    def result(self) -> Labels | None:
        """None for masks."""
        return None if self.is_complete or self._target is Mask else self._collector.result()


def _is_mask(cell: Any, where: str, *, is_wanted: bool) -> bool:
    is_array = isinstance(cell, np.ndarray) and cell.size > 1
    try:
        value = class_in(cell)
        is_mask = isinstance(cell, str) and has_picture_suffix(cell)
    except ValueError:
        value, is_mask = cell, is_array or isinstance(cell, bytes)
    may_be_mask = is_mask or is_array or (isinstance(cell, str) and re.search("[./]", cell))
    if is_wanted and not may_be_mask:
        raise InputError(
            f"{where} holds {repr(value)[:60]}, but segmentation needs a mask: an image file, an "
            "array or a path. Name the one that has the masks, or set task.type to classification."
        )
    return is_mask or is_wanted
