"""Proposes pictures with masks: in two folders, in many such pairs, or side by side."""

import csv
import io
import itertools
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence

from dbx_lib.data.sources.lists import stem_of
from dbx_lib.data.sources.mask_folder import guess_suffixes
from dbx_lib.data.stated import TRAIN, words
from dbx_lib.tools.init.known import Known
from dbx_lib.tools.init.masks import share_like_masks
from dbx_lib.tools.init.readings import Evidence, Keys, Listing, Reading, Sources, in_order
from dbx_lib.tools.init.tree import IMAGES, MASKS, Folder

Pair = tuple[Folder, Folder]  # of pictures and of their masks
_MOST_BESIDE = 12


def _rests(folder: Folder, known: Sequence[str]) -> dict[str, int]:
    """Its name without each of the known words that it has, and that word's place."""
    name = "".join(words(folder.name))
    return {name.replace(word, ""): n for n, word in reversed([*enumerate(known)]) if word in name}


def _matched(images: Folder, masks: Folder) -> tuple[dict[str, str], dict[str, str]]:
    """The source's suffixes, and each picture's mask."""
    if len(images.pictures) == len(masks.pictures) == 1:
        return {}, {images.pictures[0]: masks.pictures[0]}
    ours, theirs = ({stem_of(name): name for name in f.pictures} for f in (images, masks))
    suffixes = guess_suffixes(ours, theirs)
    cut, added = (suffixes.get(key, "") for key in ("image_suffix", "mask_suffix"))
    wanted = {name: theirs.get(stem.removesuffix(cut) + added) for stem, name in ours.items()}
    return suffixes, {name: mask for name, mask in wanted.items() if mask}


def _pairs_in(home: Folder, mask_words: Sequence[str]) -> list[Pair]:
    """Folders whose names agree but for words such as `images` and `masks`, or whose files do."""
    folders = home.filled if len(home.filled) <= _MOST_BESIDE else []
    named = [(rank, rest, f) for f in folders for rest, rank in _rests(f, mask_words).items()]
    told, possible = dict[Folder, Folder](), dict[Folder, list[Folder]]()
    for (_, rest, masks), images in itertools.product(sorted(named, key=lambda n: n[0]), folders):
        if masks is images:
            continue
        while len(masks.filled) == 1 and masks.filled[0].name not in images.folders:
            masks = masks.filled[0]  # such as `annotations/trimaps`
        if rest in _rests(images, IMAGES) or (images.split and rest == "".join(words(images.name))):
            told.setdefault(images, masks)
        elif images.split == masks.split:
            possible.setdefault(masks, []).append(images)
    for masks, beside in [] if told else [*possible.items()]:
        fitting = [own for own in dict.fromkeys(beside) if _matched(own, masks)[1]]
        if len(fitting) == 1 and [
            share_like_masks(f, f.pictures) > 0.5 for f in (*fitting, masks)
        ] == [False, True]:
            told.setdefault(fitting[0], masks)
    return [*told.items()]


def _by_split(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    found: dict[str, list[Pair]] = {}
    for images, masks in pairs:
        ours, theirs = images.parts(), masks.parts()
        inner = {split: (ours[split], theirs[split]) for split in ours if split in theirs}
        for split, pair in (inner or {images.split or TRAIN: (images, masks)}).items():
            found.setdefault(split, []).append(pair)
    return found


def _listing(root: Folder, pairs: Sequence[Pair]) -> Keys | None:
    """For several pairs, which one `mask_folder` cannot read. None unless each picture has one."""
    rows = [
        [
            f".{folder.file(name)[len(root.path) :]}"
            for folder, name in zip(pair, names, strict=True)
        ]
        for pair in pairs
        for names in _matched(*pair)[1].items()
        if len(pair[1].pictures) < 2 * len(pair[0].pictures)
    ]
    csv.writer(text := io.StringIO()).writerows([["image", "label"], *rows])
    is_whole = len(rows) == sum(len(images.pictures) for images, _ in pairs)
    return (
        {"type": "csv", "path": Listing(text.getvalue(), "csv"), "root": root.path}
        if is_whole
        else None
    )


def read_pairs(root: Folder, pairs: Sequence[Pair], known: Known) -> Reading:
    sources: Sources = {}
    count = 0.0
    for split, own in _by_split(pairs).items():
        suffixes, paired = _matched(*(first := own[0]))
        keys = {"type": "mask_folder", "images": first[0].path, "masks": first[1].path} | suffixes
        # Folders whose files do not pair still get their source, whose error says why.
        count += sum(len(folder.pictures) for pair in own for folder in pair) / (
            1 if paired else 100
        )
        if not (source := keys if len(own) == 1 else _listing(root, own)):
            why = (
                f"{root.path} holds several folders of pictures and masks, but they lack one mask "
                "for each picture. Give one data set's folder. If each object has its own mask, "
                "merge those into one for each picture."
            )
            return Reading(why, Evidence.PAIRS, count / len(root.pictures))
        sources |= {} if split == known.unlabelled else {split: source}
    shown = _by_split(pairs).get(TRAIN, pairs)[0][1].path
    why = f"The masks are in {shown}{', and in folders like it' * (len(pairs) > 1)}."
    sources = in_order(sources) or {TRAIN: next(iter(sources.values()))}
    return Reading(why, Evidence.PAIRS, count / len(root.pictures), sources)


def _suffixes_in_one(home: Folder) -> dict[str, str]:
    """Those that pair a folder's files: `1_mask.png`, `1/mask.png`, or `1.png` beside `1.jpg`."""
    stems = [*map(stem_of, home.pictures)]
    masks = {stem: None for stem in stems if stem.lower().endswith(MASKS)}
    if suffixes := guess_suffixes([stem for stem in stems if stem not in masks], masks):
        return suffixes
    ends = {(end := posixpath.basename(stem)).lower(): end for stem in stems if "/" in stem}
    image, mask = (next((ends[n] for n in names if n in ends), "") for names in (IMAGES, MASKS))
    if image and mask:
        return {"image_suffix": image, "mask_suffix": mask}
    kinds = Counter(posixpath.splitext(name)[1].lower() for name in home.pictures)
    like_masks = [
        kind
        for kind, _ in kinds.most_common(
            2 if len(kinds) > 1 and 3 * len({*stems}) <= 2 * len(stems) else 0
        )
        if share_like_masks(home, [n for n in home.pictures if n.lower().endswith(kind)]) > 0.5
    ]
    return {"mask_suffix": like_masks[0]} if len(like_masks) == 1 else {}


def propose_in_one(root: Folder) -> Iterator[Reading]:
    parts = root.unwrapped().parts() or {TRAIN: root}
    found = {split: _suffixes_in_one(part) for split, part in parts.items()}
    sources = {
        split: {"type": "mask_folder", "images": part.path, "masks": part.path} | found[split]
        for split, part in parts.items()
        if "mask_suffix" in found[split]
    }
    if TRAIN in sources:
        why = f"The files that end in {found[TRAIN]['mask_suffix']!r} are the others' masks."
        count = sum(len(parts[split].pictures) for split in sources)
        yield Reading(why, Evidence.PAIRS, count / len(root.pictures), sources)


def propose(root: Folder, known: Known) -> Iterator[Reading]:
    mask_words = [known.masks] if known.masks else MASKS
    if pairs := [pair for home in root.walk() for pair in _pairs_in(home, mask_words)]:
        yield read_pairs(root, pairs, known)
    else:
        yield from propose_in_one(root)
