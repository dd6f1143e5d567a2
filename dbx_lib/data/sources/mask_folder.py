"""Segmentation data as a folder of pictures and a folder of masks, paired by file stem."""

import itertools
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

from dbx_lib import storage
from dbx_lib.config.schema import Location
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.data.sources.base import MaskSettings, Request, Source
from dbx_lib.data.sources.files import Entry, FileList, FileSource, list_pictures
from dbx_lib.errors import InputError

_STEMS_TO_GUESS_FROM, _MASKS_OF_A_PICTURE = 200, 8


def guess_suffixes(images: Collection[str], masks: Collection[str]) -> dict[str, str]:
    """The keys that would pair most of these stems, if any do."""
    by_start = defaultdict(list)
    for stem in masks:
        for end in _word_ends(stem):
            by_start[stem[:end]].append(stem[end:])
    votes = Counter(
        (stem[end:], ending)
        for stem in itertools.islice(images, _STEMS_TO_GUESS_FROM)
        for end in _word_ends(stem)
        for ending in by_start.get(stem[:end], [])[:_MASKS_OF_A_PICTURE]
    )
    if not votes:
        return {}
    # Of the kinds of mask that Cityscapes has for each picture, only one holds the classes.
    best = max(votes, key=lambda pair: (votes[pair], "labelId" in pair[1], -len("".join(pair))))
    is_sure = 2 * votes[best] > min(len(images), _STEMS_TO_GUESS_FROM)
    pairs = zip(("image_suffix", "mask_suffix"), best, strict=True)
    return {key: suffix for key, suffix in pairs if suffix and is_sure}


def _word_ends(stem: str) -> list[int]:
    starts = [found.start() for found in re.finditer(r"[-_. ]", stem)]
    return [*(end for end in starts if end > stem.rfind("/") + 1), len(stem)]


Stems = dict[str, list[str]]
# A comment, an empty row as spreadsheets save it, or Excel's note of its separator.
_COLUMNS = re.compile(r"[\t,;]|\.\w+ ")
_NO_NAME = re.compile(r'#.*|[\s,;"]*|"?sep=."?')


@dataclass(frozen=True, kw_only=True)
class MaskFolder(MaskSettings):
    label_kind: ClassVar[str] = "mask"

    type: Literal["mask_folder"] = "mask_folder"  # pictures and masks, paired by their names
    images: Location  # the folder of pictures
    masks: Location  # the folder of masks
    list: Location | None = None  # a text file that names the pictures to use, one on each line
    image_suffix: str = ""  # what ends a picture's name before the extension, such as `_sat`
    mask_suffix: str = ""  # what ends a mask's name before the extension, such as `_mask`

    def check(self) -> None:
        super().check()
        if self.images == self.masks and self.image_suffix == self.mask_suffix:
            raise InputError(
                "'images' and 'masks' are one folder. Give the mask_suffix that tells the masks "
                "apart, or keep them in their own."
            )

    def _find(self, key: Literal["images", "masks"]) -> tuple[dict[str, Entry], Stems]:
        """The files by name, and their names by the stem that pairs them."""
        sides = [(self.images, self.image_suffix), (self.masks, self.mask_suffix)]
        (folder, suffix), (other, other_suffix) = sides if key == "images" else sides[::-1]
        files, stems = _list_apart(folder, key, other=other), defaultdict(list)
        for name in files:
            stem = unicodedata.normalize("NFC", posixpath.splitext(name)[0])
            is_other = (
                folder == other and len(other_suffix) > len(suffix) and _ends(name, other_suffix)
            )
            if _ends(name, suffix) and not is_other:
                stems[stem.removesuffix(_bare(suffix))].append(name)
        if not stems:
            raise InputError(
                f"No name in {folder} ends with '{suffix}', or all are the other side's. The first "
                f"is {next(iter(files))}. Correct {key[:-1]}_suffix."
            )
        return files, dict(stems)

    def open(self, request: Request) -> Source:
        (image_files, images), (mask_files, masks) = self._find("images"), self._find("masks")
        stems, left_out = (
            _read_list(self.list, images, self.images, self.image_suffix)
            if self.list
            else (images, [])
        )
        unpaired = sorted(stem for stem in stems if stem not in masks)
        advice = "Add a mask of the same name, or name the pictures to use in a 'list' file."
        if len(unpaired) == len(stems) and (guess := guess_suffixes(images, masks)):
            keys = " and ".join(f"{key}: {suffix}" for key, suffix in guess.items())
            advice = f"Their names differ at the end, so give the source {keys}."
        left_out += [
            f"{self.images}/{images[stem][0]} has no mask in {self.masks} ({len(unpaired)} of "
            f"{len(stems)} pictures have none). {advice}"
            for stem in unpaired
        ]
        notes = []
        if spare := [] if self.list else [masks[stem][0] for stem in masks if stem not in images]:
            shown = ", ".join(spare[:10]) + ", ..." * (len(spare) > 10)
            notes.append(f"{len(spare)} mask(s) in {self.masks} have no picture: {shown}")
        for kind, files, used in (("image", image_files, images), ("mask", mask_files, masks)):
            if self.images != self.masks and (more := len(files) - sum(map(len, used.values()))):
                notes.append(f"{more} file(s) lack the {kind}_suffix, and are not used.")
        paired = sorted(stem for stem in stems if stem in masks)
        return FileSource.of(
            _select(self.images, image_files, images, paired),
            _select(self.masks, mask_files, masks, paired),
            labels=None,
            left_out=tuple(left_out),
            notes=tuple(notes),
        )

    def pictures(self) -> tuple[FileList, tuple[str, ...]]:
        """Whether or not they have masks; and a message for each listed one that is missing."""
        files, by_stem = self._find("images")
        if self.list is None:
            kept = {name for names in by_stem.values() for name in names}
            return FileList(self.images, (files[name] for name in files if name in kept)), ()
        stems, missing = _read_list(self.list, by_stem, self.images, self.image_suffix)
        return FileList(self.images, (files[n] for stem in stems for n in by_stem[stem])), tuple(
            missing
        )


