"""Which example a row or a record is: the fields that name it, and the name that results get."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dbx_lib.data.sources import fields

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
class Identity:
    """The fields of one file, table or record that say which example a row is."""

    name: str | None
    ids: tuple[str, ...]  # they may include `name`
    is_packed: bool

    @classmethod
    def find(cls, present: Collection[str], taken: Collection[str]) -> Self:
        """`taken` are the fields of the picture and the label."""
        titles = sorted(set(present) - set(taken), key=lambda title: (len(title), title))
        letters = {title: re.sub("[^a-z0-9]", "", title.lower()) for title in titles}
        name = fields.find_name(present, taken)
        patterns = _ID_TITLES[:1] if name else _ID_TITLES
        found = (tuple(t for t in titles if pattern.fullmatch(letters[t])) for pattern in patterns)
        is_packed = PACKED_NAME in present and PACKED_FILE in present
        return cls(name=name, ids=next(filter(None, found), ()), is_packed=is_packed)

    @property
    def own_name(self) -> str | None:
        """The field that `leave_out` and `validation_groups.pattern` go by."""
        return PACKED_NAME if self.is_packed else self.name

    def further_fields(self) -> list[str]:
        """What `describe` reads beside `name`."""
        return [*self.ids, *[PACKED_NAME, PACKED_FILE] * self.is_packed]

    def describe(self, place: str, get: Callable[[str], Any], path: str | None = None) -> str:
        """Such as `17 (row 3 of a.parquet)`, or `b.jpg (row 3 of a.parquet, image_id 17)`."""
        if self.is_packed and (before := as_name(get(PACKED_FILE))):
            return before
        ids = {title: text for title in self.ids if (text := as_name(get(title)))}
        name = path or (self.name and as_name(get(self.name))) or next(iter(ids.values()), "")
        place += "".join(f", {title} {text}" for title, text in ids.items() if text != name)
        return f"{name} ({place})" if name else place


def as_name(cell: Any) -> str:
    """Empty for a null, and for a cell that holds several values."""
    if isinstance(cell, list | dict) or (isinstance(cell, np.ndarray) and cell.size != 1):
        return ""
    if isinstance(cell, bytes):
        text = cell[:_LONGEST_NAME].decode(errors="replace")
        is_uuid = len(cell) == 16 and ("\ufffd" in text or not text.isprintable())
        return cell.hex() if is_uuid else text
    return fields.as_text(cell)
