"""Which examples are held out for validation. No seed: all experiments share one split.

Stored runs resume by this arithmetic, so its results must never change.
"""

import heapq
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

    def number(self, texts: Iterable[str]) -> np.ndarray:
        """Each example's group, numbered in sorted order so that moving rows changes nothing."""
        groups = []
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
        numbers = {group: number for number, group in enumerate(sorted(set(groups)))}
        return np.array([numbers[group] for group in groups], np.int64)


def count_folds(fraction: float) -> int | None:
    """None unless `fraction` is about a half, a third, and so on."""
    folds = round(1 / fraction)
    return folds if folds > 1 and abs(folds * fraction - 1) < 0.025 else None


def hold_out(
    num_examples: int, fraction: float, fold: int | None = None, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Positions for training and for validation."""
    folds = count_folds(fraction)
    if groups is not None:
        shares = [1 / folds] * folds if folds else [fraction, 1 - fraction]
        is_held = _deal(np.bincount(groups), shares)[groups] == (fold or 0)
        return np.flatnonzero(~is_held), np.flatnonzero(is_held)
    start, stop = 0, max(1, round(num_examples * fraction))
    if fold is not None and folds:
        _check_enough(num_examples, folds, "examples")
        start, stop = (round(num_examples * n / folds) for n in (fold, fold + 1))
    shuffled = np.random.RandomState(0).permutation(num_examples)
    return np.sort(np.delete(shuffled, np.s_[start:stop])), np.sort(shuffled[start:stop])


def _deal(sizes: np.ndarray, shares: list[float]) -> np.ndarray:
    """Each group's part. The largest go first, each to the part that is least full."""
    _check_enough(len(sizes), len(shares), "groups")
    shuffled = np.random.RandomState(0).permutation(len(sizes))
    # Ties go to the larger share and then to the last part, so fold 0 gets no outsize group.
    parts = sorted((0.0, -share, -number) for number, share in enumerate(shares))
    dealt = np.empty(len(sizes), np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")].tolist():
        fullness, share, number = parts[0]
        heapq.heapreplace(parts, (fullness - int(sizes[group]) / share, share, number))
        dealt[group] = -number
    return dealt


def _check_enough(count: int, parts: int, things: str) -> None:
    if count < parts:
        raise InputError(
            f"train_data has {count} {things}, too few to cut into {parts} parts. Raise "
            f"validation_fraction, or add {things}."
        )
