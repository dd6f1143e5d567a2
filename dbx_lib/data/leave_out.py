"""The names by which a user can list examples, and the training data without those listed."""

import hashlib
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dbx_lib import console, storage
from dbx_lib.config.schema import Location
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.data.formats.sheet import read_sheet
from dbx_lib.data.record import Identity
from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.data.sources.files import FileSource
from dbx_lib.data.sources.sharded import find_ids
from dbx_lib.data.sources.tiles import Tiles
from dbx_lib.data.split import Split
from dbx_lib.errors import InputError

LeaveOut = Location | tuple[str, ...]  # a file of names, or the names
NAME_COLUMN = "file"
_NUMBERED = re.compile(r"example \d+ of [0-9a-f]{8}")


def pictures_of(split: Split) -> Source:
    """A list names whole pictures, and not their tiles."""
    return split.source.whole if isinstance(split.source, Tiles) else split.source


def with_pictures(whole: Split, positions: np.ndarray, overlap: float | None = None) -> Split:
    """Only those. Tiles keep their overlap, unless another is given."""
    if not isinstance(source := whole.source, Tiles):
        return replace(whole, source=Subset.of(source, positions))
    if overlap is not None and whole.target.spans_tiles:
        return replace(whole, source=Subset.of(source.whole, positions))
    overlap = source.overlap if overlap is None else overlap
    return replace(whole, source=source.of_pictures(positions, overlap))


def name_examples(split: Split) -> list[str]:
    """By position among the pictures. One without a name or an id that is its alone is numbered."""
    return [names[0] for names in _all_names(split)]


def _all_names(split: Split) -> Iterator[list[str]]:
    """For each picture, every name that a list may have for it, the best first."""
    source = pictures_of(split)
    try:
        names = list(source.texts(None))
    except InputError:
        names = [""] * len(source)
    counts, id_counts = Counter(names), Counter(ids := find_ids(source))
    # Numbers would mean other examples in other data, so they say which data they are of.
    parts = ["names_and_sizes", *["content"] * (source is split.source)]
    data = _digest([split.fingerprint.get(part) for part in parts])[:8]
    for number, (name, own_id) in enumerate(zip(names, ids, strict=True)):
        has_id = own_id and id_counts[own_id] == 1 and own_id not in counts
        unique = [own_id] if has_id else []
        yield (
            [name, *unique]
            if name and counts[name] == 1
            else [*unique, f"example {number} of {data}"]
        )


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
        return [*storage.read_names(given, "leave_out list").values()], 0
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
    name = unicodedata.normalize("NFC", storage.storable(name))
    return posixpath.normpath(name.strip().removeprefix("'").replace("\\", "/"))


def _find(split: Split, listed: Sequence[str]) -> np.ndarray:
    """Their positions among the pictures."""
    source, names, places = pictures_of(split), [*_all_names(split)], defaultdict(list)
    for position, own in enumerate(names):
        # A packed tile goes by its picture too.
        for name in {*own, *(Identity.parse(name).picture for name in own)}:
            places[_spelling(name)].append(position)
    # A name may start at any folder above the source's, as those in a user's own sheet often do.
    above = _spelling(source.images.folder).split("/") if isinstance(source, FileSource) else []
    starts = ["", *("/".join([*above[level:], ""]) for level in range(len(above)))]

    def key_of(name: str) -> str:
        given = Identity.parse(name)  # the table of `predict` has a place after each name
        forms = _spelling(name), _spelling(given.name if given.place else name)
        keys = (form.removeprefix(start) for form in forms for start in starts)
        return next((key for key in keys if key in places), name)

    wanted = {name: key_of(name) for name in listed}
    if unknown := [name for name, key in wanted.items() if key not in places]:
        raise InputError(
            f"leave_out has {len(unknown):,} name(s) that train_data lacks, such as "
            f"'{unknown[0]}'. Remove them, or write them as `dbx-lib audit` does for this data, "
            f"such as '{names[0][0]}'."
        )
    return np.unique(np.array([n for key in wanted.values() for n in places[key]], np.int64))


def find_listed(whole: Split, given: LeaveOut | None, is_held: np.ndarray) -> np.ndarray:
    """Which pictures the list takes out. Validation is held out first, so no list changes it."""
    is_listed = np.zeros(len(is_held), bool)
    if not given:
        return is_listed
    names, elsewhere = _read_list(given)
    is_listed[_find(whole, names) if names else []] = True
    spared, is_listed = elsewhere + np.sum(is_listed & is_held), is_listed & ~is_held
    if is_listed.any() and (is_listed | is_held).all():
        raise InputError(
            "leave_out lists every training example, as an audit's labels.csv does. Keep only the "
            "rows that you mean to leave out."
        )
    stay = (
        f" {spared:,} more are validation or test examples, which stay, so that scores can be "
        "compared."
    )
    console.say(f"leave_out: training without {is_listed.sum():,} example(s).{stay * bool(spared)}")
    return is_listed


def fingerprint_of(is_listed: np.ndarray) -> dict[str, object]:
    digest = _digest(positions := np.flatnonzero(is_listed).tolist())[:16]
    return {"examples": len(positions), "names_and_sizes": digest, "content": digest}


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
