"""Proposes folders as classes, unless they seem to be splits, parts of a download, or masks."""

import re
from collections.abc import Iterator

from dbx_lib.data.sources.lists import stem_of
from dbx_lib.data.stated import TRAIN, split_of, words
from dbx_lib.tools.init import sheets
from dbx_lib.tools.init.masks import share_like_masks
from dbx_lib.tools.init.quoting import as_argument, printable
from dbx_lib.tools.init.readings import Evidence, Keys, Reading
from dbx_lib.tools.init.tree import IMAGES, Folder


def _are_no_classes(home: Folder) -> bool:
    """Among many classes, there may be a bullet train and a test tube."""
    names = [folder.name for folder in home.filled]
    splits = [*filter(None, map(split_of, names))]
    are_parts = len(names) > len({re.sub(r"\d+", "", name) for name in names}) == 1
    # As with `fold0/cat` and `fold1/cat`, the inner folders may be the classes.
    inner = {frozenset(own.name for own in folder.filled) for folder in home.filled}
    is_crossed = len(inner) == 1 < min(len(names), sum(not split_of(name) for name in min(inner)))
    return (
        (len({*splits}) > 1 and 2 * len(splits) >= len(names))
        or (are_parts and not {*words(names[0])}.isdisjoint((*IMAGES, "fold", "split")))
        or is_crossed
        or len(names) < sum(bool(folder.pictures) for folder in home.folders.values())
    )


def _other_split(part: Folder, train: Folder) -> Keys | None:
    """In class folders too, or in a sheet with the same classes, as Tiny ImageNet has it."""
    while len(part.filled) == 1 and part.filled[0].name not in train.folders:
        if keys := sheets.source_with_classes(part, train.folders):
            return keys
        part = part.filled[0]
    is_alike = part.folders.keys() & train.folders or (part.filled and not _are_no_classes(part))
    own = {"type": "image_folder", "path": part.path}
    return own if is_alike else sheets.source_with_classes(part, train.folders)


def propose(root: Folder) -> Iterator[Reading]:
    parts = root.unwrapped().parts() or {TRAIN: root}
    train = parts.pop(TRAIN).unwrapped()
    source = {"type": "image_folder", "path": train.path}
    if not train.filled:
        why = (
            f"{train.path} has no class folders, masks, annotations or sheet of labels. Give the "
            "folder that holds both the pictures and their labels, or the masks as --masks DIR."
        )
        yield Reading(why, Evidence.LAST, 0.01)
    elif (
        _are_no_classes(train)
        or 0.25 <= share_like_masks(train, train.pictures, strictly=True) <= 0.75
    ):
        names = printable(", ".join(folder.name for folder in [*train.folders.values()][:8]))
        why = (
            f"{train.path} has the folders {names}, which are not classes, or not all of them. "
            "Give a folder that has only class folders, or that of the pictures and that of their "
            f"masks as --masks DIR. If they are classes, give the source {as_argument(source)}."
        )
        yield Reading(why, Evidence.LAST, 0.6)
    else:
        others = {
            split: keys for split, part in parts.items() if (keys := _other_split(part, train))
        }
        # A second file of the same name is no further example.
        used = (*train.filled, *map(parts.__getitem__, others))
        count = sum(len({*map(stem_of, part.pictures)}) for part in used)
        yield Reading(
            f"Each folder in {train.path} is a class.",
            Evidence.FOLDERS if len(train.filled) > 1 else Evidence.LAST,
            count / len(root.pictures),
            {TRAIN: source} | others,
            weight=1 if len(train.filled) > 1 else 0.3,  # a sheet's fault may say more
        )
