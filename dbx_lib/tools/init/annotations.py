"""Recognises the exports of annotation tools by their content, and refuses boxes by name."""

import contextlib
import posixpath
import re

from dbx_lib import storage
from dbx_lib.data.sources.drawn import read_json
from dbx_lib.errors import InputError
from dbx_lib.tools.init import folders
from dbx_lib.tools.init.findings import Keys, Sources
from dbx_lib.tools.init.quoting import as_argument

_HOMES = ("", "annotations")  # where a COCO file may lie, below the data's folder
_MOST_READ = 12
# By suffix, how the start of a file of detections looks, and what to call it.
_DETECTIONS = {
    ".txt": (rb"\A\s*\d+( +[01](\.[\de-]+)?){4}", "YOLO's text labels"),
    ".xml": (rb"<bndbox>", "Pascal VOC's boxes"),
    ".csv": (rb"(?i)\A[^\n]*\b(x_?min|bbox)", "a sheet of boxes"),
}


def kind_of(path: str) -> str | None:
    with contextlib.suppress(InputError, TypeError, KeyError, AttributeError):
        document = read_json(path)
        if {"shapes", "imagePath"} <= set(document):
            return "labelme"
        if any(annotation.get("segmentation") for annotation in document["annotations"]):
            return "coco"
        if any(annotation.get("bbox") for annotation in document["annotations"]):
            return "boxes"
    return None


def find_annotations(folder: str) -> Sources:
    """A source for LabelMe's files, or one for each COCO file that has outlines."""
    paths = [
        storage.join(home, name)
        for home in filter(None, (folders.find(folder, [home]) for home in _HOMES))
        for name in storage.list_names(home)
        # COCO's own download repeats its pictures in these files.
        if name.lower().endswith(".json")
        and not name.startswith((".", "person_keypoints", "captions_", "panoptic_"))
    ]
    instances = [path for path in paths if posixpath.basename(path).startswith("instances_")]
    found = []
    for path in (instances or paths)[:_MOST_READ]:
        if (kind := kind_of(path)) == "labelme":
            return {"train_data": {"type": kind, "path": folder}}
        if kind == "coco":
            found.append(coco_source(path))
    return _by_file_name(found, folder) if found else {}


def coco_source(path: str) -> Keys:
    home, name = posixpath.split(path)
    folder = posixpath.dirname(home) if posixpath.basename(home).lower() in _HOMES else home
    # Splits may reuse their pictures' names, so each gets its own folder if it has one.
    part = folders.stem(name).lower().removeprefix("instances_")
    own = name.startswith("instances_") and folders.folder_of_pictures(
        folder, [part, f"images/{part}"]
    )
    if folder != home and not own and any(map(folders.is_picture, storage.list_names(home))):
        folder = home
    images = own or folder
    return {"type": "coco", "path": path} | ({} if images == home else {"images": images})


def _by_file_name(sources: list[Keys], folder: str) -> Sources:
    if len(sources) == 1:
        return {"train_data": sources[0]}
    found: Sources = {}
    for source in sources:
        key = folders.split_of(posixpath.basename(source["path"]))
        if key is None or found.setdefault(key, source) is not source:
            raise InputError(
                f"{folder} has several COCO files, and their names do not tell the splits apart. "
                f"Give one as a source: {as_argument(source)}."
            )
    if "train_data" not in found:
        raise InputError(
            f"No COCO file in {folder} is named as the training data. Give one of them."
        )
    return {key: found[key] for key in folders.SPLITS if key in found}


def refuse_detections(folder: str) -> None:
    """Looks at the first few files in it that may be annotations."""
    suffixes = (*_DETECTIONS, ".json")
    names = [name for name in folders.first_files(folder) if name.lower().endswith(suffixes)]
    names += [name for name in storage.list_names(folder) if name.lower().endswith(suffixes[2:])]
    for name in names[:_MOST_READ]:
        path, suffix = storage.join(folder, name), posixpath.splitext(name)[1].lower()
        pattern, what = _DETECTIONS.get(suffix, (None, "COCO's boxes, without outlines"))
        if (
            re.search(pattern, storage.read_range(path, 0, 4096))
            if pattern
            else kind_of(path) == "boxes"
        ):
            raise InputError(
                f"{path} holds {what}, and dbx_lib does not train detectors. Export the outlines "
                "as COCO JSON or as masks, or the pictures' classes as a sheet."
            )
