"""Guesses the endings by which the names of pictures and of their masks differ."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection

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
