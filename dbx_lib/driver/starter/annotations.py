"""Recognises the exports of annotation tools, by the keys in their JSON files."""

import contextlib
import posixpath
from typing import Any

from dbx_lib import storage
from dbx_lib.data.sources.drawn import read_json
from dbx_lib.errors import InputError

_HOMES = ("", "annotations")  # where a COCO file may lie, below the data's folder
_MOST_READ = 12


def kind_of(path: str) -> str | None:
    with contextlib.suppress(InputError, TypeError, KeyError, AttributeError):
        document = read_json(path)
        if {"shapes", "imagePath"} <= set(document):
            return "labelme"
        if any(annotation.get("segmentation") for annotation in document["annotations"]):
            return "coco"
    return None


def find_annotations(folder: str) -> list[dict[str, Any]]:
    """A source for LabelMe's files, or one for each COCO file that has outlines."""
    homes = [storage.join(folder, home) if home else folder for home in _HOMES]
    paths = [
        storage.join(home, name)
        for home in filter(storage.is_folder, homes)
        for name in sorted(storage.list_names(home))
        # COCO's own download repeats its people, with their outlines, in these files.
        if name.lower().endswith(".json") and not name.startswith((".", "person_keypoints"))
    ]
    found = []
    for path in paths[:_MOST_READ]:
        if (kind := kind_of(path)) == "labelme":
            return [{"type": kind, "path": folder}]
        if kind:
            beside = {} if posixpath.dirname(path) == folder else {"images": folder}
            found.append({"type": kind, "path": path} | beside)
    return found
