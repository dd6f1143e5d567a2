"""Tells from a sheet's titles and cells which columns may hold the labels."""

import re
from collections.abc import Iterator, Mapping, Sequence

from dbx_lib.data.stated import FILLERS, columns_of_splits, surely_names_groups, words
from dbx_lib.targets.cells import is_structure
from dbx_lib.targets.values import has_fractions
from dbx_lib.tools.init.readings import Evidence, Keys

Columns = Mapping[str, Sequence[str]]  # the cells, by title

_PLURALS = {"labels", "tags", "findings", "classes", "categories"}
LABELS = {"label", "class", "category", "target", "tag", "finding", "diagnosis", "dx"} | _PLURALS
_HINTS = {"level", "grade", "severity", "rating", "type", "kind"}
_NO_LABELS = {"width", "height", "fold", "kfold", "split", "date", "url", "unnamed"}
_DESCRIBING = {"age", "sex", "gender"}
# With "uncertain", so that the source refuses it by name and no lesser column is taken instead.
_ANSWERS = {"", "0", "1", "-1", "true", "false", "yes", "no", "y", "n", "x"}


def _separator(title: str, cells: Sequence[str]) -> str | None:
    distinct = {cell for cell in cells if not is_structure(cell)}
    for sign in "|;, ":
        lists = [{part.strip() for part in cell.split(sign)} for cell in distinct]
        if not (several := [parts for parts in lists if len(parts) > 1]):
            continue
        # Commas and spaces also stand inside one name, as in "golden retriever".
        is_plural = bool({*words(title)} & (_PLURALS if sign == "," else {"tags"}))
        if sign in "|;" or is_plural or any(parts <= distinct for parts in several):
            return sign
    return None


def _evidence(title: str, cells: Sequence[str], sign: str | None) -> Evidence | None:
    own, distinct = {*words(title)} - FILLERS, {*cells}
    are_amounts = has_fractions(distinct) and not sign
    if own and own <= LABELS:
        return Evidence.TITLE
    if own & LABELS and not are_amounts:
        return Evidence.WORD
    repeats = 2 * len(distinct) <= max(4, len(cells)) or sign or any(map(is_structure, distinct))
    if own & _HINTS and (repeats or are_amounts):
        return Evidence.HINT
    if are_amounts and not re.fullmatch(r"column \d+", title):
        return Evidence.NUMBERS
    if repeats and own and own <= _DESCRIBING:
        return Evidence.NUMBERS
    return Evidence.REPEATS if repeats or are_amounts else None


def label_choices(columns: Columns, homes: Sequence[str]) -> Iterator[tuple[Evidence, Keys]]:
    """`homes` are the folders of the rows' pictures."""
    splits = columns_of_splits(columns)
    usable = {
        title: cells
        for title, cells in columns.items()
        if any(cells)
        and not (title in splits or surely_names_groups(title) or {*words(title)} & _NO_LABELS)
    }
    answers = [
        title
        for title, cells in usable.items()
        if {cell.lower() for cell in cells} <= _ANSWERS
        and words(title)[-1:] not in (["id"], ["sex"], ["gender"])
    ]
    if len(answers) > 1:
        yield Evidence.WORD, {"label_column": answers}
    seen = set()
    # A class's number and its name are one label, and the name says more.
    for title, cells in sorted(usable.items(), key=lambda item: item[1][0].isdecimal()):
        sign, places = None if cells == homes else _separator(title, cells), dict[str, int]()
        evidence = Evidence.TITLE if cells == homes else _evidence(title, cells, sign)
        pattern = (
            evidence,
            has_fractions({*cells}) and title,
            *(places.setdefault(c, len(places)) for c in cells),
        )
        is_answer = title in answers and len(answers) > 1 and evidence != Evidence.TITLE
        if evidence and len(places) > 1 and pattern not in seen and not is_answer:
            seen.add(pattern)
            yield evidence, {"label_column": title} | ({"label_separator": sign} if sign else {})
