"""Finds the splits and groups that the data states in a column, in folders or in lists."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from dbx_lib import storage
from dbx_lib.config.schema import convert
from dbx_lib.data.prepare.unlabelled import open_unlabelled
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources import AnySource
from dbx_lib.data.sources.choosing import find_stated_splits
from dbx_lib.data.sources.drawn import read_json
from dbx_lib.data.sources.files import FileSource
from dbx_lib.data.sources.lists import match_line, spellings, stem_of
from dbx_lib.data.stated import (
    FOLDER,
    TRAIN,
    columns_of_splits,
    group_rank,
    split_of,
    stated_splits,
    surely_names_groups,
    words,
)
from dbx_lib.errors import InputError
from dbx_lib.tools.init import sheets
from dbx_lib.tools.init.known import Known
from dbx_lib.tools.init.quoting import list_names
from dbx_lib.tools.init.readings import Findings, Keys, Listing, Sources, in_order
from dbx_lib.tools.init.tree import Folder, without_split

Lists = dict[str, str | Listing]  # by split
_MOST_LISTS, _LINES_TRIED = 12, 200


def divide(
    sources: Sources, root: Folder, known: Known, findings: Findings, workspace: Workspace
) -> Sources:
    """With a source for each split that the training data states within itself."""
    train = sources[TRAIN]
    settings = convert(train, AnySource, "data")
    source = open_unlabelled(settings, workspace)
    title, sides = find_stated_splits(source, settings)
    if TRAIN in sides:
        origin = "pictures' folders say" if title == FOLDER else f"column {title!r} says"
        findings.assume(f"The {origin} which split each picture belongs to.")
        taken = {cell for own in sides.values() for cell in own}
        if title != FOLDER and (rest := sorted({*source.texts(title)} - taken)):
            findings.ask(f"Is {list_names(rest)} under {title!r} a split? Those rows are not used.")
        parts = {
            s: train | {"where": train.get("where", {}) | {title: own}} for s, own in sides.items()
        }
        # There may be a second column, as `is_test` is beside `is_val`.
        return divide(
            in_order(parts | sources | {TRAIN: parts[TRAIN]}), root, known, findings, workspace
        )
    if (
        len(sources) > 1
        or not isinstance(source, FileSource)
        or getattr(settings, "list", "") is not None
    ):
        return sources
    stems = [stem_of(name).removesuffix(train.get("image_suffix", "")) for name, _ in source.images]
    found = itertools.chain(_split_lists(root, train, stems), _split_tables(root, known))
    for path, lists in itertools.islice(found, 1):
        findings.assume(f"{path} says which split each picture belongs to.")
        return in_order({split: train | {"list": own} for split, own in lists.items()})
    return sources


def _listing(names: Iterable[str]) -> Listing:
    return Listing("".join(f"{name}\n" for name in names), "txt")


def _split_lists(root: Folder, train: Keys, stems: list[str]) -> Iterator[tuple[str, Lists]]:
    """Files whose paths differ only in the split. Without one for training, that is the rest."""
    kinds: dict[str, dict[str, str]] = {}
    for home, name in sorted(root.ending(*sheets.SUFFIXES), key=lambda file: len(file[1])):
        if (split := split_of(stem_of(name)) or home.split) and home.file(name) != train.get(
            "path"
        ):
            kinds.setdefault(without_split(home.file(name)), {}).setdefault(split, home.file(name))
    folder = train.get("images") or train.get("root") or train.get("path", "")
    names = spellings(stems, folder, train.get("image_suffix", "")) if kinds else {}

    def listed(path: str, most: int | None = None) -> list[str | None]:
        with contextlib.suppress(InputError):
            lines = itertools.islice(storage.read_names(path, "list").values(), most)
            return [found.stem if (found := match_line(line, names)) else None for line in lines]
        return []

    def share(path: str) -> float:
        return sum(map(bool, tried := listed(path, _LINES_TRIED))) / max(1, len(tried))

    candidates = sorted(kinds.values(), key=lambda paths: -len(paths))[:_MOST_LISTS]
    fitting = [{s: path for s, path in paths.items() if share(path) >= 0.5} for paths in candidates]
    for paths in sorted(
        fitting, key=lambda paths: (TRAIN not in paths, -share(paths.get(TRAIN, "")))
    ):
        if paths.keys() - {TRAIN}:
            others = {
                stem for path in paths.values() for stem in listed(path) if TRAIN not in paths
            }
            if rest := paths.get(TRAIN) or [stem for stem in stems if stem not in others]:
                yield (
                    min(paths.values()),
                    {**paths, TRAIN: rest if isinstance(rest, str) else _listing(rest)},
                )


def _split_tables(root: Folder, known: Known) -> Iterator[tuple[str, Lists]]:
    """A sheet of pictures and their splits, two lists that are joined, or JSON by split."""
    tables = [(t.path, t.cells[t.image], t.cells) for t in sheets.find_tables(root)]
    for home in root.walk() if known.numbered_split else ():
        if home.files.keys() >= {*known.numbered_split}:
            paths = [*map(home.file, known.numbered_split)]
            files, flags = (
                dict(line.partition(" ")[::2] for line in storage.read_names(p, "list").values())
                for p in paths
            )
            tables.append(
                (paths[1], [*files.values()], {"is_train": [flags.get(n, "") for n in files]})
            )
    for home, name in root.ending("split.json", "splits.json"):
        with contextlib.suppress(InputError, AttributeError, TypeError):
            rows = [
                (str(own), key)
                for key, names in read_json(home.file(name)).items()
                for own in names
            ]
            tables.append(
                (home.file(name), [row[0] for row in rows], {"split": [row[1] for row in rows]})
            )
    for path, pictures, columns in tables:
        for title, sides in columns_of_splits(columns).items():
            parts = {
                s: [n for n, cell in enumerate(columns[title]) if cell in own]
                for s, own in sides.items()
            }
            for group in filter(surely_names_groups, columns):
                trained, *others = (
                    {columns[group][n] for n in own} - {""} for own in parts.values()
                )
                if shared := trained & set().union(*others):
                    raise InputError(
                        f"{path} has the {group!r} {min(shared)!r} in two splits, so the scores "
                        "would flatter. Keep each group on one side."
                    )
            if TRAIN in parts:
                yield (
                    path,
                    {
                        s: _listing(dict.fromkeys(pictures[n] for n in own))
                        for s, own in parts.items()
                    },
                )


def find_groups(train: Keys, root: Folder, findings: Findings, workspace: Workspace) -> None:
    """Failing those, folds: one of them is then held out."""
    for table in sheets.find_tables(root, lambda path: path != train.get("path")):
        titles = [
            t
            for t in table.others
            if surely_names_groups(t) and len({*table.cells[t]}) < table.count
        ]
        if titles and not table.split:
            findings.ask(
                f"Should pictures with the same {titles[0]!r} in {table.path} stay on one side of "
                "the split? Then give the labels as a sheet with that column."
            )
    if train["type"] in (
        "image_folder",
        "mask_folder",
        "coco",
        "labelme",
        "voc",
        "yolo",
    ):  # no columns
        return
    source = open_unlabelled(convert(train, AnySource, "data"), workspace)
    ranks = {title: rank for title in source.columns if (rank := group_rank(title)) is not None}
    folds = [title for title in source.columns if {"fold", "kfold"} & {*words(title)}]
    for title in (*sorted(ranks, key=ranks.__getitem__), *folds):
        cells = [*source.texts(title)]
        is_label = title in np.ravel(train.get("label_column", ())).tolist() or stated_splits(
            title, cells
        )
        if is_label or not 1 < (count := len({*cells})) < len(cells):
            continue
        if all(cells):
            findings.groups = title, count
            return
        findings.ask(
            f"Should pictures with the same {title!r} stay on one side of the split? Then fill in "
            "its empty cells, and name it as the column of validation_groups."
        )
