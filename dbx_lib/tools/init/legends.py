"""Reads the legend that lies beside some data: the names of its labels' numbers or colours."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from dbx_lib import storage
from dbx_lib.data.decode.masks import Colour
from dbx_lib.data.formats.sheet import read_sheet
from dbx_lib.data.sources.drawn import read_json
from dbx_lib.errors import InputError

_FILE = re.compile(
    r"(?i).*(class_?dict.*|classes|class_?names|label_?map|colou?r_?map|colou?rs|legend)\.(csv|tsv|txt)"
    r"|labels\.txt|dataset\.json"
)
_TITLES = (
    ("name", "class name", "class_name", "class_names", "class", "label", "category"),
    ("pixel value", "value", "id", "class_id", "index"),
    *(("r", "red"), ("g", "green"), ("b", "blue"), ("rgb", "color", "colour")),
)
_RGB = r"(?P<rgb>#[0-9a-fA-F]{6}|\d+[ ,\t]+\d+[ ,\t]+\d+)"
_LINES = (
    *(rf"(?P<name>[^:]+):{_RGB}:.*", rf"{_RGB}[\s,]+(?P<name>.+)", rf"(?P<name>.+?)[\s,:]+{_RGB}"),
    *(r"(?P<value>\d+)[\s:,]+(?P<name>.+)", r"(?P<name>.+?)[\s:,]+(?P<value>\d+)", "(?P<name>.+)"),
)
_LEVELS_UP = 4


class Entry(NamedTuple):
    name: str
    value: int | None = None
    colour: Colour | None = None


def _colour(text: str) -> Colour | None:
    found = bytes.fromhex(text[1:]) if text[:1] == "#" else map(int, re.findall(r"\d+", text))
    return colour if len(colour := tuple(found)) == 3 else None


def _entries(path: str) -> Iterator[Entry]:
    if path.lower().endswith(".json"):  # nnU-Net's, in its first and its second form
        for key, own in read_json(path)["labels"].items():
            yield Entry(own, int(key)) if key.isdecimal() else Entry(key, int(own))
    elif path.lower().endswith(".txt"):
        lines = [line for line in storage.read_names(path, "legend").values() if line[0] != "#"]
        lines = lines[
            bool(lines) and {*re.split(r"[\s,:]+", lines[0].lower())} <= {*sum(_TITLES, ())} :
        ]
        lines = lines[lines[:1] == ["__ignore__"] :]  # LabelMe numbers it -1
        # The first form that fits every line, and gives each a name of its own.
        for found in ([re.fullmatch(form, line) for line in lines] for form in _LINES):
            if len({match["name"] for match in found if match}) == len(lines):
                for number, own in enumerate(match.groupdict() for match in found if match):
                    place = None if "rgb" in own else int(own.get("value", number))
                    yield Entry(own["name"], place, _colour(own.get("rgb", "")))
                return
    else:
        sheet = read_sheet(path, [title for titles in _TITLES for title in titles])
        places = [
            next((n for n in map(sheet.place, titles) if n is not None), None) for titles in _TITLES
        ]
        for _, row in sheet.rows:
            name, value, *bands = ("" if place is None else row[place] for place in places)
            numbers = [str(int(float(part.replace(",", ".")))) for part in bands[:3] if part]
            yield Entry(
                name, int(float(value)) if value else None, _colour(" ".join(numbers) or bands[3])
            )


def find_legends(path: str) -> Iterator[tuple[str, list[Entry]]]:
    """In the folder `path` and those above it, the nearest first. One may have no entries."""
    for _ in range(_LEVELS_UP):
        for name in filter(_FILE.fullmatch, storage.list_names(path)):
            entries: list[Entry] = []
            with contextlib.suppress(
                InputError, ValueError, TypeError, LookupError, AttributeError, OverflowError
            ):
                entries = [
                    entry
                    for entry in _entries(storage.join(path, name))
                    if entry.name.lower() not in ("", "total")
                ]
            yield storage.join(path, name), entries
        path = posixpath.dirname(path)
