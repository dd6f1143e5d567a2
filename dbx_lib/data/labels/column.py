"""Reads a column of labels, of the kind that the task wants or that its first cell shows."""

import re
from typing import Any

import numpy as np

from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.data.labels.classes import ClassCollector, class_in
from dbx_lib.data.labels.index import Labels
from dbx_lib.data.labels.sets import SetCollector
from dbx_lib.errors import InputError
from dbx_lib.specs import LabelKind

# Masks are too large for an index, and are read with their pictures.
COLLECTORS = {"class": ClassCollector, "set": SetCollector}


class LabelColumn:
    def __init__(self, kind: LabelKind | None, where: str) -> None:
        self._kind, self._where = kind, where
        self._collector = COLLECTORS.get(kind or "", ClassCollector)(where)
        self.is_complete = False  # whether further cells would tell nothing

    def add(self, cell: Any) -> None:
        if cell is not None and self._kind not in COLLECTORS and not self.is_complete:
            self.is_complete = _is_mask(cell, self._where, is_wanted=self._kind == "mask")
            self._kind = "mask" if self.is_complete else "class"
        if not self.is_complete:
            self._collector.add(cell)

    def result(self) -> Labels | None:
        return None if self._kind == "mask" else self._collector.result()


def _is_mask(cell: Any, where: str, *, is_wanted: bool) -> bool:
    is_array = isinstance(cell, np.ndarray) and cell.size > 1
    try:
        value = class_in(cell)
        is_mask = isinstance(cell, str) and has_picture_suffix(cell)
    except ValueError:
        value, is_mask = cell, is_array or isinstance(cell, bytes)
    may_be_mask = is_mask or is_array or (isinstance(cell, str) and re.search("[./]", cell))
    if is_wanted and not may_be_mask:
        raise InputError(
            f"{where} holds {repr(value)[:60]}, but segmentation needs a mask: an image file, an "
            "array or a path. Name the one that has the masks, or set task.type to classification."
        )
    return is_mask or is_wanted
