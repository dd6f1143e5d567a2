"""Segmentation data as a folder of pictures and a folder of masks, paired by file stem."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import ClassVar, Literal

from dbx_lib.config.schema import Location
from dbx_lib.data.formats.names import has_picture_suffix
from dbx_lib.data.sources.base import MaskSettings, Request, Source
from dbx_lib.data.sources.files import Entry, FileList, FileSource, list_pictures
from dbx_lib.data.sources.lists import read_list, spellings, stem_of
from dbx_lib.data.stated import Where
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


Names = list[str]
Stems = dict[str, Names]


@dataclass(frozen=True, kw_only=True)
class MaskFolder(MaskSettings):
    label_kinds: ClassVar[tuple[str, ...]] = ("mask",)

    type: Literal["mask_folder"] = "mask_folder"  # pictures and masks, paired by their names
    images: Location  # the folder of pictures
    masks: Location  # the folder of masks
    list: Location | None = None  # a text file that names the pictures to use, one on each line
    image_suffix: str = ""  # what ends a picture's name before the extension, such as `_sat`
    mask_suffix: str = (
        ""  # what ends a mask's name before the extension, such as `_mask`; or `.png`
    )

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
            if _ends(name, suffix, other_suffix if folder == other else suffix):
                stems[stem_of(name).removesuffix(_parts(suffix)[0])].append(name)
        if not stems:
            raise InputError(
                f"No name in {folder} ends with '{suffix}', or all are the other side's. The first "
                f"is {next(iter(files))}. Correct {key[:-1]}_suffix."
            )
        return files, dict(stems)

    def _chosen(self, images: Stems, masks: Container[str] = ()) -> tuple[Names, Names]:
        """The stems that `list` and `where` leave, and a message for each missing picture."""
        stems, missing = [*images], Names()
        if self.list:
            known = spellings(images, self.images, _parts(self.image_suffix)[0])
            stems, missing = read_list(self.list, known, self.images, masks)
        return [*filter(Where(self.where).takes_file, stems)], missing

    def open(self, request: Request) -> Source:
        (image_files, images), (mask_files, masks) = self._find("images"), self._find("masks")
        stems, left_out = self._chosen(images, masks)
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
        stems, missing = self._chosen(by_stem)
        names = [name for stem in stems for name in by_stem[stem]]
        entries = (files[name] for name in (names if self.list else sorted(names)))
        return FileList(self.images, entries), tuple(missing)


def _list_apart(folder: str, key: str, *, other: str) -> dict[str, Entry]:
    """The pictures in `folder`, less those in `other` if it lies inside."""
    files = {entry[0]: entry for entry in list_pictures(folder, key).entries()}
    if other.startswith(f"{folder}/"):
        files = {n: one for n, one in files.items() if not f"{folder}/{n}".startswith(f"{other}/")}
    if not files:
        raise InputError(f"'{key}' is {folder}, which holds no pictures outside {other}. Check it.")
    return files


def _parts(suffix: str) -> tuple[str, str]:
    """People write it with the extension too."""
    bare, extension = (
        posixpath.splitext(f"_{suffix}") if has_picture_suffix(suffix) else (f"_{suffix}", "")
    )
    return bare[1:], extension.lower()


def _ends(name: str, suffix: str, other: str) -> bool:
    """The extension counts only where nothing else tells the two suffixes apart."""
    (bare, extension), (their_bare, theirs) = _parts(suffix), _parts(other)
    stem, own = posixpath.splitext(name)
    if bare == their_bare and extension != theirs:
        return stem.endswith(bare) and (
            own.lower() == extension if extension else own.lower() != theirs
        )
    return stem.endswith(bare) and not (len(their_bare) > len(bare) and stem.endswith(their_bare))


def _select(folder: str, files: dict[str, Entry], by_stem: Stems, stems: list[str]) -> FileList:
    for stem in stems:
        if len(by_stem[stem]) > 1:
            raise InputError(
                f"{folder} has {' and '.join(by_stem[stem])}, so the pairing is unclear. "
                "Remove or rename one."
            )
    return FileList(folder, (files[by_stem[stem][0]] for stem in stems))
