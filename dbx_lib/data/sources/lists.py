"""Text files that name pictures, one on each line, perhaps with further columns."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from dbx_lib import storage
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.errors import InputError

_COLUMNS = re.compile(r"[\t,;|]|\.\w+ ")
# A comment, an empty row as spreadsheets save it, Excel's note of its separator, or a header.
_NO_NAME = re.compile(r'#.*|[\s,;"]*|"?sep=."?')
_HEADER = re.compile(
    r'(?i)"?(image|img|picture|file|path|name|id)[ _]?(name|id|path)?"?([\s,;].*)?'
)


def stem_of(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(name)[0])


def spellings(names: Iterable[str], folder: str, suffix: str = "") -> dict[str, str]:
    """From each way to write one of these stems to that stem. Folders may be left off or added."""
    own, shorter = {name: name for name in names}, defaultdict(list)
    for name in own:
        parts = [posixpath.basename(folder), *name.split("/")]
        for start in range(len(parts)):
            shorter["/".join(parts[start:])].append(name)
    found = {short: fitting[0] for short, fitting in shorter.items() if len(fitting) == 1} | own
    return {f"{key}{suffix}": name for key, name in found.items()} | found


class _Line(NamedTuple):
    stem: str
    words: int | None  # that follow it, where only spaces part them from the name


def match_line(line: str, known: Mapping[str, str]) -> _Line | None:
    """A line starts with a name, which may hold spaces, and may go on with other columns."""
    ends = [len(line), *reversed([match.start() for match in re.finditer(r"[\s,;|]", line)])]
    for end in ends:
        name = line[:end].strip('"').replace("\\", "/").removeprefix("./").removeprefix("/")
        # Before the pictures' own folder, there may be those of another machine.
        tails = [name, *(name[n.end() :] for n in re.finditer("/(?=.*/)", name) if " " not in name)]
        forms = (form for tail in tails for form in (tail, posixpath.splitext(tail)[0]))
        if stem := next(filter(None, map(known.get, forms)), None):
            rest = line[end:].split()
            is_clear = line[end : end + 1] not in " " or has_picture_suffix(name)
            return _Line(
                stem, None if is_clear or any(map(has_picture_suffix, rest)) else len(rest)
            )
        first, _, last = name.rpartition(" ")
        is_pair = "/" in last or last.startswith(first)  # a stem, and then its mask's file
        if has_picture_suffix(name) and not (is_pair or _COLUMNS.search(name)):
            break  # a whole file's name, which must not be taken for a shorter one
    return None


def read_list(
    path: str, known: Mapping[str, str], folder: str, masks: Container[str] = ()
) -> tuple[list[str], list[str]]:
    """The stems that it names, and a message for each line that names none.

    `scan 2` may be `scan` with a label. It is only so if the other lines have as many columns,
    and none of the `masks` has that very name.
    """
    lines = storage.read_names(path, "list")
    found = {number: match_line(line, known) for number, line in lines.items()}
    counts = [one.words for one in found.values() if one and one.words is not None]
    least = min(counts, default=0) if counts != [1] else 0
    is_ragged = least and 2 * counts.count(least) < len(counts)
    stems, missing = [], []
    for number, line in lines.items():
        one = found[number]
        if one and (not one.words or (line not in masks and (one.words == least or is_ragged))):
            stems.append(one.stem)
        elif not (_NO_NAME.fullmatch(line) or (not stems and _is_header(line, path))):
            missing.append(
                f"Line {number} of {path}, '{line}', names no picture in {folder}. "
                "Add the picture or remove the line."
            )
    if not stems and not missing:
        raise InputError(f"The list {path} is empty. Put one picture's name on each line.")
    if repeated := [stem for stem, count in Counter(stems).items() if count > 1]:
        raise InputError(f"{path} lists '{repeated[0]}' more than once. Remove the repeats.")
    return stems, missing


def _is_header(line: str, path: str) -> bool:
    is_sheet = path.lower().endswith((".csv", ".tsv"))
    names_file = any(map(has_picture_suffix, re.split(r'[\s,;|"]', line)))
    return not names_file and (is_sheet or bool(_HEADER.fullmatch(line)))


def listed_files(path: str, names: Iterable[str], folder: str) -> tuple[set[str], list[str]]:
    """Those of the files that the list names, and a message for each line that names none."""
    by_stem = {name: stem_of(name) for name in names}
    stems, missing = read_list(path, spellings(by_stem.values(), folder), folder)
    wanted = set(stems)
    return {name for name, stem in by_stem.items() if stem in wanted}, missing