def _list_apart(folder: str, key: str, *, other: str) -> dict[str, Entry]:
    """The pictures in `folder`, less those in `other` if it lies inside."""
    files = {entry[0]: entry for entry in list_pictures(folder, key).entries()}
    if other.startswith(f"{folder}/"):
        files = {n: one for n, one in files.items() if not f"{folder}/{n}".startswith(f"{other}/")}
    if not files:
        raise InputError(f"'{key}' is {folder}, which holds no pictures outside {other}. Check it.")
    return files


def _bare(suffix: str) -> str:
    """People write it with the extension too."""
    return posixpath.splitext(f"_{suffix}")[0][1:] if has_picture_suffix(suffix) else suffix


def _ends(name: str, suffix: str) -> bool:
    return posixpath.splitext(name)[0].endswith(_bare(suffix))


def _select(folder: str, files: dict[str, Entry], by_stem: Stems, stems: list[str]) -> FileList:
    for stem in stems:
        if len(by_stem[stem]) > 1:
            raise InputError(
                f"{folder} has {' and '.join(by_stem[stem])}, so the pairing is unclear. "
                "Remove or rename one."
            )
    return FileList(folder, (files[by_stem[stem][0]] for stem in stems))


def _read_list(
    path: str, images: Stems, folder: str, suffix: str = ""
) -> tuple[Collection[str], list[str]]:
    """The stems that it names, and a message for each line that names none."""
    stems, missing = [], []
    for number, line in storage.read_names(path, "list").items():
        if stem := _listed_stem(line, images, _bare(suffix)):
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


def _listed_stem(line: str, images: Stems, suffix: str) -> str | None:
    """A line starts with a name, which may hold spaces, and may go on with other columns."""
    ends = [len(line), *reversed([match.start() for match in re.finditer(r"[\s,;]", line)])]
    for end in ends:
        name = line[:end].strip('"').replace("\\", "/").removeprefix("./")
        for stem in (name, posixpath.splitext(name)[0]):
            if (stem := stem if stem in images else stem.removesuffix(suffix)) in images:
                return stem
        first, _, last = name.rpartition(" ")
        is_pair = "/" in last or last.startswith(first)  # a stem, and then its mask's file
        if has_picture_suffix(name) and not (is_pair or _COLUMNS.search(name)):
            break  # a whole file's name, which must not be taken for a shorter one
    return None
