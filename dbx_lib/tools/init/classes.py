"""Takes folders for classes, once nothing suggests that they are splits, or masks."""

import posixpath
import re

from dbx_lib import storage
from dbx_lib.errors import InputError
from dbx_lib.tools.init import folders
from dbx_lib.tools.init.findings import Keys, LayoutFindings
from dbx_lib.tools.init.folders import IMAGES, MASKS
from dbx_lib.tools.init.listings import listed
from dbx_lib.tools.init.masks import looks_like_masks
from dbx_lib.tools.init.quoting import as_argument, printable

_MOST_PROBED = 8
_SPLIT_LISTS = ("train_test_split.txt", "meta/train.txt", "train.txt")


def refuse_anomalies(path: str) -> None:
    """MVTec AD's layout, for one product or for several."""
    inner = [storage.join(path, name) for name in folders.subfolders(path)[:_MOST_PROBED]]
    for home in (path, *inner):
        train = folders.find(home, ["ground_truth"]) and folders.find(home, ["train"])
        if train and folders.subfolders(train) == ["good"]:
            raise InputError(
                f"{home} is laid out like MVTec AD, for anomaly detection: it trains on good "
                "pictures only. dbx_lib needs examples of the defects too. Put some pictures of "
                "each kind in class folders, or pair them with their masks, and give that folder."
            )


def read_classes(path: str, findings: LayoutFindings) -> Keys:
    names = folders.subfolders(path)
    source = {"type": "image_folder", "path": path}
    if not names:
        raise InputError(
            f"{path} has no class folders, masks, annotations or sheet of labels. Give the folder "
            "that holds both the pictures and their labels, or the masks as --masks DIR."
        )
    if _are_splits(names) or _are_parts(names) or _hold_masks(path, names):
        raise InputError(
            f"{path} has the folders {printable(', '.join(names[:8]))}, which are not classes. "
            "Give the folder of the pictures, and that of their masks as --masks DIR. If they are "
            f"classes after all, give the source {as_argument(source)}."
        )
    findings.assume(f"Each folder in {path} is a class.")
    if _are_splits(folders.subfolders(storage.join(path, names[0]))):
        findings.assume("The splits inside each class's folder are all used for training.")
    return source


def note_split_lists(path: str, findings: LayoutFindings) -> None:
    if lists := folders.find(path, _SPLIT_LISTS):
        findings.assume(f"The split in {lists} is not used, so scores differ from published ones.")


def _are_splits(names: list[str]) -> bool:
    """Among many classes, there may be a bullet train and a test tube."""
    exact = [name for name in names if any(name.lower() in own for own in folders.SPLITS.values())]
    keys = list(filter(None, map(folders.split_of, names)))
    return len(exact) > 1 or (len(set(keys)) > 1 and 2 * len(keys) >= len(names))


def _are_parts(names: list[str]) -> bool:
    """Such as `images_001` and `images_002`, or `train_images` and `train_masks`."""
    words = [folders.words(name) for name in names]
    pictures = [own for own in words if own.intersection(IMAGES)]
    unnumbered = {re.sub(r"\d+", "", name) for name in names}
    if len(pictures) == len(names) > len(unnumbered) == 1:
        return True
    return bool(pictures) and any(own.intersection(MASKS) for own in words)


def _hold_masks(path: str, names: list[str]) -> bool:
    """By their pixels, and by files that mirror those of the pictures, whatever they are called."""
    groups: dict[str, list[str]] = {}
    for name in names[:_MOST_PROBED]:
        files = filter(folders.is_picture, folders.first_files(storage.join(path, name)))
        for file in files:
            whole = storage.join(path, name, file)
            groups.setdefault(posixpath.dirname(whole), []).append(whole)
    groups = dict(list(groups.items())[: 2 * _MOST_PROBED])
    if len(names) > 1 and all(map(_has_own_mask, groups.values())):
        return bool(groups)
    twins: dict[tuple[str, ...], list[list[str]]] = {}
    for paths in groups.values():
        numbers = (re.search(r"\d+|$", folders.stem(posixpath.basename(p))) for p in paths)
        twins.setdefault(tuple(sorted(n[0] for n in numbers if n)), []).append(paths)
    return any(
        len(alike) > 1 and len({looks_like_masks(paths[:3]) for paths in alike}) > 1
        for alike in twins.values()
    )


def _has_own_mask(paths: list[str]) -> bool:
    """As the folder of one example has."""
    return len(paths) <= _MOST_PROBED and len({looks_like_masks([path]) for path in paths}) > 1


def read_other_split(path: str, train: str) -> Keys | None:
    """None if its pictures have no classes."""
    known = set(folders.subfolders(train))
    if table := folders.find(path, ["val_annotations.txt"]):  # Tiny ImageNet's
        lines = storage.read_names(table, "sheet").values()
        return listed(path, [line.split("\t")[:2] for line in lines if "\t" in line])
    while len(names := folders.subfolders(path)) == 1 and names[0] not in known:
        path = storage.join(path, names[0])
    has_classes = known.intersection(names) or (len(names) > 1 and not _are_parts(names))
    return {"type": "image_folder", "path": path} if has_classes else None
