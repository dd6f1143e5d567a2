"""Proposes the layouts that hold boxes, and decides between boxes and outlines."""

import contextlib
import heapq
import itertools
import posixpath
import re
from collections.abc import Iterator

from dbx_lib import storage
from dbx_lib.data.sources import yolo
from dbx_lib.data.sources.coco import has_area
from dbx_lib.data.sources.drawn import read_json
from dbx_lib.data.stated import TRAIN, split_of
from dbx_lib.errors import InputError
from dbx_lib.tools.init.readings import LESSER, Evidence, Findings, Keys, Reading, Sources, in_order
from dbx_lib.tools.init.tree import Folder

_MOST_READ, _MOST_FILES = 12, 200
_LEAST_MASKS = 0.1  # of the files
_ASK_FOR_BOXES = (
    "Are boxes around the objects what you need, such as to count them? Their outlines are now "
    "learned as masks. For boxes, run `init` with --task detection."
)
_YOLO_LINE = re.compile(rb"(?m)^\W*\d+(\.0)?([ \t,;]+[01]?[.,]?[\de-]+){4}")


def _starts_with(root: Folder, suffix: str, pattern: re.Pattern[bytes]) -> list[Folder]:
    """The folders in which one of the largest files with that suffix matches. Many have no box."""
    found = []
    for folder in itertools.islice((f for f in root.walk() if any(f.files.values())), _MOST_FILES):
        names = (n for n, size in folder.files.items() if size and n.lower().endswith(suffix))
        largest = heapq.nlargest(_MOST_READ, names, key=folder.files.__getitem__)
        starts = (storage.read_range(folder.file(name), 0, 4096) for name in largest)
        found += [folder] * any(map(pattern.search, starts))
    return found


def _share(root: Folder, folders: list[Folder], suffix: str) -> float:
    count = sum(name.lower().endswith(suffix) for folder in folders for name in folder.files)
    return min(1, count / max(1, len(root.pictures)))


def read_yolo(path: str, by_split: Sources | None = None) -> tuple[Sources, str]:
    """A data.yaml's splits, and a sentence on each that is not where it says.

    The file needs a `val`, so people give it their test or their training pictures.
    """
    places, sources, told = yolo.describe(path).places, Sources(), ""
    for key, own in places.items():
        named = split_of(own[0].removeprefix(posixpath.dirname(path)))
        is_test = own == places["test"] if "test" in places else named == "test"
        split = "test" if key == "validation" and is_test else key
        if lost := [place for place in own if not storage.exists(place)]:
            other = (by_split or {}).get(split) if split != TRAIN else None
            sources |= {split: other} if other else {}
            instead = f"{other['path']} is taken for it" if other else "it is left out"
            told += f" The {key} split of {path} is not at {lost[0]}, so {instead}."
        elif key == TRAIN or own != places.get(TRAIN):
            word = key.replace("validation", "val")
            sources[split] = {"type": "yolo", "path": path, "split": word}
    return in_order(sources), told


def _by_split(root: Folder, kind: str) -> Sources:
    top = root.unwrapped()
    pictures = next((f for f in top.folders.values() if f.name.lower() == "images"), top)
    parts = top.parts() or (pictures.parts() if kind == "yolo" else {}) or {TRAIN: root}
    return {split: {"type": kind, "path": folder.path} for split, folder in parts.items()}


def propose(root: Folder) -> Iterator[Reading]:
    """Class folders often come with boxes too, so those in many folders count for less."""
    if folders := _starts_with(root, ".xml", re.compile(rb"(?i)<bndbox>")):
        sources, share = _by_split(root, "voc"), _share(root, folders, ".xml")
        if len(sources) == 1 and (home := folders[0].parent) and len(folders) == 1:
            sources[TRAIN]["path"] = folders[0].path
            beside = [f for f in home.filled if f.name.lower() in ("jpegimages", "images")]
            sources[TRAIN] |= {} if folders[0].pictures else {"images": (beside or [home])[0].path}
        evidence = Evidence.OUTLINES if len(folders) <= len(sources) else Evidence.HINT
        yield Reading("The XML files have Pascal VOC's boxes.", evidence, share, sources, LESSER)
    if folders := _starts_with(root, ".txt", _YOLO_LINE):
        sources, told, by_split = {}, "", _by_split(root, "yolo")
        for home, name in itertools.islice(root.ending(*yolo.YAML_SUFFIXES), _MOST_READ):
            with contextlib.suppress(InputError):
                sources, told = read_yolo(home.file(name), by_split)
            if sources:
                break
        # Pictures of nothing need no file, so a few say enough where they are called labels.
        is_sure = sources or "/labels/" in f"{folders[0].path.removeprefix(root.path)}/".lower()
        share = 1 if is_sure else _share(root, folders, ".txt")
        why = "The text files have YOLO's boxes." + told * bool(sources)
        sources = sources or by_split
        evidence = Evidence.OUTLINES if is_sure or len(folders) <= len(sources) else Evidence.HINT
        yield Reading(why, evidence, share, sources, LESSER)


def for_task(readings: list[Reading], asked: str | None, findings: Findings) -> list[Reading]:
    """Where there are both masks and boxes, as in Pascal VOC, no score can tell which is meant."""

    def of_type(*kinds: str) -> list[Reading]:
        return [one for one in readings if one.sources and one.sources[TRAIN]["type"] in kinds]

    boxes = of_type("voc", "yolo")
    if asked == "detection":
        return of_type("voc", "yolo", "coco", "labelme") or readings
    if boxes and any(one.share >= _LEAST_MASKS for one in of_type("mask_folder")):
        if not asked:
            findings.ask(_ASK_FOR_BOXES)
        return [one for one in readings if one not in boxes]
    return readings


def _outlined(keys: Keys) -> list[bool]:
    """For some objects, whether each has an outline."""
    if keys["type"] == "coco":
        shapes = [one.get("segmentation") for one in read_json(keys["path"])["annotations"]]
        return [*map(has_area, shapes)]
    names = (file.name for file in storage.walk_files(keys["path"]))
    files = itertools.islice(
        (name for name in names if name.lower().endswith(".json")), _MOST_FILES
    )
    documents = (read_json(storage.join(keys["path"], name)) for name in files)
    return [one.get("shape_type") != "rectangle" for own in documents for one in own["shapes"]]


def means_boxes(keys: Keys, findings: Findings) -> bool:
    """Of a source whose objects may be learned either as masks or as boxes."""
    outlined = [True]
    with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):  # opening will say
        outlined = _outlined(keys)
    if 2 * sum(outlined) < len(outlined):
        findings.assume(
            "Most objects have only a box, so the task is detection. For masks of LabelMe's "
            "rectangles, run `init` with --task segmentation."
        )
        return True
    findings.ask(_ASK_FOR_BOXES)
    return False
