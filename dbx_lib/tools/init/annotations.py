"""Proposes the exports of annotation tools, which it recognises by their content."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from dbx_lib.data.sources.drawn import read_json
from dbx_lib.data.stated import TRAIN, split_of, words
from dbx_lib.errors import InputError
from dbx_lib.tools.init.readings import LESSER, Evidence, Keys, Reading, Sources, in_order
from dbx_lib.tools.init.tree import Folder, without_split

_MOST_READ = 12


def _kind_of(document: Any) -> tuple[str, int]:
    """And how many pictures a COCO file lists."""
    with contextlib.suppress(TypeError, KeyError, AttributeError):
        if {"shapes", "imagePath"} <= set(document):
            return "labelme", 1
        if any(one.get("segmentation") or one.get("bbox") for one in document["annotations"]):
            return "coco", len(document["images"])
    return "", 0


def coco_source(home: Folder, name: str) -> Keys:
    """Splits may reuse their pictures' names, so each gets its own folder if it has one."""
    above = home if home.pictures or not home.parent else home.parent
    own = (
        f
        for f in above.walk(2)
        if f.pictures and f is not above and {*words(f.name)} <= {*words(name)}
    )
    images = next(own, above)
    return {"type": "coco", "path": home.file(name)} | (
        {} if images is home else {"images": images.path}
    )


def propose(root: Folder) -> Iterator[Reading]:
    files = [*root.ending(".json")]
    # COCO's own download repeats its pictures in other files.
    chosen = [(home, name) for home, name in files if name.startswith("instances_")] or files
    chosen.sort(key=lambda file: not split_of(file[1]))
    sets: dict[str, tuple[Sources, list[int]]] = {}
    for home, name in itertools.islice(chosen, _MOST_READ):
        try:
            kind, count = _kind_of(read_json(home.file(name)))
        except InputError as error:
            yield Reading(str(error), Evidence.LAST, 0.5)
            continue
        if kind == "labelme":
            parts = root.unwrapped().parts() or {TRAIN: root}
            found = {
                s: {"type": kind, "path": f.path}
                for s, f in parts.items()
                if any(f.ending(".json"))
            }
            share = len(files) / max(1, len(root.pictures))
            yield Reading(
                "The JSON files are LabelMe's.", Evidence.OUTLINES, share, in_order(found)
            )
            return
        if kind:
            split, path = split_of(name) or home.split or TRAIN, home.file(name)
            sources, counts = sets.setdefault(without_split(path), ({}, []))
            if split in sources:  # a rival, since their names do not tell them apart
                sources, counts = sets.setdefault(path, ({}, []))
            sources[split] = coco_source(home, name)
            counts.append(count)
    for sources, counts in sets.values():
        sources = in_order(sources) or {TRAIN: next(iter(sources.values()))}
        why = f"{sources[TRAIN]['path']} has COCO's annotations."
        share = min(1, sum(counts) / max(1, len(root.pictures)))
        yield Reading(
            why, Evidence.OUTLINES, share, sources, weight=1 if len(sources) > 1 else LESSER
        )
