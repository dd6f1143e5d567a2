"""Reads a column of classes, be they numbers or names, and numbers the names."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from dbx_lib.config.schema import suggest
from dbx_lib.data.formats.clutter import has_picture_suffix
from dbx_lib.data.sources.base import NO_LABEL
from dbx_lib.errors import InputError

_LONGEST_NAME = 1024


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Alphabetical, or numeric where every name is a number, so that 10 follows 9."""
    ordered = sorted(set(names))
    if all(name.removeprefix("-").isdecimal() for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


def class_in(cell: Any) -> int | str | None:
    """A number, a name, or None for a null. Raises `ValueError` for what is no class."""
    if isinstance(cell, np.ndarray):
        if cell.size != 1:
            if cell.ndim != 1 or np.count_nonzero(cell) != 1 or cell.sum() != 1:
                raise ValueError("a mask or an array")
            return int(cell.argmax())  # one-hot
        cell = cell.item()
    if isinstance(cell, bytes):
        cell = cell[: _LONGEST_NAME + 1].decode(errors="surrogateescape")
        if len(cell) > _LONGEST_NAME or not cell.isprintable():
            raise ValueError("a mask or other binary data")
    if isinstance(cell, str):
        # macOS saves accents decomposed, so two splits may spell one class differently.
        return unicodedata.normalize("NFC", cell) or None
    if cell is None or cell != cell:
        return None
    if not isinstance(cell, int | float | Decimal) or not -(2**63) < cell < 2**63 or cell % 1:
        raise ValueError(repr(cell)[:60])
    return int(cell)


def holds_masks(cell: Any, wanted: bool | None, where: str) -> bool:
    """Whether a column that starts with `cell` holds masks. `wanted` is what the task needs."""
    is_array = isinstance(cell, np.ndarray) and cell.size > 1
    try:
        value = class_in(cell)
        is_mask = isinstance(cell, str) and has_picture_suffix(cell)
    except ValueError:
        value, is_mask = cell, is_array or isinstance(cell, bytes)
    may_be_mask = is_mask or is_array or (isinstance(cell, str) and re.search("[./]", cell))
    if wanted and not may_be_mask:
        raise InputError(
            f"{where} holds {repr(value)[:60]}, but segmentation needs a mask: an image file, an "
            "array or a path. Name the one that has the masks, or set task.type to classification."
        )
    return is_mask if wanted is None else wanted


@dataclass(frozen=True)
class Classes:
    """Stored labels. With `names`, each is a place in that list."""

    labels: np.ndarray
    names: tuple[str, ...] | None = None


class ClassCollector:
    def __init__(self, where: str) -> None:
        self._where, self._labels = where, array("q")
        self._places: dict[str, int] = {}
        self._has_numbers = False

    def add(self, cell: Any) -> None:
        try:
            value = class_in(cell)
        except ValueError as error:
            raise InputError(
                f"{self._where} holds {error}, but classification needs a whole number or a name. "
                "Name the one that has the classes, or set task.type to segmentation."
            ) from None
        if isinstance(value, str):
            value = self._places.setdefault(value, len(self._places))
        elif value is not None:
            self._has_numbers = True
        self._labels.append(NO_LABEL if value is None else value)

    def result(self) -> Classes:
        if self._places and self._has_numbers:
            raise _mixed(self._where)
        return Classes(np.array(self._labels, np.int64), tuple(self._places) or None)


def _mixed(where: str) -> InputError:
    return InputError(
        f"{where} has labels that are numbers and others that are text. Use one kind."
    )


def join_classes(parts: Sequence[Classes], order: Sequence[str] | None, where: str) -> Classes:
    """One list of labels, with names in `order` (the training data's), or else sorted."""
    labels = [part.labels for part in parts]
    found = {name for part in parts for name in part.names or ()}
    if not found:
        joined = np.concatenate([np.zeros(0, np.int64), *labels])
        values, places_of = np.unique(joined, return_inverse=True)
        texts = [str(value) for value in values.tolist() if value != NO_LABEL]
        if not (order and texts and set(texts) <= set(order)):
            return Classes(joined)
        # The training data has these very numbers as its classes' names.
        table = np.array([order.index(str(v)) if v != NO_LABEL else v for v in values.tolist()])
        return Classes(table[places_of], tuple(order))
    order = order or sort_classes(found)
    places = {name: place for place, name in enumerate(order)}
    for number, part in enumerate(parts):
        known = (part.labels >= 0) & (part.labels < len(part.names or ()))
        if part.names is None and (part.labels != NO_LABEL).any():
            raise _mixed(where)
        names = part.names or ()
        if unknown := sorted({names[n] for n in np.unique(part.labels[known])} - places.keys()):
            raise InputError(
                f"{where} has the class '{unknown[0]}', which the training data lacks. "
                f"Rename or remove it. {suggest(unknown[0], order[:1000])}"
            )
        table = np.array([places.get(name, NO_LABEL) for name in names], np.int64)
        labels[number] = part.labels.copy()
        labels[number][known] = table[part.labels[known]]
    return Classes(np.concatenate(labels), tuple(order))
