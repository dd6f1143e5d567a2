"""Finds the sheets that label a folder's pictures, and the pictures that they name."""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dbx_lib import storage
from dbx_lib.data.formats.sheet import Sheet, read_sheet
from dbx_lib.data.sources.files import PictureFinder
from dbx_lib.errors import InputError
from dbx_lib.tools.init import columns, folders
from dbx_lib.tools.init.columns import Choice, Evidence
from dbx_lib.tools.init.findings import Keys, LayoutFindings, Sources
from dbx_lib.tools.init.folders import IMAGES, MASKS, SPLITS, is_picture, split_of, words
from dbx_lib.tools.init.listings import Listing
from dbx_lib.tools.init.quoting import as_argument

SUFFIXES = (".csv", ".tsv")
_HOMES = ("annotations", "labels", "meta", "metadata")  # of sheets, beside the pictures' folder
_USUAL_NAMES = ("train", "val", "valid", "validation", "test", "labels", "_classes", "metadata")
_BOXES, _RUN_LENGTHS = {"xmin", "bbox"}, {"encodedpixels", "rle", "rlemask", "maskrle"}
_MOST_READ, _ROWS_TRIED = 12, 200

Finders = Callable[[str], PictureFinder]


@dataclass(frozen=True, kw_only=True)
class _Reading:
    sheet: Sheet
    cells: dict[str, list[str]]
    root: str
    image_column: str
    pictures: list[str]  # each row's file, below the root
    choices: list[Choice]

    @property
    def evidence(self) -> int:
        return self.choices[0].evidence if self.choices else 0

    def source(self, labels: Keys) -> Keys:
        keys = {"type": "csv", "path": self.sheet.path, "root": self.root}
        return keys | {"image_column": self.image_column} | labels


def find_sheets(
    folder: str, findings: LayoutFindings, least: Evidence = Evidence.REPEATS
) -> Sources:
    """Nothing, unless a sheet names pictures, and has labels with at least this evidence."""
    inner = [n for n in folders.subfolders(folder) if n.lower() in _HOMES or split_of(n)]
    names = [
        posixpath.join(home, name)
        for home in ("", *inner)
        for name in storage.list_names(storage.join(folder, home))
        if name.lower().endswith(SUFFIXES) and name[0] != "." and "submission" not in name.lower()
    ]
    keys = {storage.join(folder, name): split_of(name) for name in names[:_MOST_READ]}
    return _read_all(keys, folder, findings, least)


def read_given_sheet(path: str, findings: LayoutFindings) -> Sources:
    """With `train.csv` come the sheets beside it whose names differ only in the split."""
    folder, name = posixpath.split(path)
    is_train = split_of(name) == "train_data"
    keys = {path: "train_data" if is_train else None}
    for other in storage.list_names(folder) if is_train else ():
        if (key := split_of(other)) not in (None, "train_data") and _rest(other) == _rest(name):
            keys[storage.join(folder, other)] = key
    if posixpath.basename(folder).lower() in _HOMES and not any(
        map(is_picture, folders.first_files(folder))
    ):
        folder = posixpath.dirname(folder)
    # The source itself says best what a sheet lacks.
    plain = {"train_data": {"type": "csv", "path": path}}
    return _read_all(keys, folder, findings, Evidence.REPEATS) or plain


def _rest(name: str) -> set[str]:
    return words(name).difference(*SPLITS.values())


def _read_all(
    keys: dict[str, str | None], folder: str, findings: LayoutFindings, least: Evidence
) -> Sources:
    finders = functools.cache(lambda root: PictureFinder(root, "root"))
    readings: dict[str | None, list[_Reading]] = {}
    for path, key in keys.items():
        if reading := _read(path, key, folder, finders):
            readings.setdefault(key, []).append(reading)
    rivals = [r for r in readings.get("train_data", []) if r.evidence >= least] or [
        r for r in readings.get(None, []) if r.evidence >= least
    ]
    if not rivals:
        return {}
    train = _choose(rivals)
    if least > Evidence.REPEATS and _names_few(train):
        return {}
    labels = train.choices[0].keys(train.cells)
    found = {"train_data": train.source(labels)}
    findings.assume(
        f"The column {train.image_column!r} of {train.sheet.path} names pictures in {train.root}."
    )
    columns.explain_labels(found["train_data"], train.cells, findings)
    for key in list(SPLITS)[1:]:
        others = [r for r in readings.get(key, []) if _has_labels(r.cells, train.choices[0])]
        if others:
            found[key] = _choose(others, labels).source(labels)
        elif key in readings:
            findings.leave_out(readings[key][0].sheet.path)
    return _divide(train, found, findings)


def _names_few(reading: _Reading) -> bool:
    """Such as a list of corrections, beside folders that label all the pictures."""
    named, files = len({*reading.pictures}), sum(map(is_picture, folders.walk(reading.root)))
    return (4 if reading.evidence == Evidence.MASKS else 2) * named < files


def _has_labels(cells: columns.Columns, choice: Choice) -> bool:
    values = {cell for title in choice.titles for cell in cells.get(title, ())}
    return cells.keys() >= set(choice.titles) and not values <= {"", "-1"}


