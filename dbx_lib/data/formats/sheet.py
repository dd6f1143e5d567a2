"""A table in a text file, as spreadsheets save it: the header may follow a title."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dbx_lib import storage
from dbx_lib.errors import InputError

_SEPARATORS = ",;\t|"
_ROWS_TO_FIND_HEADER = 50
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
    """The header is the early row that has the most of the `wanted` titles, or else most cells."""
    if path.lower().endswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and name that file.")
    text, keys = storage.read_text(path, "sheet"), set(map(folded, wanted))

    def fitness(choice: tuple[str, tuple[int, list[str]]]) -> tuple[int, int]:
        cells = set(map(folded, choice[1][1])) - {""}
        return len(keys & cells), len(cells)

    early = [
        (separator, row)
        for separator in _SEPARATORS
        for row in itertools.islice(
            _rows(text, separator, path, strict=False), _ROWS_TO_FIND_HEADER
        )
    ]
    if not early:
        raise InputError(
            f"The sheet {path} is empty. Give it a header, and a row for each picture."
        )
    separator, (header_line, titles) = max(early, key=fitness)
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


def _rows(text: str, separator: str, path: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline="")
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            is_open = reader.line_num > line and lines.tell() == len(text)
            if strict and is_open and not text.rstrip().endswith('"') and "\n" in cells[-1]:
                raise csv.Error("a quote is never closed")
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"Line {line} of {path} cannot be read: {error}. Check its quotes."
            ) from None
