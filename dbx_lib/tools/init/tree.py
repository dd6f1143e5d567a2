"""A data set's files, listed once, and the words that people name its parts with."""

import functools
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field

from dbx_lib import storage
from dbx_lib.data.formats.names import container_named, has_picture_suffix, is_clutter, is_sidecar
from dbx_lib.data.stated import SPLITS, TRAIN, split_named, split_of, words

IMAGES = (
    "jpegimages",
    "leftimg8bit",
    "images",
    "image",
    "imgs",
    "img",
    "pictures",
    "photos",
    "input",
)
# In order of preference, where a data set has several.
MASKS = (
    *(
        "masks",
        "mask",
        "segmentationclasspng",
        "segmentationclass",
        "trimaps",
        "segmentations",
        "annotations",
        "labels",
    ),
    *("label", "gtfine", "gtcoarse", "groundtruth", "gt", "segmentation", "annot", "ann", "seg"),
)
_OTHER_SUFFIXES = (".npy", ".ppm", ".pgm", ".pbm", ".avif", ".ima")
_ILLUSTRATIONS = ("docs", "doc", "assets", "figures", "figs", "readme_images", "screenshots")


def is_picture(name: str) -> bool:
    return has_picture_suffix(name) or name.lower().endswith(_OTHER_SUFFIXES)


def without_split(name: str) -> str:
    return " ".join(word for word in words(name) if not split_named(word))


@dataclass(eq=False)
class Folder:
    path: str
    parent: "Folder | None" = None
    files: dict[str, int] = field(default_factory=dict)  # their sizes
    folders: dict[str, "Folder"] = field(default_factory=dict)
    has_suffixes: bool = True  # whether any picture in the tree has one; DICOM often does not

    @classmethod
    def listed(cls, path: str) -> "Folder":
        files = list(storage.walk_files(path, skip=is_clutter))
        root = cls(path, has_suffixes=any(is_picture(file.name) for file in files))
        for name, size, _ in files:
            folder, (*homes, own) = root, name.split("/")
            for home in homes:
                if home not in folder.folders:
                    folder.folders[home] = cls(
                        folder.file(home), folder, has_suffixes=root.has_suffixes
                    )
                folder = folder.folders[home]
            folder.files[own] = size
        return root

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def split(self) -> str | None:
        """That which its name or one above it mentions, below the root."""
        return (self.parent.split or split_of(self.name)) if self.parent else None

    def file(self, name: str) -> str:
        return storage.join(self.path, name)

    @functools.cached_property
    def pictures(self) -> list[str]:
        """At any depth, by relative path."""
        below = (f"{key}/{name}" for key, own in self.folders.items() for name in own.pictures)
        others = (name for name in self.files if not (is_sidecar(name) or container_named(name)))
        return [*(filter(is_picture, self.files) if self.has_suffixes else others), *below]

    @property
    def filled(self) -> list["Folder"]:
        """Those in it that hold pictures, other than a few that illustrate the data set."""
        return [
            folder
            for folder in self.folders.values()
            if folder.pictures
            and not (
                folder.name.lower() in _ILLUSTRATIONS
                and len(folder.pictures) <= max(2, len(self.pictures) // 100)
            )
        ]

    def walk(self, depth: int = 4) -> Iterator["Folder"]:
        """Itself and those below it, the shallowest first."""
        level = [self]
        for _ in range(depth + 1):
            yield from level
            level = [inner for folder in level for inner in folder.folders.values()]

    def ending(self, *suffixes: str) -> Iterator[tuple["Folder", str]]:
        return ((f, n) for f in self.walk() for n in f.files if n.lower().endswith(suffixes))

    def unwrapped(self) -> "Folder":
        """Past the folders that only hold the next, such as `VOCdevkit/VOC2012`."""
        inner = self.filled
        return inner[0].unwrapped() if len(inner) == 1 and inner[0].filled else self

    def parts(self) -> dict[str, "Folder"]:
        """By split, the folders whose names differ only in that. Empty without one for training."""
        kinds: dict[str, dict[str, Folder]] = {}
        for folder in sorted(self.filled, key=lambda folder: len(folder.name)):
            if split := split_of(folder.name):
                rest = "" if split_named(folder.name) else without_split(folder.name)
                kinds.setdefault(rest, {}).setdefault(split, folder)
        for rest, found in kinds.items():
            # Among classes, there may well be a train, even with splits of its own.
            train = None if rest or len(self.filled) > 3 else found.get(TRAIN)
            is_alone = train and (len(self.filled) == 1 or (train.filled and not train.parts()))
            if TRAIN in found and (len(found) > 1 or is_alone):
                return {split: found[split] for split in SPLITS if split in found}
        return {}
