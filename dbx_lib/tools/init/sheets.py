"""Proposes the sheets that name a folder's pictures, with each column that may label them."""

import contextlib
import functools
import itertools
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from dbx_lib.data.formats.sheet import read_sheet
from dbx_lib.data.stated import SPLITS, TRAIN, split_of, words
from dbx_lib.errors import InputError
from dbx_lib.targets.index import plain
from dbx_lib.tools.init.columns import label_choices
from dbx_lib.tools.init.quoting import list_names
from dbx_lib.tools.init.readings import LESSER, Evidence, Keys, Reading
from dbx_lib.tools.init.tree import IMAGES, MASKS, Folder, is_picture, without_split

SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
_USUAL_NAMES = ("", "labels", "classes", "metadata")  # without any split's word
_RUN_LENGTHS = {"encodedpixels", "rle", "rlemask", "maskrle"}
_MOST_READ, _MOST_IN_A_FOLDER, _MOST_ROOTS = 12, 20, 50


def key_of(name: str) -> str:
    """The same for a file and for a cell that names it."""
    own = name.replace("\\", "/").rpartition("/")[2].casefold()
    return posixpath.splitext(own)[0] if own[-1:].isalpha() or own.endswith(".jp2") else own


@dataclass(frozen=True, kw_only=True)
class Table:
    """A sheet that names pictures."""

    path: str
    split: str | None
    cells: dict[str, list[str]]  # by title
    root: Folder
    image: str  # the column of the pictures
    masks: list[str]
    others: list[str]  # the columns that name no files

    @property
    def count(self) -> int:
        return len({*self.cells[self.image]})

    def source(self, labels: Keys) -> Keys:
        keys = {"type": "csv", "path": self.path, "root": self.root.path}
        return keys | {"image_column": self.image} | labels

    def has_labels(self, labels: Keys) -> bool:
        titles = own if isinstance(own := labels["label_column"], list) else [own]
        values = {cell for title in titles for cell in self.cells.get(title, ())}
        return self.cells.keys() >= {*titles} and not values <= {"", "-1"}

    def choices(self) -> Iterator[tuple[Evidence, Keys]]:
        yield from ((Evidence.MASK_COLUMN, {"label_column": title}) for title in self.masks)
        homes = {
            key_of(name): posixpath.basename(posixpath.dirname(name)) for name in self.root.pictures
        }
        others = {title: self.cells[title] for title in self.others}
        yield from label_choices(
            others, [homes.get(key_of(cell), "") for cell in self.cells[self.image]]
        )


def _read(
    home: Folder, name: str, root: Folder, keys_in: Callable[[Folder], set[str]]
) -> Table | None:
    sheet, known = read_sheet(home.file(name), []), keys_in(root)
    if sheet.rows and any(
        key_of(t) in known and key_of(c) in known
        for t, c in zip(sheet.titles, sheet.rows[0][1], strict=True)
    ):
        sheet = read_sheet(sheet.path, ["column 1"])  # the first row is no header
    cells = {t: [plain(row[n]) for _, row in sheet.rows] for n, t in enumerate(sheet.titles) if t}
    named = {title: {*map(key_of, own)} - {""} for title, own in cells.items()}
    files = [title for title, own in named.items() if 2 * len(own & known) > len(own)]
    if not files or any(
        "bbox" in title.lower() or words(title) in (["xmin"], ["x", "min"]) for title in cells
    ):
        return None
    whole = [title for title in files if "." in max(cells[title]) and is_picture(max(cells[title]))]
    masks = [t for t in whole if {*words(t)} & {*MASKS, "target"}] or [
        t for t in whole if {*words(max(cells[t]))} & {*MASKS}
    ]
    image = max(
        [t for t in files if t not in masks] or files,
        key=lambda t: (t in whole, len(named[t] & known), bool({*words(t)} & {*IMAGES})),
    )
    masks, split = [title for title in masks if title != image], split_of(name) or home.split
    wanted = set().union(*(named[title] for title in (image, *masks)))
    count = len(
        {cell for title in (image, *masks) for cell in cells[title] if key_of(cell) in known}
    )

    def merit(folder: Folder) -> tuple[int, int, bool, bool, int]:
        """The narrowest that has them all, since splits may reuse their pictures' names."""
        is_start = "/" in cells[image][0] and cells[image][0].removeprefix("./") in folder.pictures
        is_other = folder.split not in (None, split or TRAIN) or bool(
            {*words(folder.name)} & {*MASKS}
        )
        return (
            len(wanted & keys_in(folder)),
            min(len(folder.pictures), count),
            not is_other,
            is_start or bool(split and folder.split),
            -len(folder.pictures),
        )

    folder = max(itertools.islice(root.walk(3), _MOST_ROOTS), key=merit)
    others = [title for title in cells if title not in (image, *whole)]
    return Table(
        path=sheet.path,
        split=split,
        cells=cells,
        root=folder,
        image=image,
        masks=masks,
        others=others,
    )


