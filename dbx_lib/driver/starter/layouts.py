"""Guesses the sources from how a data set's files are named and laid out."""

import itertools
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from dbx_lib import storage
from dbx_lib.data.formats import npz
from dbx_lib.data.formats.clutter import has_picture_suffix, is_clutter, is_sidecar
from dbx_lib.data.formats.split_names import find_split
from dbx_lib.data.prepare.unlabelled import container_type
from dbx_lib.data.sources.suffixes import guess_suffixes
from dbx_lib.driver.starter.annotations import find_annotations, kind_of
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
_MASK_ENDS = ("annot", "_labels", "_masks", "_mask", "_gt")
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
    if annotated := find_annotations(path):
        return _by_file_name(annotated, path)
    if parts := _by_split(path):
        siblings = {
            k: _find(path, [posixpath.basename(p).lower() + end for end in _MASK_ENDS])
            for k, p in parts.items()
        }
        if siblings["train_data"]:
            return {
                k: _pairs(parts[k], masks, None)["train_data"]
                for k, masks in siblings.items()
                if masks
            }
        found = {key: _lay_out(part)["train_data"] for key, part in parts.items()}
        # A test folder without classes has no labels to score.
        return {k: s for k, s in found.items() if k == "train_data" or _has_labels(s)}
    if (kind := container_type(path)) is None:
        names = [name for name in storage.list_names(path) if not is_clutter(name)]
        if len(archives := [n for n in names if n.lower().endswith(".npz")]) == len(names) == 1:
            return _file(storage.join(path, archives[0]))
        files = _first_files(path)
        if suffixes := _masks_among_pictures(files):
            return {"train_data": {"type": "mask_folder", "images": path, "masks": path} | suffixes}
        _refuse_as_classes(path, names)
        nested = [name for name in files if name.lower().endswith(".json")]
        if nested and kind_of(storage.join(path, nested[0])) == "labelme":
            return {"train_data": {"type": "labelme", "path": path}}
        return {"train_data": {"type": "image_folder", "path": path}}
    while len(inner := _data_names(path)) == 1 and storage.is_folder(storage.join(path, inner[0])):
        if "=" in inner[0]:  # a partition's name is a column
            break
        path = storage.join(path, inner[0])  # such as the hub's `data/`
    found_splits = filter(None, map(find_split, inner))
    patterns = {f"{split}_data": storage.join(path, f"{start}*") for split, start in found_splits}
    starts = {re.split(r"[-_.\d]", name)[0] for name in storage.list_names(path)}
    for key, start in itertools.product(_SPLITS, sorted(starts)):
        if start.lower() in _SPLITS[key]:
            patterns[key] = storage.join(path, f"{start}*")
    patterns = {key: patterns[key] for key in _SPLITS if key in patterns}
    places = patterns if "train_data" in patterns else {"train_data": path}
    return {key: {"type": kind, "path": place} for key, place in places.items()}


def _data_names(folder: str) -> list[str]:
    names = storage.list_names(folder)
    return [name for name in names if not (is_clutter(name) or is_sidecar(name))]


def _refuse_as_classes(path: str, names: list[str]) -> None:
    folders = sorted(name.lower() for name in names if storage.is_folder(storage.join(path, name)))
    words = {word for folder in folders for word in re.findall("[a-z]+", folder)}
    splits = set(folders).intersection(itertools.chain(*_SPLITS.values()))
    if len(splits) > 1 or (words.intersection(_IMAGES) and words.intersection(_MASKS)):
        raise InputError(
            f"{path} has the folders {', '.join(folders[:8])}, which are not classes. Give the "
            "folder of the pictures, and that of their masks as --masks DIR."
        )


def _masks_among_pictures(files: list[str]) -> dict[str, str]:
    """The suffixes that pair them, if about half the files are named as masks."""
    stems = [posixpath.splitext(name)[0] for name in files if has_picture_suffix(name)]
    masks = [stem for stem in stems if stem.lower().endswith(_MASK_ENDS)]
    return guess_suffixes([stem for stem in stems if stem not in masks], masks)


def _by_file_name(sources: list[dict[str, Any]], folder: str) -> Sources:
    if len(sources) == 1:
        return {"train_data": sources[0]}
    found: Sources = {}
    for source in sources:
        words = set(re.findall("[a-z]+", posixpath.basename(source["path"]).lower()))
        key = next((key for key, names in _SPLITS.items() if words.intersection(names)), None)
        if key is None or found.setdefault(key, source) is not source:
            raise InputError(
                f"{folder} has several COCO files, and their names do not tell the splits apart. "
                f"Give one as a source: '{{type: coco, path: {source['path']}, images: {folder}}}'."
            )
    if "train_data" not in found:
        raise InputError(
            f"No COCO file in {folder} is named as the training data. Give one of them."
        )
    return found


def _file(path: str) -> Sources:
    start = storage.read_range(path, 0, 4)
    if path.lower().endswith(".json"):
        return {"train_data": {"type": "coco", "path": path}}
    if path.lower().endswith((".csv", ".tsv")):
        return {"train_data": {"type": "csv", "path": path}}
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
    stems = (
        [posixpath.splitext(n)[0] for n in _first_files(folder, 2000)] for folder in (images, masks)
    )
    source |= guess_suffixes(*stems) if images != masks else {}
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


def _first_files(folder: str, count: int = 100) -> list[str]:
    return [f.name for f in itertools.islice(storage.walk_files(folder, skip=is_clutter), count)]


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
