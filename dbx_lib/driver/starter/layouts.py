"""Guesses the sources from how a data set's files are named and laid out."""

import itertools
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from dbx_lib import storage
from dbx_lib.data.formats import npz
from dbx_lib.data.formats.clutter import has_picture_suffix, is_clutter
from dbx_lib.data.prepare.unlabelled import container_type
from dbx_lib.errors import InputError

Sources = dict[str, dict[str, Any]]  # by the experiment's key

# In order of preference: Pascal VOC has both train.txt and trainval.txt.
_SPLITS = {
    "train_data": ("train", "training", "trainval"),
    "validation_data": ("validation", "val", "valid", "dev"),
    "test_data": ("test", "testing"),
}
_IMAGES = ("images", "image", "imgs", "img", "jpegimages", "pictures", "photos")
_MASKS = (
    *("masks", "mask", "annotations/trimaps", "segmentationclass", "trimaps"),
    *("segmentations", "annotations", "labels"),
)
_LISTS = ("", "annotations", "imagesets/segmentation")
# The usual names of a picture and its label, after the source's own defaults.
_FIELDS = (
    *(("image", "mask"), ("image", "segmentation_mask"), ("img", "label"), ("image_raw", "label")),
    ("image/encoded", "image/class/label"),
    ("image/encoded", "image/segmentation/class/encoded"),
)


def guess_sources(path: str, masks: str | None) -> list[Sources]:
    """The readings of `path` that are worth trying, the likeliest first."""
    if not storage.exists(path):
        raise InputError(f"{path} does not exist. Give the data's folder or file, or a source.")
    found = _pairs(path, masks, None) if masks else _lay_out(path)
    if (kind := found["train_data"]["type"]) not in ("tfrecord", "parquet"):
        return [found]
    keys = ("image_key", "label_key") if kind == "tfrecord" else ("image_column", "label_column")
    namings = [{}, *(dict(zip(keys, names, strict=True)) for names in _FIELDS)]
    return [{key: source | naming for key, source in found.items()} for naming in namings]


def _lay_out(path: str) -> Sources:
    if not storage.is_folder(path):
        return _file(path)
    images, masks = _folder_of_pictures(path, _IMAGES), _folder_of_pictures(path, _MASKS)
    if images and masks:
        return _pairs(images, masks, path)
    if parts := _by_split(path):
        found = {key: _lay_out(part)["train_data"] for key, part in parts.items()}
        # A test folder without classes has no labels to score.
        return {k: s for k, s in found.items() if k == "train_data" or _has_labels(s)}
    if (kind := container_type(path)) is None:
        names = [name for name in storage.list_names(path) if not is_clutter(name)]
        if len(archives := [n for n in names if n.lower().endswith(".npz")]) == len(names) == 1:
            return _file(storage.join(path, archives[0]))
        return {"train_data": {"type": "image_folder", "path": path}}
    starts = {re.split(r"[-_.\d]", name)[0] for name in storage.list_names(path)}
    patterns = {
        key: storage.join(path, f"{start}*")
        for key, names in _SPLITS.items()
        for start in sorted(starts)
        if start.lower() in names
    }
    places = patterns if "train_data" in patterns else {"train_data": path}
    return {key: {"type": kind, "path": place} for key, place in places.items()}


def _file(path: str) -> Sources:
    start = storage.read_range(path, 0, 4)
    if has_picture_suffix(path):
        raise InputError(f"{path} is one picture. Give the folder that holds the whole data set.")
    if not start.startswith(b"PK"):
        return {"train_data": {"type": "parquet" if start == b"PAR1" else "tfrecord", "path": path}}
    try:
        keys = npz.Archive(path).keys
    except ValueError:
        keys = []
    if not keys:
        raise InputError(
            f"{path} is an archive, but not of arrays. Unpack it, and give the folder."
        )
    source = {"type": "arrays", "path": path}
    found = {
        key: source | {"image_key": images, "label_key": labels}
        for key, names in _SPLITS.items()
        for n in names
        for images, labels in ((f"x_{n}", f"y_{n}"), (f"{n}_images", f"{n}_labels"))
        if images in keys and labels in keys
    }
    return found if "train_data" in found else {"train_data": source}


def _pairs(images: str, masks: str, root: str | None) -> Sources:
    source = {"type": "mask_folder", "images": images, "masks": masks}
    inner, inner_masks = _by_split(images), _by_split(masks)
    if inner and inner_masks:
        shared = (key for key in inner if key in inner_masks)
        return {k: source | {"images": inner[k], "masks": inner_masks[k]} for k in shared}
    for folder in (_find(root, [name]) for name in _LISTS) if root else ():
        if folder and (lists := _by_split(folder, ".txt")):
            return {key: source | {"list": file} for key, file in lists.items()}
    return {"train_data": source}


def _by_split(folder: str, suffix: str = "") -> dict[str, str]:
    """Nothing, unless there is a part for training."""
    found = {key: _find(folder, [n + suffix for n in names]) for key, names in _SPLITS.items()}
    return {key: path for key, path in found.items() if path} if found["train_data"] else {}


def _find(folder: str, names: Iterable[str]) -> str | None:
    """The first of these relative paths that exists, in upper or lower case."""
    entries = {entry.lower(): entry for entry in storage.list_names(folder)}
    for name in names:
        first, _, rest = name.partition("/")
        if not name:
            return folder
        if first in entries and (path := _find_in(storage.join(folder, entries[first]), rest)):
            return path
    return None


def _find_in(path: str, rest: str) -> str | None:
    return _find(path, [rest]) if rest else path


def _first_files(folder: str) -> list[str]:
    return [f.name for f in itertools.islice(storage.walk_files(folder, skip=is_clutter), 100)]


def _folder_of_pictures(root: str, names: Iterable[str]) -> str | None:
    for folder in filter(None, (_find(root, [name]) for name in names)):
        if storage.is_folder(folder) and any(map(has_picture_suffix, _first_files(folder))):
            return folder
    return None


def _has_labels(source: dict[str, Any]) -> bool:
    if source["type"] != "image_folder":
        return True
    folders = {posixpath.dirname(name).lower() for name in _first_files(source["path"])}
    return not folders <= {"", *_IMAGES}
