"""Lists the data once, has each kind of source propose how to read it, and takes the best."""

import posixpath
from collections.abc import Iterator

from dbx_lib import storage
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.data.sources.yolo import YAML_SUFFIXES
from dbx_lib.data.stated import TRAIN, split_of
from dbx_lib.errors import InputError
from dbx_lib.tools.init import annotations, boxes, classes, containers, known, pairs, sheets
from dbx_lib.tools.init.readings import Evidence, Findings, Reading, Sources, choose
from dbx_lib.tools.init.tree import Folder, without_split


def read_layout(
    path: str, masks: str | None, findings: Findings, asked: str | None = None
) -> tuple[Sources, Folder, known.Known]:
    """Also returns the listing, and the row of the data set if it is a known one."""
    for place in filter(None, (path, masks)):
        if not storage.exists(place):
            raise InputError(
                f"{place} does not exist. Give the data's folder or file, or a source."
            )
    root = _listing(path, masks)
    row = known.recognise(root)
    if masks and masks != path:
        images, labels = root.folders.values()
        readings = [pairs.read_pairs(root, [(images, labels)], row)]
    elif root.path == path:
        readings = [
            *known.propose(root, row),
            *pairs.propose(root, row),
            *annotations.propose(root),
            *boxes.propose(root),
        ]
        readings += [*sheets.propose(root), *classes.propose(root), *containers.propose(root)]
    else:
        readings = [*_for_a_file(path, root)]
    sources = choose(boxes.for_task(readings, asked, findings), path, findings)
    tops = (f for f in root.walk(3) if f.split and f.parent and not f.parent.split)
    lists = (f.file(n) for f, n in root.ending(*sheets.SUFFIXES) if split_of(n) and not f.split)
    findings.unused += [*(folder.path for folder in tops if folder.pictures), *lists]
    return sources, root, row


def _listing(path: str, masks: str | None) -> Folder:
    if masks and masks != path:
        return Folder("", folders={own: Folder.listed(own) for own in (path, masks)})
    if storage.is_folder(path):
        return Folder.listed(path)
    if not path.lower().endswith((".json", *sheets.SUFFIXES)):
        return Folder("")
    # Labels may lie in a folder of their own, beside that of the pictures.
    home = Folder.listed(posixpath.dirname(path))
    is_apart = home.name.lower() in ("annotations", "labels", "meta", "metadata")
    return Folder.listed(posixpath.dirname(home.path)) if is_apart and not home.pictures else home


def _for_a_file(path: str, root: Folder) -> Iterator[Reading]:
    folder, name = posixpath.split(path)
    if has_picture_suffix(name) or name.lower().endswith(".npy"):
        yield Reading(f"{path} is one picture. Give the data set's folder.", Evidence.LAST, 1)
    elif name.lower().endswith(YAML_SUFFIXES):
        sources, told = boxes.read_yolo(path)
        why = "is YOLO's description" if sources else "names no training pictures as YOLO's does"
        yield Reading(f"{path} {why}.{told}", Evidence.LAST, 1, sources)
    elif name.lower().endswith(".json"):
        home = next(own for own in root.walk(1) if own.path == folder)
        yield Reading(
            f"{path} is a COCO file.",
            Evidence.LAST,
            1,
            {TRAIN: annotations.coco_source(home, name)},
        )
    elif root.path:
        # With `train.csv` come the sheets whose names differ only in the split.
        def is_meant(other: str) -> bool:
            is_alike = split_of(name) == TRAIN and without_split(other) == without_split(path)
            return other == path or (is_alike and split_of(posixpath.basename(other)) != TRAIN)

        # The source itself says best what a sheet lacks.
        plain = Reading(
            f"{path} is a sheet.", Evidence.LAST, 1, {TRAIN: {"type": "csv", "path": path}}
        )
        found = sheets.propose(root, is_meant)
        yield from found + [plain] * (not any(reading.sources for reading in found))
    else:
        yield from containers.propose_file(path)
