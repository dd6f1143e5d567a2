"""Splits and groups that the data itself states, in a column or in its folders."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dbx_lib.targets.index import plain

FOLDER = "folder"  # in `where`, for pictures that are files: any folder in a picture's path
SPLITS = TRAIN, VALIDATION, TEST = "train", "validation", "test"
# Each in order of preference. Pascal VOC has both train.txt and trainval.txt.
SPLIT_NAMES = {
    TRAIN: ("train", "training", "trainval"),
    VALIDATION: ("validation", "val", "valid", "validate", "dev", "eval", "publictest"),
    TEST: ("test", "testing", "holdout", "privatetest"),
}
_SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}
_SURE_TITLES = {"split", "partition", "subset"}
_SPLIT_TITLES = {
    "set",
    "usage",
    "phase",
    "stage",
    "mode",
    "fold",
    "dataset",
    "group",
    "use",
    "part",
}
_SPLIT_TITLES |= {"kfold", *_SURE_TITLES}
_MOST_SPLITS = 32  # different cells
FILLERS = {"id", "ids", "uid", "instance", "name", "names", "number", "no", "nr", "idx", "index"}
FILLERS |= {"code", "key", "num", "ref", "hash", "uuid"}
_PEOPLE = ("patient", "subject", "participant", "person", "animal")
_GROUPS = (*_PEOPLE, "case", "lesion", "study", "scene", "slide", "video", "group")  # widest first
_YES, _NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}

Sides = dict[str, list[str]]  # by split, the cells that mean it


def words(name: str) -> list[str]:
    parted = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", parted.lower())


def split_named(name: str) -> str | None:
    """The split that this very name is, as `Val`, `train2017` and `test_set` are."""
    own = "".join(word for word in words(name) if word.isalpha())
    return _SPLIT_OF.get(own) or _SPLIT_OF.get(re.sub("(set|data|list)$", "", own))


def split_of(name: str) -> str | None:
    """The split that a name mentions, as `seg_train` and nnU-Net's `imagesTr` do."""
    short = (
        {"Tr": TRAIN, "Ts": TEST}.get(re.sub("^(images|labels)", "", name)) if name[2:] else None
    )
    return short or split_named(name) or next(filter(None, map(split_named, words(name))), None)


def _flagged_split(title: str) -> str | None:
    """That for which a column such as `is_train` says yes."""
    own = [word for word in words(title) if word not in ("is", "in", "for", "img", "image")]
    return split_named("".join(own))


def may_state_splits(title: str) -> bool:
    own = set(words(title))
    return bool(own & _SPLIT_TITLES or _flagged_split(title) or {TRAIN, TEST} <= own)


def stated_splits(title: str, cells: Iterable[str]) -> Sides:
    """Empty unless the cells state two or more. One that states none is in none of them."""
    if len(written := Counter(cells)) > _MOST_SPLITS:
        return {}
    counts, sides, total = Counter[str](), dict[str, str | None](), written.total()
    for cell, count in written.items():
        counts[plain(cell)] += count
    filled, is_sure = counts.keys() - {""}, bool(_SURE_TITLES & {*words(title)})
    if (flagged := _flagged_split(title)) and {cell.lower() for cell in filled} <= _YES | _NO:
        other = TEST if flagged == TRAIN else TRAIN
        sides = {cell: flagged if cell.lower() in _YES else other for cell in counts}
        trained = sum(counts[cell] for cell in counts if sides[cell] == TRAIN)
        if split_named(title) and 3 * trained < total:  # a class, which may well be a train
            return {}
    elif filled <= {*"0123"} and len(filled) <= 3 and is_sure:
        order = sorted(
            filled, key=lambda cell: (counts[cell] < max(counts[c] for c in filled), cell)
        )
        sides = dict(zip(order, SPLITS if len(order) == 3 else SPLITS[::2], strict=False))
    else:
        sides = {cell: (split_of if is_sure else split_named)(cell) for cell in filled}
        if 2 * sum(counts[c] for c in filled if sides[c]) < total and not may_state_splits(title):
            return {}
        if TRAIN not in sides.values() and is_sure:  # what is not for testing
            spare = [cell for cell, count in counts.items() if count and not sides.get(cell)]
            spare = spare or [cell for cell in filled if sides[cell] == VALIDATION]
            sides |= dict.fromkeys(spare, TRAIN)
    found = {split: sorted(c for c in sides if sides[c] == split) for split in SPLITS}
    found = {split: own for split, own in found.items() if own}
    return found if len(found) > 1 else {}


def columns_of_splits(columns: Mapping[str, Sequence[str]]) -> dict[str, Sides]:
    """By title. Among other columns of yes and no, a `train` is a class."""
    answers = [t for t, own in columns.items() if {*map(_spelling, {*own})} <= {"", "0", "1"}]
    is_class = len(answers) > 2
    found = {
        t: stated_splits(t, own)
        for t, own in columns.items()
        if not (is_class and t in answers and t.lower() == TRAIN)
    }
    return {title: sides for title, sides in found.items() if sides}


def split_folders(names: Iterable[str], *, skipped: int = 0) -> Sides:
    """Of files' relative paths. The first `skipped` folders are something else, such as classes."""
    homes = Counter(name.rpartition("/")[0] for name in names)
    cells = Counter[str]()
    for home, count in homes.items():
        cells[next(filter(split_named, home.split("/")[skipped:]), "")] += count
    return stated_splits("", cells.elements())


def group_rank(title: str) -> int | None:
    """For a title such as `Patient ID`, the lower the wider its groups are."""
    own = [word.removesuffix("id") for word in words(title) if word not in FILLERS]
    if len(own) != 1 or own[0] not in _GROUPS:
        return None
    is_bare = own == words(title)
    return None if is_bare and own[0] in ("animal", "group", "person") else _GROUPS.index(own[0])


def surely_names_groups(title: str) -> bool:
    """Without an `id`, a `scene` or a `case` may be a kind and not an individual."""
    is_bare = len(words(title)) == 1 and not title.lower().endswith("id")
    return group_rank(title) is not None and (not is_bare or title.lower() in _PEOPLE)


@dataclass(frozen=True)
class Where:
    """A source's key `where`. Cells and values match in any letter case, and 1.0 matches 1."""

    given: Mapping[str, Sequence[object]] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [title for title in self.given if title != FOLDER]

    def takes(self, title: str, cell: str) -> bool:
        return _spelling(cell) in map(_spelling, self.given[title])

    def takes_file(self, name: str, *, skipped: int = 0) -> bool:
        homes = name.split("/")[skipped:-1]
        return FOLDER not in self.given or any(self.takes(FOLDER, home) for home in homes)


def _spelling(cell: object) -> str:
    text = plain(str(cell).strip()).casefold()
    return "1" if text in _YES else "0" if text in _NO else text
