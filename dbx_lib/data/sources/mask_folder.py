"""Segmentation data as a folder of pictures and a folder of masks, paired by file stem."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

from dbx_lib import console, storage
from dbx_lib.config.schema import Location
from dbx_lib.data.sources.base import MaskSettings, Request, Source
from dbx_lib.data.sources.files import FileList, FileSource, list_pictures
from dbx_lib.errors import InputError, StoreError
from dbx_lib.specs import LabelKind

Stems = dict[str, list[str]]
# A comment, an empty row as spreadsheets save it, or Excel's note of its separator.
_NO_NAME = re.compile(r'#.*|[\s,;"]*|"?sep=."?')


@dataclass(frozen=True, kw_only=True)
class MaskFolder(MaskSettings):
    label_kind: ClassVar[LabelKind] = "mask"

    type: Literal["mask_folder"] = "mask_folder"  # pictures and masks, paired by their names
    images: Location  # the folder of pictures
    masks: Location  # the folder of masks
    list: Location | None = None  # a text file that names the pictures to use, one on each line

    def check(self) -> None:
        super().check()
        if self.images == self.masks:
            raise InputError("'images' and 'masks' are one folder. Keep masks in their own.")

    def open(self, request: Request) -> Source:
        image_sizes = _list_apart(self.images, "images", other=self.masks)
        mask_sizes = _list_apart(self.masks, "masks", other=self.images)
        images, masks = _by_stem(image_sizes), _by_stem(mask_sizes)
        stems, left_out = _read_list(self.list, images, self.images) if self.list else (images, [])
        unpaired = sorted(stem for stem in stems if stem not in masks)
        left_out += [
            f"{self.images}/{images[stem][0]} has no mask in {self.masks} ({len(unpaired)} of "
            f"{len(stems)} pictures have none). Add a mask named {stem}.png, or name the pictures "
            "to use in a 'list' file."
            for stem in unpaired
        ]
        notes = []
        if spare := [] if self.list else [masks[stem][0] for stem in masks if stem not in images]:
            shown = ", ".join(spare[:10]) + ", ..." * (len(spare) > 10)
            notes.append(f"{len(spare)} mask(s) in {self.masks} have no picture: {shown}")
        paired = sorted(stem for stem in stems if stem in masks)
        return FileSource.of(
            _select(self.images, image_sizes, images, paired),
            _select(self.masks, mask_sizes, masks, paired),
            labels=None,
            left_out=tuple(left_out),
            notes=tuple(notes),
        )

    def pictures(self) -> FileList:
        """Whether or not they have masks."""
        sizes = _list_apart(self.images, "images", other=self.masks)
        if self.list is None:
            return FileList(self.images, sizes.items())
        stems, missing = _read_list(self.list, by_stem := _by_stem(sizes), self.images)
        for problem in missing:
            console.warn(problem)
        return FileList(self.images, ((n, sizes[n]) for stem in stems for n in by_stem[stem]))


def _list_apart(folder: str, key: str, *, other: str) -> dict[str, int]:
    """The pictures in `folder`, less those in `other` if it lies inside."""
    sizes = dict(iter(list_pictures(folder, key)))
    if other.startswith(f"{folder}/"):
        sizes = {
            n: size for n, size in sizes.items() if not f"{folder}/{n}".startswith(f"{other}/")
        }
    if not sizes:
        raise InputError(f"'{key}' is {folder}, which holds no pictures outside {other}. Check it.")
    return sizes


def _by_stem(names: Collection[str]) -> Stems:
    stems = defaultdict(list)
    for name in names:
        stems[unicodedata.normalize("NFC", posixpath.splitext(name)[0])].append(name)
    return dict(stems)


def _select(folder: str, sizes: dict[str, int], by_stem: Stems, stems: list[str]) -> FileList:
    for stem in stems:
        if len(by_stem[stem]) > 1:
            raise InputError(
                f"{folder} has {' and '.join(by_stem[stem])}, so the pairing is unclear. "
                "Remove or rename one."
            )
    return FileList(folder, ((by_stem[stem][0], sizes[by_stem[stem][0]]) for stem in stems))


def _read_list(path: str, images: Stems, folder: str) -> tuple[Collection[str], list[str]]:
    """The stems that it names, and a message for each line that names none."""
    try:
        content = storage.read_bytes(path)
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except StoreError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read the list {path}: {error.strerror or 'it is missing'}. Check the path."
        ) from None
    except UnicodeError:
        raise InputError(f"The list {path} is not UTF-8 text. Save it as UTF-8.") from None
    stems, missing = [], []
    for number, line in enumerate(unicodedata.normalize("NFC", text).splitlines(), 1):
        line = line.strip()
        if stem := _listed_stem(line, images):
            stems.append(stem)
        elif not _NO_NAME.fullmatch(line):
            missing.append(
                f"Line {number} of {path}, '{line}', names no picture in {folder}. "
                "Add the picture or remove the line."
            )
    if not stems and not missing:
        raise InputError(f"The list {path} is empty. Put one picture's name on each line.")
    if repeated := [stem for stem, count in Counter(stems).items() if count > 1]:
        raise InputError(f"{path} lists '{repeated[0]}' more than once. Remove the repeats.")
    return stems, missing


def _listed_stem(line: str, images: Stems) -> str | None:
    """A line starts with a name, which may hold spaces, and may go on with other columns."""
    ends = [len(line), *reversed([match.start() for match in re.finditer(r"[\s,;]", line)])]
    for end in ends:
        name = line[:end].strip('"').replace("\\", "/").removeprefix("./")
        for stem in (name, posixpath.splitext(name)[0]):
            if stem in images:
                return stem
    return None
