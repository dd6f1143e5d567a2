"""The hold-out of runs and searches that began in edition 1. Its results must never change."""

import heapq

import numpy as np

from dbx_lib.data.holdout import check_enough, count_folds


def first_hold_out(
    num_examples: int, fraction: float, fold: int | None = None, groups: np.ndarray | None = None
) -> np.ndarray:
    """For each example, whether it is held out."""
    folds = count_folds(fraction)
    if groups is not None:
        shares = [1 / folds] * folds if folds else [fraction, 1 - fraction]
        return _deal(np.bincount(groups), shares)[groups] == (fold or 0)
    start, stop = 0, max(1, round(num_examples * fraction))
    if fold is not None and folds:
        check_enough(num_examples, folds, "examples")
        start, stop = (round(num_examples * n / folds) for n in (fold, fold + 1))
    is_held = np.zeros(num_examples, bool)
    is_held[np.random.RandomState(0).permutation(num_examples)[start:stop]] = True
    return is_held


def _deal(sizes: np.ndarray, shares: list[float]) -> np.ndarray:
    """Each group's part. The largest go first, each to the part that is least full."""
    check_enough(len(sizes), len(shares), "groups")
    shuffled = np.random.RandomState(0).permutation(len(sizes))
    # Ties go to the larger share and then to the last part, so fold 0 gets no outsize group.
    parts = sorted((0.0, -share, -number) for number, share in enumerate(shares))
    dealt = np.empty(len(sizes), np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")].tolist():
        fullness, share, number = parts[0]
        heapq.heapreplace(parts, (fullness - int(sizes[group]) / share, share, number))
        dealt[group] = -number
    return dealt
