"""Tells from a sheet's titles and cells which columns hold labels, groups and splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from dbx_lib.data.formats.sheet import Sheet
from dbx_lib.targets.index import plain
from dbx_lib.targets.values import has_fractions
from dbx_lib.tools.init.findings import Keys, LayoutFindings
from dbx_lib.tools.init.folders import SPLITS, words
from dbx_lib.tools.init.quoting import list_names

Columns = Mapping[str, Sequence[str]]  # the cells, by title

_PLURALS = {"labels", "tags", "findings", "classes", "categories"}
_LABELS = {"label", "class", "category", "target", "tag", "finding", "diagnosis", "dx"} | _PLURALS
_AMOUNTS = {"level", "grade", "severity", "rating"}
_GROUPS = ("patient", "subject", "participant", "case", "lesion", "study", "scene")  # widest first
_FILLERS = {"id", "ids", "uid", "instance", "name", "names", "number", "no", "idx", "index"}
_NO_LABELS = {"age", "sex", "gender", "width", "height", "fold", "kfold", "split", "date", "url"}
_NO_LABELS |= {"unnamed", "train", "valid", "test"}
# With "uncertain", so that the source refuses it by name and no lesser column is taken instead.
_ANSWERS = {"", "0", "1", "-1", "true", "false", "yes", "no", "y", "n", "x"}
_SPLIT_OF = {name: key for key, names in SPLITS.items() for name in names}


class Evidence(IntEnum):
    """How strongly something speaks for a column as the label."""

    REPEATS = 1
    AMOUNT = 2  # it has fractions, and a word such as "level" in its title
    HINT = 3  # a word of its title, or that it is one of several columns of yes and no
    TITLE = 4
    FOLDERS = 5  # it agrees with the folders that the pictures lie in
    MASKS = 6


@dataclass(frozen=True)
class Choice:
    evidence: Evidence
    titles: tuple[str, ...]

    def keys(self, columns: Columns) -> Keys:
        if len(self.titles) > 1:
            return {"label_column": list(self.titles)}
        (title,) = self.titles
        sign = self.evidence < Evidence.FOLDERS and _separator(title, columns[title])
        return {"label_column": title} | ({"label_separator": sign} if sign else {})


def columns_of(sheet: Sheet) -> dict[str, list[str]]:
    return {t: [plain(row[n]) for _, row in sheet.rows] for n, t in enumerate(sheet.titles) if t}


def _is_group(title: str) -> bool:
    own = words(title) - _FILLERS
    return len(own) == 1 and own.pop().removesuffix("id") in _GROUPS


def split_column(columns: Columns) -> tuple[str, list[str]] | None:
    """Its title, and each row's key in the experiment."""
    for title, cells in columns.items():
        keys = [_SPLIT_OF.get(cell.lower(), "") for cell in cells]
        if all(keys) and "train_data" in keys:
            return title, keys
    return None


def likeliest_labels(columns: Columns, homes: Sequence[str]) -> list[Choice]:
    """Those with the most evidence. `homes` are the folders of the rows' pictures."""
    usable = {
        title: cells
        for title, cells in columns.items()
        if any(cells) and not (_is_group(title) or words(title) & _NO_LABELS)
    }
    numbers = [
        t
        for t, cells in columns.items()
        if has_fractions(cells) and len({*cells}) > 1 and not _separator(t, cells)
    ]
    answers = [t for t, cells in usable.items() if {cell.lower() for cell in cells} <= _ANSWERS]
    choices = [Choice(Evidence.HINT, tuple(answers))] if len(answers) > 1 else []
    for title, cells in usable.items():
        own, distinct = words(title) - _FILLERS, set(cells)
        if len(distinct) < 2:
            continue
        if title in numbers or any(re.fullmatch(r"-?\d*\.\d+", cell) for cell in distinct):
            # Beside a column of classes, most numbers only describe the picture.
            if title in numbers and own and own <= _LABELS:
                choices.append(Choice(Evidence.TITLE, (title,)))
            elif title in numbers and own & _AMOUNTS:
                choices.append(Choice(Evidence.AMOUNT, (title,)))
            continue
        if list(cells) == list(homes):
            choices.append(Choice(Evidence.FOLDERS, (title,)))
        elif own and own <= _LABELS:
            choices.append(Choice(Evidence.TITLE, (title,)))
        elif title in answers and len(answers) > 1:
            continue
        elif own & _LABELS:
            choices.append(Choice(Evidence.HINT, (title,)))
        elif 2 * len(distinct) <= max(4, len(cells)) or _separator(title, cells):
            choices.append(Choice(Evidence.REPEATS, (title,)))
    if not choices:
        return [Choice(Evidence.REPEATS, (title,)) for title in numbers]
    best = [c for c in choices if c.evidence == max(other.evidence for other in choices)]
    # A class's number and its name are one label, and the name says more.
    cells_of = [columns[choice.titles[0]] for choice in best if len(choice.titles) == 1]
    sizes = {len(set(cells)) for cells in (*cells_of, list(zip(*cells_of, strict=True)))}
    if len(cells_of) == len(best) > 1 and len(sizes) == 1 and not any(map(has_fractions, cells_of)):
        return [min(best, key=lambda choice: columns[choice.titles[0]][0].isdecimal())]
    return best


def _is_list(cell: str) -> bool:
    return cell[:1] + cell[-1:] == "[]"


def _separator(title: str, cells: Sequence[str]) -> str | None:
    distinct = {cell for cell in cells if not _is_list(cell)}
    for sign in "|;, ":
        lists = [{part.strip() for part in cell.split(sign)} for cell in distinct]
        if not (several := [parts for parts in lists if len(parts) > 1]):
            continue
        # Commas and spaces also stand inside one name, as in "golden retriever".
        recur = sum(map(len, lists)) > len(set().union(*lists))
        is_plural = bool(words(title) & _PLURALS) and (sign == "," or recur)
        if sign in "|;" or is_plural or any(parts <= distinct for parts in several):
            return sign
    return None


def explain_labels(keys: Keys, columns: Columns, findings: LayoutFindings) -> None:
    titles, pictures = keys["label_column"], columns[keys["image_column"]]
    if isinstance(titles, list):
        findings.assume(f"Each of the columns {list_names(titles)} is a class, with yes or no.")
        rows = zip(*(columns[title] for title in titles), strict=True)
        if all(
            sum(cell.lower() in ("1", "true", "yes", "y", "x") for cell in r) == 1 for r in rows
        ):
            findings.assume(
                "The task is multilabel, though each picture has exactly one class. For "
                "classification, give the sheet one column with the class's name."
            )
        return
    findings.assume(f"The labels are in the column {titles!r}.")
    cells = columns[titles]
    if sign := keys.get("label_separator"):
        findings.assume(f"A cell lists several labels, with {sign!r} between them.")
    elif all(map(_is_list, filter(None, cells))):
        findings.is_multilabel = True
    elif len(set(zip(pictures, cells, strict=True))) > len(set(pictures)):
        findings.is_multilabel = True
        findings.assume("A picture with several rows has all of their labels.")


def find_groups(columns: Columns, pictures: Sequence[str], findings: LayoutFindings) -> None:
    titles = (t for name in _GROUPS for t in filter(_is_group, columns) if name in t.lower())
    for title in titles:
        if not 1 < (count := len(set(columns[title]))) < len(set(pictures)):
            continue
        if all(columns[title]):
            findings.group_column, findings.group_count = title, count
            return
        findings.ask(
            f"Should pictures with the same {title!r} stay on one side of the split? Then fill in "
            "its empty cells, and name it as the column of validation_groups."
        )