def find_tables(root: Folder, only: Callable[[str], bool] = bool) -> list[Table]:
    """A folder with very many text files has one for each picture."""
    files = [(home, name) for home, name in root.ending(*SUFFIXES) if only(home.file(name))]
    crowds, tables = Counter(home for home, _ in files), list[Table]()
    files = [
        (f, n) for f, n in files if crowds[f] <= _MOST_IN_A_FOLDER and "submission" not in n.lower()
    ]
    keys_in = functools.cache(lambda folder: {*map(key_of, folder.pictures)})
    for home, name in sorted(files, key=lambda file: file[1].lower().endswith(".txt"))[:_MOST_READ]:
        with contextlib.suppress(InputError):  # it is no sheet
            tables += filter(None, [_read(home, name, root, keys_in)])
    return tables


def source_with_classes(part: Folder, classes: Collection[str]) -> Keys | None:
    for table in find_tables(part):
        for title in (title for title, own in table.cells.items() if {*own} <= {*classes}):
            return table.source({"label_column": title})
    return None


def propose(root: Folder, only: Callable[[str], bool] = bool) -> list[Reading]:
    paths = filter(only, (home.file(name) for home, name in root.ending(".csv", ".tsv")))
    faults = [
        f"Found no labels. {path} would need a column that names the pictures in {root.path}, and "
        "another with two or more different labels."
        for path in itertools.islice(paths, 1)
    ]
    found = [*_readings(find_tables(root, only), root)]
    return found or [Reading(fault, Evidence.LAST, 0.4) for fault in faults]


def _readings(tables: list[Table], root: Folder) -> Iterator[Reading]:
    for table in (table for table in tables if table.split in (None, TRAIN) or len(tables) == 1):
        if {"".join(words(title)) for title in table.cells} & _RUN_LENGTHS:
            why = (
                f"{table.path} holds masks as run lengths, which no source reads from a sheet. "
                "Save them as PNG files, and give their folder as --masks DIR."
            )
            yield Reading(why, Evidence.LAST, 1)
            continue
        rest = without_split(table.path)
        others = sorted(
            (t for t in tables if t.split in SPLITS[1:] and t is not table),
            key=lambda t: without_split(t.path) == rest,
        )
        # Of two sheets that say the same, the one for training, or that with the usual name.
        is_whole = not table.split and any(
            t.split == TRAIN and t.cells.keys() == table.cells.keys() for t in tables
        )
        weight = LESSER ** (2 * is_whole + (without_split(key_of(table.path)) not in _USUAL_NAMES))
        for evidence, labels in table.choices():
            used = {t.split or "": t for t in others if t.has_labels(labels)} | {TRAIN: table}
            count = sum(own.count for own in used.values()) * (
                1 + (evidence == Evidence.MASK_COLUMN)
            )
            titles = own if isinstance(own := labels["label_column"], list) else [own]
            spare = [title for title in table.others if title not in titles]
            yield Reading(
                f"{table.path} names the pictures under {table.image!r}, and their labels under "
                f"{list_names(titles)}{f', not {list_names(spare)}' * bool(spare)}.",
                evidence,
                min(1, count / len(root.pictures)),
                {split: used[split].source(labels) for split in SPLITS if split in used},
                weight,
            )
