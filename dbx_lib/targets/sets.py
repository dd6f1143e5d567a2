"""Any number of classes for each picture. In a batch, that is a row with 0 or 1 for each class."""

import ast
import contextlib
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dbx_lib.errors import InputError
from dbx_lib.specs import IGNORED, Size
from dbx_lib.targets.base import Label, Stored
from dbx_lib.targets.classes import ClassCollector, ClassTarget, class_in
from dbx_lib.targets.index import Collector, LabelCells, Labels, only_row, plain

_ANSWERS = dict.fromkeys(("1", "true", "yes", "y", "x"), 1) | dict.fromkeys(
    ("0", "false", "no", "n"), 0
)
_LIST_SIGNS = re.compile(r"[|;,]")


@dataclass(frozen=True, kw_only=True)
class ClassSet(ClassTarget):
    kind = "set"
    takes_columns = True
    least_shared = 1

    @classmethod
    def collector(cls, where: str) -> Collector:
        return _SetCollector(where)

    @classmethod
    def read_sheet(cls, cells: LabelCells, order: Sequence[str] | None) -> Labels:
        if cells.is_listed:
            found, order = _read_answers(cells), order or tuple(cells.titles)
        else:
            found = _read_lists(cells)
        return cls.join([replace(found, width=None)], order, cells.path)

    @classmethod
    def doubt(cls, labels: Labels) -> tuple[str, ...]:
        if labels.ends is None or np.diff(labels.ends, prepend=0).max(initial=0) > 1:
            return super().doubt(labels)
        note = "No picture has two labels. If a cell lists several, give their label_separator."
        return *super().doubt(labels), note

    def code(self, stored: Stored, name: str) -> Label:
        every = np.arange(self.num_classes)
        row = np.isin(every, self.classes_of(np.ravel(stored).tolist(), name))
        if not self.shared:
            return row
        return np.where(np.isin(every, list(self.shared[1].values())), row, IGNORED)

    def shape(self, size: Size) -> tuple[int, ...]:
        return (self.num_classes,)

    def dense(self, labels: np.ndarray) -> np.ndarray:
        return labels > 0

    def packed(self, stored: Stored, size: Size, labels: Labels | None) -> Any:
        assert labels
        width = labels.width or len(labels.names or ())
        return np.bincount(np.array(stored, np.int64), None, width).tolist()

    def packed_type(self) -> Any:
        import pyarrow as pa

        return pa.list_(pa.uint8())


class _SetCollector(ClassCollector):
    def __init__(self, where: str) -> None:
        super().__init__(where)
        self._ends, self._width = array("q"), 0

    def add(self, cell: Any) -> None:
        try:
            for value in [None] if cell is None else self._classes_in(cell):
                self._add_value(value)
        except ValueError as error:
            raise InputError(
                f"{self._where} holds {error}, but multilabel needs a list of names, such as "
                "['cat', 'dog'], or a row with 0 or 1 for each class, such as [1, 0, 1]. Store "
                "one of those, or name the column that has them."
            ) from None
        self._ends.append(len(self._values))

    def _classes_in(self, cell: Any) -> list[Any]:
        if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf" and cell.size:
            if cell.ndim != 1 or not ((cell == 0) | (cell == 1)).all():
                raise ValueError(np.array2string(cell, threshold=8, separator=", "))
            if self._width not in (0, cell.size):
                raise ValueError(f"rows of {self._width} and of {cell.size} numbers")
            self._width, self._has_numbers = cell.size, True
            return np.flatnonzero(cell).tolist()
        names = cell.tolist() if isinstance(cell, np.ndarray) else cell
        names = [names] if isinstance(cell, bytes) else names  # a TFRecord's list of one
        if not isinstance(names, list) or not all(isinstance(n, str | bytes) for n in names):
            raise ValueError(repr(names)[:60])
        return list(dict.fromkeys(filter(None, map(class_in, names))))

    def result(self) -> Labels:
        ends = np.array(self._ends, np.int64)
        return replace(super().result(), ends=ends, width=self._width or None)


def stack_names(given: Any) -> Any:
    """Lists of names as one array, padded with empty names. Anything else stays as it is."""
    if getattr(given, "dtype", np.dtype(object)) != np.dtype(object) or not np.iterable(given):
        return given
    rows = list(given)
    are_lists = all(isinstance(row, list | tuple | set) or np.ndim(row) == 1 for row in rows)
    if not (are_lists and rows and all(isinstance(name, str) for row in rows for name in row)):
        return given
    width = max(1, *map(len, rows))
    return np.array([[*sorted(row), *[""] * (width - len(row))] for row in rows])


def _read_lists(cells: LabelCells) -> Labels:
    """A picture's names may be in one cell, or in a row each."""
    separator, where = cells.separator, cells.where
    collector = _SetCollector(where)
    for rows in cells.pictures:
        names = []
        for place, (cell,) in rows:
            if (listed := _as_list(cell)) is not None:
                names += listed
                continue
            if separator is None and (sign := _LIST_SIGNS.search(cell)):
                raise InputError(
                    f"{place} has the label '{cell}', which may be one name or several. Give the "
                    f"source label_separator: '{sign[0]}', or another if it is one name."
                )
            parts = cell.split(separator) if separator else [cell]
            names += [plain(part.strip()) for part in parts]
        collector.add(names)
    if {*((labels := collector.result()).names or ())} == {"0", "1"}:
        raise InputError(
            f"{where} holds only 0 and 1, which could be names or answers. Give each class a "
            "column of its own, and list those as label_column."
        )
    return labels


def _as_list(cell: str) -> list[str] | None:
    """As pandas and JSON write one."""
    if cell[:1] + cell[-1:] == "[]":
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [str(name) for name in ast.literal_eval(cell.replace("' '", "', '"))]
    return None


def _read_answers(sheet: LabelCells) -> Labels:
    """A column for each class. A blank is a no, unless the column has a no of another form."""
    rows = [
        (place, [plain(cell).casefold() for cell in cells])
        for place, cells in map(only_row, sheet.pictures)
    ]
    says_no = {n for _, cells in rows for n, cell in enumerate(cells) if _ANSWERS.get(cell) == 0}
    collector, titles = _SetCollector(sheet.where), sheet.titles
    for place, cells in rows:
        for number, cell in enumerate(cells):
            if cell not in _ANSWERS and (cell or number in says_no):
                raise InputError(
                    f"{place} has {repr(cell) if cell else 'nothing'} under '{titles[number]}', "
                    "which is neither yes nor no. Write 1 or 0, or remove the row."
                )
        collector.add(np.array([_ANSWERS.get(cell, 0) for cell in cells]))
    return replace(collector.result(), names=tuple(titles))
