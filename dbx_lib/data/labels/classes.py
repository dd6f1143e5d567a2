"""Reads a column of classes, be they numbers or names, and numbers the names."""

import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from dbx_lib.config.schema import suggest
from dbx_lib.data.labels.index import NO_LABEL, Labels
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


class ClassCollector:
    def __init__(self, where: str) -> None:
        self._where, self._values = where, array("q")
        self._places: dict[str, int] = {}
        self._has_numbers = False

    def add(self, cell: Any) -> None:
        try:
            self._add_value(class_in(cell))
        except ValueError as error:
            raise InputError(
                f"{self._where} holds {error}, but classification needs a whole number or a name. "
                "Name the one that has the classes, or set task.type to segmentation or multilabel."
            ) from None

    def _add_value(self, value: int | str | None) -> None:
        if isinstance(value, str):
            value = self._places.setdefault(value, len(self._places))
        elif value is not None:
            self._has_numbers = True
        self._values.append(NO_LABEL if value is None else value)

    def result(self) -> Labels:
        if self._places and self._has_numbers:
            raise _mixed(self._where)
        return Labels(np.array(self._values, np.int64), tuple(self._places) or None)


def _mixed(where: str) -> InputError:
    return InputError(
        f"{where} has labels that are numbers and others that are text. Use one kind."
    )


def join_labels(parts: Sequence[Labels], order: Sequence[str] | None, where: str) -> Labels:
    """One index, with names in `order` (the task's or the training data's), or else sorted."""
    if len(widths := sorted({part.width for part in parts if part.width})) > 1:
        raise InputError(f"{where} has rows of {widths[0]} and {widths[1]} labels. Use one length.")
    found = {name for part in parts for name in part.names or ()}
    order = order or sort_classes(found)
    if found:
        values = np.concatenate([_renumbered(part, order, where) for part in parts])
    else:
        values = np.concatenate([np.zeros(0, np.int64), *(part.values for part in parts)])
        distinct, places = np.unique(values, return_inverse=True)
        found = {str(value) for value in distinct.tolist() if value != NO_LABEL}
        if found and found <= set(order) and not widths:  # these very numbers are the names
            table = [order.index(str(v)) if v != NO_LABEL else v for v in distinct.tolist()]
            values = np.array(table)[places]
        else:
            order = ()
    sizes = [np.diff(part.ends, prepend=0) for part in parts if part.ends is not None]
    ends = np.cumsum(np.concatenate(sizes)) if sizes else None
    return Labels(values, tuple(order) or None, ends, max(widths, default=None))


def _renumbered(part: Labels, order: Sequence[str], where: str) -> np.ndarray:
    places, names = {name: place for place, name in enumerate(order)}, part.names or ()
    if not names and (part.width or part.distinct()):
        raise _mixed(where)
    if places.keys().isdisjoint(names) and {*names} == {*map(str, range(len(names)))}:
        places = {str(place): place for place in range(len(order))}  # folders named by number
    known = (part.values >= 0) & (part.values < len(names))
    if unknown := sorted({names[n] for n in np.unique(part.values[known])} - places.keys()):
        raise InputError(
            f"{where} has the class '{unknown[0]}', which the training data lacks, or "
            "task.class_names does. Rename or remove it, or give the training data a label_map. "
            + suggest(unknown[0], order[:1000])
        )
    table = np.array([places.get(name, NO_LABEL) for name in names], np.int64)
    values = part.values.copy()
    values[known] = table[values[known]]
    return values
