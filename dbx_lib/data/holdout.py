"""Which pictures are held out for validation. No seed: all experiments share one split.

Within each class, pictures are ordered by a key that comes from their content, and the first are
held out. So a picture that is added, removed or relabelled moves only those at the boundary.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dbx_lib.config.schema import Settings
from dbx_lib.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Grouping(Settings):
    column: str | None = None  # the column, feature or array that says each example's group
    pattern: str | None = None  # a regular expression that finds it in that, or else in the name

    def check(self) -> None:
        if not (self.column or self.pattern):
            raise InputError("Give a 'column', or a 'pattern' for the examples' names.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise InputError(f"'pattern' is no regular expression: {error}. Correct it.") from None

    def number(self, texts: Iterable[str]) -> tuple[np.ndarray, tuple[str, ...]]:
        """Each example's group, and each group's name. Moving rows changes no number."""
        groups, names = [], {}
        for position, text in enumerate(texts):
            if not text:
                what = f"'{self.column}'" if self.column else "name"
                raise InputError(f"Example {position} has no {what}, so no group. Fill it in.")
            if self.pattern and not (found := re.search(self.pattern, text)):
                raise InputError(
                    f"validation_groups.pattern, {self.pattern}, finds nothing in '{text}'. "
                    "Correct it, so that every example has a group."
                )
            groups.append(repr(found.groups() or found[0]) if self.pattern and found else text)
            if self.pattern and found and groups[-1] not in names:
                names[groups[-1]] = "/".join(found.groups("") or [found[0]])
        numbers = {group: number for number, group in enumerate(sorted(set(groups)))}
        places = np.array([numbers[group] for group in groups], np.int64)
        return places, tuple(names.get(group, group) for group in numbers)


def group_keys(names: Iterable[str]) -> np.ndarray:
    digests = (hashlib.sha256(name.encode(errors="replace")).digest()[:8] for name in names)
    return np.frombuffer(b"".join(digests), "<u8")


def count_folds(fraction: float) -> int | None:
    """None unless `fraction` is about a half, a third, and so on."""
    folds = round(1 / fraction)
    return folds if folds > 1 and abs(folds * fraction - 1) < 0.025 else None


def hold_out(
    keys: np.ndarray,
    owners: np.ndarray,
    classes: np.ndarray,
    fraction: float,
    fold: int | None = None,
    is_barred: np.ndarray | None = None,
) -> np.ndarray:
    """For each picture, whether it is held out.

    Pictures with equal `keys` form a unit, which stays on one side. The picture `owners[n]` has
    the class `classes[n]`. A unit with a picture that `is_barred` is never held out.
    """
    _, units, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    width = int(classes.max(initial=0)) + 1
    members, classes = np.divmod(np.unique(units[owners] * width + classes), width)
    may_hold = np.ones(len(sizes), bool)
    may_hold[units[is_barred] if is_barred is not None else []] = False
    strata = _strata(members, classes, len(sizes), fraction, pools_classes=fold is not None)
    if fold is None:
        is_held = may_hold & _first_share(strata, sizes, fraction)
        _put_classes_on_both_sides(is_held, may_hold, members, classes)
        return is_held[units]
    folds = round(1 / fraction)
    check_enough(len(sizes), folds, "groups or different pictures")
    parts = (_places(strata, sizes) * folds).astype(int)
    if len(np.unique(parts)) < folds:  # a large group spans a whole fold
        parts = (_places(strata, np.ones_like(sizes)) * folds).astype(int)
    return (may_hold & (parts == fold))[units]


def _strata(
    members: np.ndarray, classes: np.ndarray, count: int, fraction: float, *, pools_classes: bool
) -> np.ndarray:
    """By unit, a number for its set of classes. Sets that are too rare to divide share one."""
    codes = np.random.RandomState(0).randint(2**62, size=classes.max(initial=0) + 1, dtype=np.int64)
    np.add.at(sums := np.zeros(count, np.int64), members, codes[classes])
    _, strata, counts = np.unique(sums, return_inverse=True, return_counts=True)
    is_pooled = counts[strata] < round(1 / fraction)
    if not pools_classes:
        is_pooled &= np.bincount(members, minlength=count) != 1
    return np.where(is_pooled, len(counts), strata)


def _places(strata: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """By unit, the share of its stratum's pictures that come before its middle."""
    order, totals = np.argsort(strata, kind="stable"), np.bincount(strata, sizes)
    ends = np.empty(len(strata))
    ends[order] = np.cumsum(sizes[order])
    return (ends - sizes / 2 - (np.cumsum(totals) - totals)[strata]) / totals[strata]


def _first_share(strata: np.ndarray, sizes: np.ndarray, fraction: float) -> np.ndarray:
    """Of the units on a stratum's boundary, those that lie furthest within make up the total."""
    within = 0.5 + (fraction - _places(strata, sizes)) * np.bincount(strata, sizes)[strata] / sizes
    is_taken, edges = within >= 1, np.flatnonzero((within > 0) & (within < 1))
    edges = edges[np.argsort(-within[edges].round(6), kind="stable")]
    missing = fraction * sizes.sum() - sizes[is_taken].sum()
    is_taken[edges[np.cumsum(sizes[edges]) - sizes[edges] / 2 < missing]] = True
    return is_taken


def _put_classes_on_both_sides(
    is_held: np.ndarray, may_hold: np.ndarray, members: np.ndarray, classes: np.ndarray
) -> None:
    """Every class is trained on, and held out too unless that takes the last of some class."""
    totals = np.bincount(classes)
    held = np.bincount(classes[is_held[members]], minlength=len(totals))
    if not len(wanting := np.flatnonzero((totals > 0) & ((held == 0) | (held == totals)))):
        return
    order, ends = np.argsort(classes, kind="stable"), np.cumsum(totals)

    def units_of(label: int) -> np.ndarray:
        return members[order[ends[label] - totals[label] : ends[label]]]

    def classes_of(unit: int) -> np.ndarray:
        return classes[slice(*np.searchsorted(members, [unit, unit + 1]))]

    for label in wanting:
        if held[label] == totals[label]:
            is_held[last := units_of(label)[-1]] = False
            held[classes_of(last)] -= 1
    for label in np.flatnonzero(held == 0):
        for unit in () if held[label] else units_of(label):
            own = classes_of(unit)
            if may_hold[unit] and (held[own] + 1 < totals[own]).all():
                is_held[unit] = True
                held[own] += 1
                break


def check_enough(count: int, parts: int, things: str) -> None:
    if count < parts:
        raise InputError(
            f"train_data has {count} {things}, too few to cut into {parts} parts. Raise "
            f"validation_fraction, or add {things}."
        )
