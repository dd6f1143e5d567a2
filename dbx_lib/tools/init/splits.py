"""Finds the splits and groups that the data states in a column, in folders or in lists."""

import contextlib
import itertools
from collections.abc import Iterator

from dbx_lib import storage
from dbx_lib.config.schema import convert
from dbx_lib.data.prepare.unlabelled import open_unlabelled
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources import AnySource
from dbx_lib.data.sources.base import Source
from dbx_lib.data.sources.choosing import find_stated_splits
from dbx_lib.data.sources.files import FileSource
from dbx_lib.data.sources.lists import match_line, spellings, stem_of
from dbx_lib.data.stated import FOLDER, TRAIN, group_rank, stated_splits, words
from dbx_lib.errors import InputError
from dbx_lib.tools.init import sheets
from dbx_lib.tools.init.known import Known
from dbx_lib.tools.init.readings import Findings, Keys, Listing, Sources, in_order
from dbx_lib.tools.init.tree import Folder, split_of, without_split

_MOST_LISTS, _LINES_TRIED = 12, 200


def divide(
    sources: Sources, root: Folder, known: Known, findings: Findings, workspace: Workspace
) -> Sources:
    """With a source for each split that the training data states within itself."""
    train = sources[TRAIN]
    settings = convert(train, AnySource, "data")
    source = open_unlabelled(settings, workspace)
    _find_groups(source, findings)
    title, sides = find_stated_splits(source, settings)
    parts: Sources = {
        s: {"where": train.get("where", {}) | {title: own}} for s, own in sides.items()
    }
    origin = "pictures' folders say" if title == FOLDER else f"column {title!r} says"
    if (
        not parts
        and len(sources) == 1
        and isinstance(source, FileSource)
        and getattr(settings, "list", "") is None
    ):
        suffix = train.get("image_suffix", "")
        stems = [stem_of(name).removesuffix(suffix) for name, _ in source.images]
        origin, parts = next(_find_lists(root, known, train, stems), ("", {}))
    if TRAIN not in parts:
        return sources
    findings.assume(f"The {origin} which split each picture belongs to.")
    return in_order(
        sources | {s: train | keys for s, keys in parts.items() if s == TRAIN or s not in sources}
    )


def _find_lists(
    root: Folder, known: Known, train: Keys, stems: list[str]
) -> Iterator[tuple[str, Sources]]:
    """A list for each split, a sheet of pictures and their splits, or two lists that are joined."""
    kinds: dict[str, dict[str, str]] = {}
    for home, name in sorted(root.ending(*sheets.SUFFIXES), key=lambda file: len(file[1])):
        if (split := split_of(stem_of(name))) and home.file(name) != train.get("path"):
            kinds.setdefault(home.file(without_split(name)), {}).setdefault(split, home.file(name))
    candidates = [paths for paths in kinds.values() if TRAIN in paths][:_MOST_LISTS]
    folder = train.get("images") or train.get("root") or train.get("path", "")
    names = spellings(stems, folder, train.get("image_suffix", "")) if candidates else {}

    def share(path: str) -> float:
        with contextlib.suppress(InputError):
            lines = [*itertools.islice(storage.read_names(path, "list").values(), _LINES_TRIED)]
            return sum(bool(match_line(line, names)) for line in lines) / max(1, len(lines))
        return 0

    for paths in sorted(candidates, key=lambda paths: (-share(paths[TRAIN]), -len(paths))):
        if share(paths[TRAIN]) >= 0.5 and len(paths) > 1:
            lists = {split: {"list": path} for split, path in paths.items() if share(path) >= 0.5}
            yield f"lists such as {paths[TRAIN]} say", lists
    tables = [(t.path, t.cells[t.image], t.cells) for t in sheets.find_tables(root)]
    for home in (
        f for f in root.walk() if known.numbered_split and f.files.keys() >= {*known.numbered_split}
    ):
        files, flags = (
            dict(
                line.partition(" ")[::2]
                for line in storage.read_names(home.file(n), "list").values()
            )
            for n in known.numbered_split
        )
        tables.append(
            (
                home.file(known.numbered_split[1]),
                [*files.values()],
                {"is_train": [flags.get(n, "") for n in files]},
            )
        )
    for path, pictures, columns in tables:
        for title, cells in columns.items():
            rows = dict(zip(pictures, cells, strict=True))
            texts = {
                s: "".join(f"{n}\n" for n in rows if rows[n] in own)
                for s, own in stated_splits(title, cells).items()
            }
            if texts:
                yield (
                    f"file {path} says",
                    {s: {"list": Listing(text, "txt")} for s, text in texts.items()},
                )


def _find_groups(source: Source, findings: Findings) -> None:
    """Failing those, folds: one of them is then held out."""
    ranks = {title: rank for title in source.columns if (rank := group_rank(title)) is not None}
    folds = [title for title in source.columns if {"fold", "kfold"} & {*words(title)}]
    for title in (*sorted(ranks, key=ranks.__getitem__), *folds):
        cells = [*source.texts(title)]
        if not 1 < (count := len({*cells})) < len(cells) or stated_splits(title, cells):
            continue
        if all(cells):
            findings.groups = title, count
            return
        findings.ask(
            f"Should pictures with the same {title!r} stay on one side of the split? Then fill in "
            "its empty cells, and name it as the column of validation_groups."
        )
