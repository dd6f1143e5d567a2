"""The usual names of a data set's folders, and ways to look for them."""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator

from dbx_lib import storage
from dbx_lib.data.formats.names import find_split, has_picture_suffix, is_clutter, is_sidecar

# Each in order of preference. Pascal VOC has both train.txt and trainval.txt.
SPLITS = {
    "train_data": ("train", "training", "trainval"),
    "validation_data": ("validation", "val", "valid", "dev"),
    "test_data": ("test", "testing"),
}
IMAGES = (
    *("images", "image", "imgs", "img", "jpegimages", "pictures", "photos"),
    *("leftimg8bit", "images_png", "img_dir"),
)
MASKS = (
    "1st_manual",  # DRIVE's folder `mask` holds the camera's field of view
    *("masks", "mask", "annotations/trimaps", "segmentationclass", "trimaps"),
    *("segmentations", "annotations", "labels", "label", "gtfine", "gtcoarse", "gt"),
    *("ground_truth", "groundtruth", "masks_png", "ann_dir", "segmentation"),
)


def words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def is_picture(name: str) -> bool:
    return has_picture_suffix(name) or name.lower().endswith(".npy")


def split_of(name: str) -> str | None:
    """The experiment's key for the split that a name mentions."""
    if found := find_split(name):
        return f"{found[0]}_data"
    return next((key for key, names in SPLITS.items() if words(name).intersection(names)), None)


def find(folder: str, names: Iterable[str]) -> str | None:
    """The first of these relative paths that exists, in upper or lower case."""
    entries = {entry.lower(): entry for entry in storage.list_names(folder)}
    for name in names:
        first, _, rest = name.lower().partition("/")
        if not name:
            return folder
        if first in entries:
            inner = storage.join(folder, entries[first])
            if path := find(inner, [rest]) if rest else inner:
                return path
    return None


def walk(folder: str) -> Iterator[str]:
    if storage.is_folder(folder):
        yield from (file.name for file in storage.walk_files(folder, skip=is_clutter))


def first_files(folder: str, count: int = 100) -> list[str]:
    return list(itertools.islice(walk(folder), count))


def data_names(folder: str) -> list[str]:
    names = storage.list_names(folder)
    return [name for name in names if not (is_clutter(name) or is_sidecar(name))]


def subfolders(folder: str) -> list[str]:
    names = (name for name in data_names(folder) if not is_picture(name))
    return [name for name in names if storage.is_folder(storage.join(folder, name))]


def folder_of_pictures(root: str, names: Iterable[str]) -> str | None:
    present = {name.lower() for name in storage.list_names(root)}
    found = (find(root, [name]) for name in names if name.partition("/")[0] in present)
    return next((f for f in found if f and any(map(is_picture, first_files(f)))), None)


def by_split(folder: str, suffix: str = "") -> dict[str, str]:
    """Nothing, unless there is a part for training."""
    found = {key: find(folder, [n + suffix for n in names]) for key, names in SPLITS.items()}
    if not (found["train_data"] or suffix):
        found = dict(_named_alike(folder))
    return {key: path for key, path in found.items() if path} if found.get("train_data") else {}


def _named_alike(folder: str) -> dict[str, str]:
    """Folders whose names differ only in the split, as `seg_train` and `seg_test` do."""
    kinds: dict[frozenset[str], dict[str, str]] = {}
    for name in filter(split_of, subfolders(folder)):
        key = split_of(name) or ""
        rest = frozenset(words(name).difference(SPLITS[key]))
        kinds.setdefault(rest, {})[key] = storage.join(folder, name)
    parts = next(iter(kinds.values())) if len(kinds) == 1 else {}
    return {key: parts[key] for key in SPLITS if key in parts} if len(parts) > 1 else {}
