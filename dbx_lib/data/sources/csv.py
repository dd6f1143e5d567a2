"""Pictures in a folder, with their labels in a sheet."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dbx_lib.config.schema import Location
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.data.formats.sheet import Sheet, folded, read_sheet
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.base import MaskSettings, Request, Source, several_labels
from dbx_lib.data.sources.files import FileSource, PictureFinder
from dbx_lib.data.sources.lists import listed_files
from dbx_lib.data.stated import Where, columns_of_splits, group_rank
from dbx_lib.errors import InputError
from dbx_lib.targets import Target
from dbx_lib.targets.classes import OneClass
from dbx_lib.targets.index import LabelCells, Row, only_row, plain
from dbx_lib.targets.masks import Mask
from dbx_lib.targets.sets import ClassSet


@dataclass(frozen=True, kw_only=True)
class Csv(MaskSettings):
    type: Literal["csv"] = "csv"  # a sheet with a row for each picture file
    path: Location  # the CSV file
    image_column: str = "image"  # the column of the pictures' names
    label_column: str | tuple[str, ...] = "label"  # the column of labels, or a list of several
    label_separator: str | None = None  # for `multilabel`, what stands between a cell's names
    root: Location | None = None  # the folder to find the pictures in; by default the sheet's
    list: Location | None = None  # a text file that names the pictures to use, one on each line

    def open(self, request: Request) -> Source:
        titles = self._label_titles(request)
        extra = [request.group_column] if request.group_column else []
        sheet = read_sheet(self.path, [self.image_column, *titles, *extra, *request.where.columns])
        image = _place(sheet, self.image_column, "image_column")
        places = [_place(sheet, title, "label_column") for title in titles]
        further = _further_columns(sheet, [image, *places])
        further |= {title: _place(sheet, title, "validation_groups.column") for title in extra}
        finder = PictureFinder(self.root or posixpath.dirname(self.path), "root")
        rows, left_out = self._choose(sheet, image, finder, request.where)
        firsts = {name: own[0][1] for name, own in rows.items()}
        for title in extra:
            for name, where, row in ((n, *one) for n, own in rows.items() for one in own):
                if row[further[title]] != firsts[name][further[title]]:
                    raise InputError(f"{where} gives {name} a second '{title}'. Give it one.")
        names = sorted(rows)  # so that sorting the sheet changes nothing
        pictures = [[(at, [row[n] for n in places]) for at, row in rows[name]] for name in names]
        titles, is_listed = (
            [sheet.titles[n] for n in places],
            not isinstance(self.label_column, str),
        )
        cells = LabelCells(
            self.path, titles, pictures, is_listed, self.label_separator, request.is_literal
        )
        target = request.target if request.label_kind else _guess_target(cells)
        labels = None if target.per_pixel else target.read_sheet(cells, request.class_names)
        masks = [] if labels else [_mask_of(own, finder) for own in pictures]
        unused = finder.describe_unused([*names, *masks], "are not in the sheet")
        source = _Listed.of(
            finder.files(names),
            None if labels else finder.files(masks),
            labels=labels,
            left_out=tuple(left_out),
            notes=(() if self.list or self.where else unused)
            + (target.doubt(labels) if labels else ()),
            columns=tuple(title for title in further if further[title] not in (image, *places)),
            further={title: [firsts[name][n] for name in names] for title, n in further.items()},
        )
        # Unlike a folder's name, a label can be edited without changing the list of files.
        digest = hashlib.sha256(source.listing_digest.encode())
        if labels:
            labels.add_to(digest)
        return replace(source, listing_digest=digest.hexdigest())

    def _choose(
        self, sheet: Sheet, image: int, finder: PictureFinder, where: Where
    ) -> tuple[Mapping[str, Sequence[Row]], Sequence[str]]:
        """By picture, the rows that `where` and `list` leave; and a message for each lost one."""
        chosen = {title: _place(sheet, title, "where") for title in where.columns}
        listed, left_out = (
            listed_files(self.list, finder.names, finder.folder) if self.list else (None, [])
        )
        rows = defaultdict(list)
        for line, row in sheet.rows:
            if not all(where.takes(title, row[place]) for title, place in chosen.items()):
                continue
            name = row[image] and finder.find(row[image], at := f"Line {line} of {self.path}")
            if not where.takes_file(name or row[image]) or (
                listed is not None and name not in listed
            ):
                continue
            if name:
                rows[name].append((at, row))
            else:
                left_out.append(
                    f"Line {line} of {self.path}, '{row[image]}', names no picture in "
                    f"{finder.folder}. Add the picture, correct 'root', or remove the line."
                )
        return rows, left_out

    def _label_titles(self, request: Request) -> Sequence[str]:
        if not request.wants_labels:
            return []
        if self.label_separator and request.label_kind not in (None, ClassSet.kind):
            raise several_labels()
        return request.check_columns(self.label_column)


def _guess_target(cells: LabelCells) -> type[Target]:
    first = [cell for rows in cells.pictures[:1] for cell in rows[0][1]]
    if len(first) == 1 and has_picture_suffix(first[0]):
        return Mask
    return ClassSet if cells.is_listed or cells.separator else OneClass


def _further_columns(sheet: Sheet, taken: Sequence[int]) -> dict[str, int]:
    """The places of those that may state splits or groups, by their titles or by their cells."""
    places = {title: n for n, title in enumerate(sheet.titles) if title}
    splits = columns_of_splits({t: [row[n] for _, row in sheet.rows] for t, n in places.items()})
    return {
        title: place
        for title, place in places.items()
        if place not in taken
        and (title in splits or group_rank(title) is not None or "fold" in title.lower())
    }


def _place(sheet: Sheet, title: str, setting: str) -> int:
    if (place := sheet.place(title)) is None:
        fields.require(title or " ", setting, list(filter(None, sheet.titles)), sheet.path)
    return place or 0


def _mask_of(rows: Sequence[Row], finder: PictureFinder) -> str:
    where, (cell,) = only_row(rows)
    if not (name := cell and finder.find(cell, where)):
        raise InputError(
            f"{where} has '{cell}', which names no mask in {finder.folder}. Segmentation needs the "
            "name of a mask's file; add it, or correct 'root' or 'label_column'."
        )
    return name


@dataclass(frozen=True, kw_only=True, eq=False)
class _Listed(FileSource):
    further: dict[str, list[str]]  # the cells of the columns that may state splits or groups

    def texts(self, column: str | None) -> Iterable[str]:
        if not column:
            return super().texts(None)
        titles = {folded(title): title for title in self.further}
        fields.require(folded(column), "validation_groups.column", titles, "The sheet")
        return map(plain, self.further[titles[folded(column)]])
