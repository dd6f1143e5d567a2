"""Finds the features or columns that hold an example's parts."""

import difflib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from dbx_lib.data.record import Shape
from dbx_lib.errors import InputError

Sides = Sequence[int | str]

_NAMES = ("path", "file_name", "filename", "image/filename", "name", "id")
_SIDES = (("height",), ("width",), ("depth", "channels"))


class MissingFieldError(InputError):
    """The data has no feature or column of the name that was asked for."""


def require(name: str, setting: str, present: Collection[str], path: str) -> None:
    """An empty name asks for nothing: prediction reads no labels."""
    if name not in present and (name or "label" not in setting):
        nearest = difflib.get_close_matches(name, present, n=1, cutoff=0.7)
        raise MissingFieldError(
            f"{path} has no '{name}'. It has: {', '.join(sorted(present)) or 'nothing'}. "
            f"Set '{setting}' to one of those{f', such as {nearest[0]}' if nearest else ''}."
        )


def find_name(present: Collection[str], taken: Collection[str]) -> str | None:
    """The field that tells a person which example this is."""
    return next((name for name in _NAMES if name in present and name not in taken), None)


def find_sides(given: Sides | None, present: Collection[str], path: str) -> Sides | None:
    for side in given or ():
        if isinstance(side, str):
            require(side, "shape", present, path)
    for prefix in () if given else ("", "image/", "image_"):
        found = [next((prefix + n for n in ns if prefix + n in present), "") for ns in _SIDES]
        if all(found[:2]):
            return list(filter(None, found))
    return given


def shape_of(sides: Sides | None, cell: Any, get: Callable[[str], Any]) -> Shape | None:
    """The shape of the picture in `cell`, should it be raw."""
    if sides is None or not isinstance(cell, bytes | np.ndarray):
        return None
    values = [np.ravel(get(side) if isinstance(side, str) else side) for side in sides]
    if not all(v.size == 1 and v.dtype.kind in "iuf" and v[0] >= 1 for v in values):
        return None
    shape = tuple(int(value[0]) for value in values)
    count = len(cell) if isinstance(cell, bytes) else cell.size
    if len(shape) == 2 and isinstance(sides[0], str) and count == 3 * shape[0] * shape[1]:
        return (*shape, 3)
    return shape


def as_text(cell: Any) -> str:
    """A name or an identifier, the same whether it is stored as text or as a number."""
    cell = cell.item() if isinstance(cell, np.ndarray | np.generic) and cell.size == 1 else cell
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, float):
        return "" if cell != cell else repr(cell).removesuffix(".0")
    return "" if cell is None else str(cell)


def renamed(column: str) -> str:
    """What packed data calls a column of groups that has the title of one of its own fields."""
    return f"{column}_before_packing"


def stored_as(column: str, present: Collection[str]) -> str:
    return renamed(column) if renamed(column) in present else column


def require_name(name: str | None, present: Collection[str], path: str) -> str:
    if name is None:
        raise InputError(
            f"{path} has no names for validation_groups.pattern. Also give the 'column' to search, "
            f"one of: {', '.join(sorted(present))}."
        )
    require(name, "validation_groups.column", present, path)
    return name
