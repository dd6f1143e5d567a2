"""Reads a column in which an example has any number of classes: rows of 0 and 1, or names."""

from array import array
from dataclasses import replace
from typing import Any

import numpy as np

from dbx_lib.data.labels.classes import ClassCollector, class_in
from dbx_lib.data.labels.index import Labels
from dbx_lib.errors import InputError


class SetCollector(ClassCollector):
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
