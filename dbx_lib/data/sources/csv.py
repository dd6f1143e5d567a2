"""Pictures in a folder, with their labels in a sheet."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dbx_lib.config.schema import Location
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.data.formats.sheet import Sheet, read_sheet
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.base import MaskSettings, Request, Source, several_labels
from dbx_lib.data.sources.files import FileSource, PictureFinder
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

    def open(self, request: Request) -> Source:
        titles = self._label_titles(request)
        extra = [request.group_column] if request.group_column else []
        sheet = read_sheet(self.path, [self.image_column, *titles, *extra])
        image = _place(sheet, self.image_column, "image_column")
        places = [_place(sheet, title, "label_column") for title in titles]
        group = _place(sheet, extra[0], "validation_groups.column") if extra else None
        finder = PictureFinder(self.root or posixpath.dirname(self.path), "root")
        rows, groups, left_out = defaultdict(list), dict[str, str](), []
        for line, row in sheet.rows:
            where = f"Line {line} of {self.path}"
            if not (name := row[image] and finder.find(row[image], where)):
                left_out.append(
                    f"{where}, '{row[image]}', names no picture in {finder.folder}. Add the "
                    "picture, correct 'root', or remove the line."
                )
                continue
            rows[name].append((where, [row[place] for place in places]))
            if group is not None and groups.setdefault(name, row[group]) != row[group]:
                raise InputError(f"{where} gives {name} a second '{extra[0]}'. Give it one.")
        names = sorted(rows)  # so that sorting the sheet changes nothing
        pictures = [rows[name] for name in names]
        titles, is_listed = (
            [sheet.titles[n] for n in places],
            not isinstance(self.label_column, str),
        )
        cells = LabelCells(self.path, titles, pictures, is_listed, self.label_separator)
        target = request.target if request.label_kind else _guess_target(cells)
        labels = None if target.per_pixel else target.read_sheet(cells, request.class_names)
        masks = [] if labels else [_mask_of(own, finder) for own in pictures]
        source = _Listed.of(
            finder.files(names),
            None if labels else finder.files(masks),
            labels=labels,
            left_out=tuple(left_out),
            notes=finder.describe_unused([*names, *masks], "are not in the sheet")
            + (target.doubt(labels) if labels else ()),
            group_cells=[groups.get(name, "") for name in names] if extra else [],
        )
        # Unlike a folder's name, a label can be edited without changing the list of files.
        digest = hashlib.sha256(source.listing_digest.encode())
        if labels:
            labels.add_to(digest)
        return replace(source, listing_digest=digest.hexdigest())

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
    group_cells: list[str]

    def texts(self, column: str | None) -> Iterable[str]:
        return map(plain, self.group_cells) if column else super().texts(None)
