"""The names by which a user can list examples, and the training data without those listed."""

import hashlib
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dbx_lib import storage
from dbx_lib.config.schema import Location
from dbx_lib.data.formats.clutter import has_picture_suffix
from dbx_lib.data.formats.sheet import read_sheet
from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.data.sources.files import FileSource
from dbx_lib.data.sources.tiles import Tiles
from dbx_lib.data.split import Split
from dbx_lib.errors import InputError

LeaveOut = Location | tuple[str, ...]  # a file of names, or the names
NAME_COLUMN = "file"
_NUMBERED = re.compile(r"example \d+ of [0-9a-f]{8}")
_PLACE = re.compile(r" \((?:row|record) \d+ of .*\)$")  # after a name in the table of `predict`


def pictures_of(split: Split) -> Source:
    """A list names whole pictures, and not their tiles."""
    return split.source.whole if isinstance(split.source, Tiles) else split.source


def with_pictures(whole: Split, positions: np.ndarray, overlap: float | None = None) -> Split:
    """Only those. Tiles keep their overlap, unless another is given."""
    if not isinstance(source := whole.source, Tiles):
        return replace(whole, source=Subset.of(source, positions))
    overlap = source.overlap if overlap is None else overlap
    return replace(whole, source=source.of_pictures(positions, overlap))


def name_examples(split: Split) -> list[str]:
    """By position among the pictures. One without a name that is its alone is numbered."""
    source = pictures_of(split)
    try:
        names = list(source.texts(None))
    except InputError:
        names = [""] * len(source)
    counts = Counter(names)
    # Numbers would mean other examples in other data, so they say which data they are of.
    parts = ["names_and_sizes", *["content"] * (source is split.source)]
    data = _digest([split.fingerprint.get(part) for part in parts])[:8]
    return [
        name if name and counts[name] == 1 else f"example {number} of {data}"
        for number, name in enumerate(names)
    ]


def is_numbered(name: str) -> bool:
    return bool(_NUMBERED.fullmatch(name))


def _read_list(given: LeaveOut) -> tuple[Sequence[str], int]:
    """The names, and how many more rows say that they are of another split."""
    if not isinstance(given, str):
        return given, 0
    if has_picture_suffix(given) or storage.is_folder(given):
        raise InputError(
            f"leave_out, {given}, is no list. Name a CSV or .txt file, such as an audit's "
            "leave_out.csv, or write the names in brackets, such as [cat/1.jpg]."
        )
    if given.lower().endswith(".txt"):
        return [*filter(str.strip, storage.read_text(given, "leave_out list").splitlines())], 0
    sheet = read_sheet(given, [NAME_COLUMN])
    if (place := sheet.place(NAME_COLUMN)) is None:
        raise InputError(
            f"leave_out, {given}, has no column '{NAME_COLUMN}'. Give it that header, or list one "
            "name on each line of a .txt file."
        )
    rows, side = [row for _, row in sheet.rows if row[place]], sheet.place("split")
    # Rows copied from an audit. A test picture may have the name of a training picture.
    own = [row for row in rows if side is None or row[side] not in ("validation", "test")]
    return [row[place] for row in own], len(rows) - len(own)


def _spelling(name: str) -> str:
    """The same after a spreadsheet or another system has had the name."""
    name = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return posixpath.normpath(name.strip().removeprefix("'").replace("\\", "/"))


def _find(split: Split, listed: Sequence[str]) -> np.ndarray:
    """Their positions among the pictures."""
    source, names, places = pictures_of(split), name_examples(split), defaultdict(list)
    for position, name in enumerate(names):
        places[_spelling(name)].append(position)
    # A name may start at any folder above the source's, as those in a user's own sheet often do.
    above = _spelling(source.images.folder).split("/") if isinstance(source, FileSource) else []
    starts = ["", *("/".join([*above[level:], ""]) for level in range(len(above)))]

    def key_of(name: str) -> str:
        forms = _spelling(name), _spelling(_PLACE.sub("", name))
        keys = (form.removeprefix(start) for form in forms for start in starts)
        return next((key for key in keys if key in places), name)

    wanted = {name: key_of(name) for name in listed}
    if unknown := [name for name, key in wanted.items() if key not in places]:
        raise InputError(
            f"leave_out has {len(unknown):,} name(s) that train_data lacks, such as "
            f"'{unknown[0]}'. Remove them, or write them as `dbx-lib audit` does for this data, "
            f"such as '{names[0]}'."
        )
    return np.unique(np.array([n for key in wanted.values() for n in places[key]], np.int64))


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Positions among the training data's pictures."""

    trained: np.ndarray
    held: np.ndarray
    left_out: np.ndarray
    spared: int = 0  # how many were listed, but are held out

    def describe(self) -> str:
        text = f"leave_out: training without {len(self.left_out):,} example(s)."
        return text + bool(self.spared) * (
            f" {self.spared:,} more are validation or test examples, which stay, so that scores "
            "can be compared."
        )

    @property
    def fingerprint(self) -> dict[str, object]:
        digest = _digest(self.left_out.tolist())[:16]
        return {"examples": len(self.left_out), "names_and_sizes": digest, "content": digest}


def find_parts(
    whole: Split, given: LeaveOut | None, fraction: float | None, fold: int | None
) -> Parts:
    """Validation is held out first, so that a list does not change it."""
    source, nothing = pictures_of(whole), np.zeros(0, np.int64)
    kept, held = source.held_out(fraction, fold) if fraction else (np.arange(len(source)), nothing)
    names, elsewhere = _read_list(given or ())
    listed = _find(whole, names) if names else nothing
    left_out = np.intersect1d(kept, listed)
    if len(left_out) and len(left_out) == len(kept):
        raise InputError(
            "leave_out lists every training example, as an audit's labels.csv does. Keep only the "
            "rows that you mean to leave out."
        )
    trained, spared = np.setdiff1d(kept, listed), len(listed) - len(left_out) + elsewhere
    return Parts(trained=trained, held=held, left_out=left_out, spared=spared)


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