def _choose(rivals: list[_Reading], labels: Keys | None = None) -> _Reading:
    def merit(reading: _Reading) -> tuple[int, bool]:
        name = folders.stem(posixpath.basename(reading.sheet.path)).lower()
        return 0 if labels else reading.evidence, name in _USUAL_NAMES

    best = [reading for reading in rivals if merit(reading) == max(map(merit, rivals))]
    sources = [
        reading.source(keys)
        for reading in best
        for keys in ([labels] if labels else [c.keys(reading.cells) for c in reading.choices])
    ]
    if len(sources) > 1:
        shown = "".join(f"\n  dbx-lib init {as_argument(source)}" for source in sources[:6])
        raise InputError(
            f"Several columns or sheets could hold the labels of the pictures in {best[0].root}. "
            f"Give the source that you mean:{shown}"
        )
    return best[0]


def _divide(train: _Reading, found: Sources, findings: LayoutFindings) -> Sources:
    """By a column of splits, or by the pictures' folders. A source reads all of a sheet's rows."""
    cells, homes = train.cells, [name.partition("/")[0] for name in train.pictures]
    split = columns.split_column(cells) or columns.split_column({"": homes})
    if split and len(set(split[1])) > 1:
        origin = f"column {split[0]!r}" if split[0] else "picture's folder"
        findings.assume(f"The {origin} says which split each row belongs to.")
        whole = found.pop("train_data")
        for key in (key for key in SPLITS if key in split[1] and key not in found):
            rows = [row for row, own in zip(train.sheet.rows, split[1], strict=True) if own == key]
            part = columns.columns_of(Sheet(train.sheet.path, train.sheet.titles, rows))
            cells = part if key == "train_data" else cells
            if key == "train_data" or _has_labels(part, train.choices[0]):
                listing = Listing([row for _, row in rows], train.sheet.titles)
                found[key] = whole | {"path": listing}
            else:
                findings.leave_out(f"The sheet's {key.removesuffix('_data')} split")
    columns.find_groups(cells, cells[train.image_column], findings)
    return {key: found[key] for key in SPLITS if key in found}


def note_groups(source: Keys, findings: LayoutFindings) -> None:
    """For a sheet whose columns the user has named."""
    image = source.get("image_column", "image")
    cells = columns.columns_of(read_sheet(source["path"], [image]))
    columns.find_groups(cells, cells.get(image, ()), findings)


def _find(finder: PictureFinder, cell: str) -> str | None:
    with contextlib.suppress(InputError):  # it fits two files, so another root may be better
        return finder.find(cell, "") if cell else None
    return None


def _roots(path: str, key: str | None, folder: str) -> list[str]:
    """The narrowest first, since splits may reuse their pictures' names."""
    images = folders.folder_of_pictures(folder, IMAGES)
    own = [
        storage.join(home, name)
        for home in filter(None, (folder, images))
        for name in folders.subfolders(home)
        if split_of(name) == (key or "train_data") and not words(name).intersection(MASKS)
    ]
    return list(dict.fromkeys(filter(None, (*own, images, posixpath.dirname(path), folder))))


def _read(path: str, key: str | None, folder: str, finders: Finders) -> _Reading | None:
    try:
        cells = columns.columns_of(sheet := read_sheet(path, []))
    except InputError:
        return None
    step = len(sheet.rows) // _ROWS_TRIED + 1
    tried = {title: set(column[::step]) - {""} for title, column in cells.items()}
    best: tuple[tuple[int, int], str, dict[str, set[str]]] = (0, 0), "", {}
    for root in _roots(path, key, folder):
        with contextlib.suppress(InputError):  # it holds no pictures
            finder = finders(root)
            found = {t: {_find(finder, cell) or "" for cell in own} for t, own in tried.items()}
            files = {title: set(filter(is_picture, own)) for title, own in found.items()}
            files = {t: own for t, own in files.items() if 2 * len(own) > len(tried[t])}
            named = sum(any(map(is_picture, tried[title])) for title in files)
            if (merit := (max(map(len, files.values()), default=0), named)) > best[0]:
                best = merit, root, files
    _, root, files = best
    titles = {"".join(filter(str.isalpha, title.lower())) for title in cells}
    if not files or titles & _BOXES or any("bbox" in title for title in titles):
        return None
    if titles & _RUN_LENGTHS:
        raise InputError(
            f"{path} holds masks as run lengths, which no source reads from a sheet. Save them as "
            "PNG files, and give their folder as --masks DIR."
        )
    masks = _mask_columns(files, tried)
    image = max(
        [title for title in files if title not in masks] or files,
        key=lambda t: (any(map(is_picture, tried[t])), len(files[t]), bool(words(t) & {*IMAGES})),
    )
    choices = [Choice(Evidence.MASKS, (title,)) for title in masks if title != image]
    pictures = [_find(finders(root), cell) or "" for cell in cells[image]]
    if not choices:
        homes = [posixpath.basename(posixpath.dirname(name)) for name in pictures]
        others = {t: own for t, own in cells.items() if t != image and not is_picture(own[0])}
        others.pop((columns.split_column(others) or [""])[0], None)
        choices = columns.likeliest_labels(others, homes)
    return _Reading(
        sheet=sheet, cells=cells, root=root, image_column=image, pictures=pictures, choices=choices
    )


def _mask_columns(files: dict[str, set[str]], tried: dict[str, set[str]]) -> Sequence[str]:
    named = [title for title in files if all(map(is_picture, tried[title]))]
    by_title = [title for title in named if words(title).intersection((*MASKS, "seg", "target"))]
    by_files = [title for title in named if words(min(files[title])).intersection(MASKS)]
    return (by_title or by_files) if len(files) > 1 else []
