"""Recognises pictures with masks, in two folders, in many such pairs, or side by side."""

import posixpath
from collections.abc import Iterator

from dbx_lib import storage
from dbx_lib.data.sources.mask_folder import guess_suffixes
from dbx_lib.errors import InputError
from dbx_lib.tools.init import folders
from dbx_lib.tools.init.findings import Keys, LayoutFindings, Sources
from dbx_lib.tools.init.folders import IMAGES, MASKS, SPLITS, stem
from dbx_lib.tools.init.listings import listed

_MASK_ENDS = (
    *("annot", "_labels", "_masks", "_mask", "_gt"),
    *("_label", "-mask", "_seg", "_segmentation"),
)
_LISTS = ("", "annotations", "imagesets/segmentation")
_MOST_PROBED = 3
# The ids that Cityscapes' benchmark scores, of the 34 that its masks hold.
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CITYSCAPES_NAMES = (
    *("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign"),
    *("vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "train"),
    *("motorcycle", "bicycle"),
)


def find_pairs(root: str, findings: LayoutFindings) -> Sources:
    if not (found := _two_folders(root)):
        return _beside_splits(root, findings)
    findings.assume(f"The masks are those in {found[1]}. If they are not, give --masks DIR.")
    return pair_folders(*found, root, findings)


def _two_folders(root: str) -> tuple[str, str] | None:
    images = folders.folder_of_pictures(root, IMAGES)
    masks = images and folders.folder_of_pictures(root, MASKS)
    return (images, masks) if images and masks else None


def _beside_splits(root: str, findings: LayoutFindings) -> Sources:
    """Such as `train` and `trainannot`."""
    found: Sources = {}
    for key, part in folders.by_split(root).items():
        names = [posixpath.basename(part).lower() + end for end in _MASK_ENDS]
        if masks := folders.folder_of_pictures(root, names):
            found[key] = _source(part, masks)
        elif not found:
            break
        else:
            findings.leave_out(part)
    return found


def _stems(folder: str) -> list[str]:
    return [stem(name) for name in folders.first_files(folder, 2000) if folders.is_picture(name)]


def _source(images: str, masks: str) -> Keys:
    if images == masks:
        suffixes = _suffixes_in_one(images)
    else:
        suffixes = guess_suffixes(_stems(images), _stems(masks))
    return {"type": "mask_folder", "images": images, "masks": masks} | suffixes


def pair_folders(images: str, masks: str, root: str | None, findings: LayoutFindings) -> Sources:
    inner, inner_masks = folders.by_split(images), folders.by_split(masks)
    if inner and inner_masks:
        found = {key: _source(inner[key], inner_masks[key]) for key in inner if key in inner_masks}
        if found["train_data"].get("mask_suffix") in ("_gtFine_labelIds", "_gtCoarse_labelIds"):
            found = _as_cityscapes(found, findings)
        for key in sorted(inner.keys() - found.keys()):
            findings.leave_out(inner[key])
        return found
    source = _source(images, masks)
    for folder in (folders.find(root, [name]) for name in _LISTS) if root else ():
        if folder and (lists := folders.by_split(folder, ".txt")):
            return {key: source | {"list": file} for key, file in lists.items()}
    return {"train_data": source}


def _as_cityscapes(found: Sources, findings: LayoutFindings) -> Sources:
    findings.class_names = _CITYSCAPES_NAMES
    findings.assume("This is Cityscapes. Its 19 usual classes are learned, and other ids ignored.")
    label_map = dict.fromkeys(range(34), 255) | {id_: n for n, id_ in enumerate(_CITYSCAPES_IDS)}
    # The masks of its test split are placeholders.
    return {
        key: keys | {"label_map": label_map} for key, keys in found.items() if key != "test_data"
    }


def _suffixes_in_one(folder: str) -> dict[str, str]:
    """Those that pair a folder's files, if about half of them are named as masks."""
    stems = _stems(folder)[:200]
    masks = [name for name in stems if name.lower().endswith(_MASK_ENDS)]
    if suffixes := guess_suffixes([name for name in stems if name not in masks], masks):
        return suffixes
    # A folder for each example, with `image.png` and `mask.png` in it.
    ends = {(end := posixpath.basename(name)).lower(): end for name in stems if "/" in name}
    image, mask = (next((ends[n] for n in names if n in ends), "") for names in (IMAGES, MASKS))
    return {"image_suffix": image, "mask_suffix": mask} if image and mask else {}


def find_mixed(folder: str) -> Sources:
    source = _source(folder, folder)
    return {"train_data": source} if "mask_suffix" in source else {}


def _homes(folder: str, depth: int, most: int | None = None) -> Iterator[tuple[str, str]]:
    for name in folders.subfolders(folder)[:most] if depth else ():
        inner = storage.join(folder, name)
        yield from [found] if (found := _two_folders(inner)) else _homes(inner, depth - 1, most)


def find_nested(root: str, findings: LayoutFindings) -> Sources:
    """A pair of folders for each region or example, which one `mask_folder` cannot read."""
    if not any(_homes(root, 2, _MOST_PROBED)):
        return {}
    rows, split_names = [], {name for names in SPLITS.values() for name in names}
    for home in _homes(root, 2):
        images, masks = (
            [
                f"{folder[len(root) + 1 :]}/{n}"
                for n in folders.walk(folder)
                if folders.is_picture(n)
            ]
            for folder in home
        )
        pairs = _match(images, masks, home, root)
        if len(pairs) < len(images) or split_names.intersection(images[0].lower().split("/")):
            raise InputError(
                f"{root} holds several folders of pictures and masks, but {home[0]} has splits of "
                f"its own, or lacks one mask for each picture in {home[1]}. Give one data set's "
                "folder. If each object has its own mask, merge those into one for each picture."
            )
        rows += pairs
    findings.assume(f"The folders in {root} are parts of one data set with masks, and not classes.")
    return {"train_data": listed(root, rows)}


def _match(
    images: list[str], masks: list[str], home: tuple[str, str], root: str
) -> list[tuple[str, str]]:
    if len(images) == len(masks) == 1:
        return [(images[0], masks[0])]
    ours, theirs = (
        {stem(name)[len(folder) - len(root) :]: name for name in names}
        for names, folder in zip((images, masks), home, strict=True)
    )
    suffixes = guess_suffixes(ours, theirs)
    cut, added = (suffixes.get(key, "") for key in ("image_suffix", "mask_suffix"))
    wanted = {name: own.removesuffix(cut) + added for own, name in ours.items()}
    is_single = len(masks) < 2 * len(images)
    return [(name, theirs[own]) for name, own in wanted.items() if own in theirs and is_single]
