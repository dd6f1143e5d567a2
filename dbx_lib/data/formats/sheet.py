"""A table in a text file, as spreadsheets save it: the header may follow a title, or be absent."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dbx_lib import storage
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.errors import InputError

_SEPARATORS = ",;\t| "  # the last stands for any run of spaces
_UNTITLED = re.compile(r"column \d+")
_EARLY_ROWS = 50  # among which the header is
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def folded(title: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", title).split()).casefold()


@dataclass(frozen=True)
class Sheet:
    path: str
    titles: list[str]
    rows: list[tuple[int, list[str]]]  # each after its line's number

    def place(self, title: str) -> int | None:
        places = [n for n, own in enumerate(self.titles) if folded(own) == folded(title)]
        if len(places) > 1:
            raise InputError(f"{self.path} has two columns called '{title}'. Rename one.")
        return places[0] if places else None


def read_sheet(path: str, wanted: Sequence[str]) -> Sheet:
    """The header is the early row that has the most of the `wanted` titles, or else most cells.

    Without one, the titles are `column 1` and so on. That is so if those are wanted, or if a
    picture is named where the header would be.
    """
    if path.lower().endswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and name that file.")
    text, keys = storage.read_text(path, "sheet"), set(map(folded, wanted))

    early = {
        separator: [*itertools.islice(_rows(text, separator, path, strict=False), _EARLY_ROWS)]
        for separator in _SEPARATORS
    }
    if not any(early.values()):
        raise InputError(
            f"The sheet {path} is empty. Give it a header, and a row for each picture."
        )

    def fitness(choice: tuple[str, tuple[int, list[str]]]) -> tuple[int, bool, int]:
        separator, cells = choice[0], {*map(folded, choice[1][1])} - {""}
        # Spaces also stand inside titles and names, so they part cells only if nothing else does.
        widths = [len(row) for _, row in early[separator]]
        is_regular = separator != " " and 2 * sum(width > 1 for width in widths) >= len(widths)
        is_usual = separator != " " or 2 * widths.count(len(choice[1][1])) > len(widths)
        return len(keys & cells), is_regular, is_usual * len(cells)

    choices = ((separator, row) for separator, own in early.items() for row in own)
    separator, (header_line, titles) = best = max(choices, key=fitness)
    if not fitness(best)[0]:
        # A header may leave a title blank, as pandas does for its index.
        header_line, titles = next((r for r in early[separator] if _is_like(r[1], titles)), best[1])
        if any(map(has_picture_suffix, titles)) or any(map(_UNTITLED.fullmatch, keys)):
            named = (line for line, row in early[separator] if any(map(has_picture_suffix, row)))
            header_line = min(header_line, next(named, header_line)) - 1
            titles = [f"column {number + 1}" for number in range(len(titles))]
    rows = []
    for line, cells in _rows(text, separator, path, strict=True):
        if line <= header_line or cells == titles:  # sheets that were joined repeat the header
            continue
        if any(cells[len(titles) :]):
            raise InputError(
                f"Line {line} of {path} has more cells than its header. If a cell holds "
                f"{separator!r}, put it in double quotes."
            )
        rows.append((line, (cells + [""] * len(titles))[: len(titles)]))
    return Sheet(path, titles, rows)


def _is_like(row: list[str], fullest: list[str]) -> bool:
    filled = sum(map(bool, row))
    return len(row) == len(fullest) and filled >= max(min(2, len(row)), sum(map(bool, fullest)) - 1)


def _rows(text: str, separator: str, path: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline="")
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            is_open = reader.line_num > line and lines.tell() == len(text)
            if strict and is_open and not text.rstrip().endswith('"') and "\n" in cells[-1]:
                raise csv.Error("a quote is never closed")
            cells = [cell.strip() for cell in cells if separator != " " or cell.strip()]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"Line {line} of {path} cannot be read: {error}. Check its quotes."
            ) from None
