"""Turns the text of a sheet's cells into labels."""

import ast
import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dbx_lib.data.labels.classes import ClassCollector
from dbx_lib.data.labels.index import Labels
from dbx_lib.data.labels.sets import SetCollector
from dbx_lib.errors import InputError

# Each picture's rows, and for each row where it is and its cells of labels.
Rows = Sequence[Sequence[tuple[str, Sequence[str]]]]

_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(?:[.,]0{1,2})?")
_ANSWERS = dict.fromkeys(("1", "true", "yes", "y", "x"), 1) | dict.fromkeys(
    ("0", "false", "no", "n"), 0
)
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "#value!", "#ref!"}
_LIST_SIGNS = re.compile(r"[|;,]")


def plain(cell: str) -> str:
    """A spreadsheet may show the number 1 as 1.0 or 1,0."""
    return whole[1] if (whole := _WHOLE.fullmatch(cell)) else cell


def only_row(rows: Sequence[tuple[str, Sequence[str]]]) -> tuple[str, Sequence[str]]:
    if len(rows) > 1:
        raise InputError(
            f"{rows[0][0]} and {rows[1][0]} name the same picture. Give each picture one row; "
            "only multilabel with a single label_column takes several."
        )
    return rows[0]


def read_classes(pictures: Rows, where: str) -> Labels:
    cells = [plain(only_row(rows)[1][0]) for rows in pictures]
    are_numbers, collector = all(map(_WHOLE.fullmatch, filter(None, cells))), ClassCollector(where)
    texts = {cell for cell in cells if cell and not _WHOLE.fullmatch(cell)}
    if texts and all(text.casefold() in _MISSING for text in texts) and len({*cells} - texts) > 1:
        raise InputError(
            f"{where} has '{min(texts)}' among numbers, which seems to mean that a label is "
            "missing. Remove those rows, or give them a label."
        )
    for cell in cells:
        collector.add(int(cell) if cell and are_numbers else cell)
    return collector.result()


def read_lists(pictures: Rows, separator: str | None, where: str) -> Labels:
    """A picture's names may be in one cell, or in a row each."""
    collector = SetCollector(where)
    for rows in pictures:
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


def read_answers(pictures: Rows, titles: Sequence[str], where: str) -> Labels:
    """A column for each class. A blank is a no, unless the column has a no of another form."""
    rows = [
        (place, [plain(cell).casefold() for cell in cells])
        for place, cells in map(only_row, pictures)
    ]
    says_no = {n for _, cells in rows for n, cell in enumerate(cells) if _ANSWERS.get(cell) == 0}
    collector = SetCollector(where)
    for place, cells in rows:
        for number, cell in enumerate(cells):
            if cell not in _ANSWERS and (cell or number in says_no):
                raise InputError(
                    f"{place} has {repr(cell) if cell else 'nothing'} under '{titles[number]}', "
                    "which is neither yes nor no. Write 1 or 0, or remove the row."
                )
        collector.add(np.array([_ANSWERS.get(cell, 0) for cell in cells]))
    return replace(collector.result(), names=tuple(titles))


def doubt_names(names: Sequence[str]) -> tuple[str, ...]:
    """Notes on names that are probably not the classes that were meant."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            return (f"'{first}' and '{name}' are two classes. If they are one, spell them alike.",)
    for name in names:
        parts = [part.strip() for part in re.split(r"[|;, ]", name)]
        if len(parts) > 1 and all(part.casefold() in spellings for part in parts if part):
            return (
                f"'{name}' is one class. If it means several, use task: multilabel with a "
                "label_separator.",
            )
    return ()


def doubt_sets(labels: Labels | None) -> tuple[str, ...]:
    if labels is None or labels.ends is None or np.diff(labels.ends, prepend=0).max(initial=0) > 1:
        return ()
    return ("No picture has two labels. If a cell lists several, give their label_separator.",)
