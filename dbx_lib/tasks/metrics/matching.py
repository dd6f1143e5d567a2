"""Matches a picture's predicted boxes with its labelled ones as COCO does, and names each error.

The result has an entry for every box of either kind: its row, and then four more numbers.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property

import numpy as np

from dbx_lib.targets import Target
from dbx_lib.targets.boxes import CLASS, CORNERS, SCORE, areas, intersections
from dbx_lib.tasks.scores import Judged
from dbx_lib.tasks.tensors import Tensor, tf

IOUS = np.linspace(0.5, 0.95, 10)
USUAL_THRESHOLD = 0.3  # for a class that validation has given none
# The outcome at an IoU of 0.5. A bit for each of `IOUS` at which it is a hit, and at which it lies
# in an ignored area. And for an error of class, that of the label.
OUTCOME, HITS, EXCUSES, OTHER, WIDTH = range(6, 11)
_NEAR, _AT_ONCE = 0.1, 256


class Outcome(IntEnum):
    LABELLED = 0  # its score is that of the box that found it, or 0
    IGNORED = 1
    HIT = 2
    EXCUSED = 3
    # The errors, much as in TIDE (Bolya et al., 2020).
    DUPLICATE = 4
    CLASS = 5
    PLACE = 6
    BACKGROUND = 7


def match(found: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The labels' entries, and then the others', the surest first."""
    found, labels = (rows[rows[:, CLASS] >= 0].astype(np.float64) for rows in (found, labels))
    found = found[np.argsort(-found[:, SCORE], kind="stable")]
    entries = np.pad(np.concatenate([labels, found]), [(0, 0), (0, WIDTH - OUTCOME)])
    true, said = np.split(entries, [len(labels)])
    is_crowd = labels[:, SCORE] == 0
    true[:, OUTCOME], true[:, SCORE], said[:, OUTCOME] = is_crowd, 0, Outcome.BACKGROUND
    is_taken, bits = np.zeros((len(IOUS), len(labels)), bool), 2 ** np.arange(len(IOUS))
    for start in range(0, len(said), _AT_ONCE):
        part = said[start : start + _AT_ONCE]
        shared = intersections(part[:, CORNERS], true[:, CORNERS])
        own = areas(part[:, None, CORNERS])
        unions = np.where(is_crowd, own, own + areas(true[:, CORNERS]) - shared)
        overlaps = shared / np.maximum(unions, 1e-300)
        for row in np.flatnonzero(overlaps.max(axis=1, initial=0) >= _NEAR):
            entry = part[row]
            near = np.flatnonzero(overlaps[row] >= _NEAR)[::-1]  # the last wins a tie
            ious, is_same = overlaps[row, near], true[near, CLASS] == entry[CLASS]
            is_object, reaches = ~is_crowd[near], ious >= IOUS[:, None]
            free = np.where(reaches & is_same & is_object & ~is_taken[:, near], ious, 0)
            hits, best = free.any(axis=1), near[free.argmax(axis=1)]
            is_taken[hits, best[hits]] = True
            excuses = ~hits & (reaches & is_same & ~is_object).any(axis=1)
            entry[HITS], entry[EXCUSES] = bits @ hits, bits @ excuses
            others = ious * (reaches[0] & ~is_same & is_object)
            if hits[0]:
                entry[OUTCOME], true[best[0], SCORE] = Outcome.HIT, entry[SCORE]
            elif excuses[0]:
                entry[OUTCOME] = Outcome.EXCUSED
            elif (reaches[0] & is_same).any():
                entry[OUTCOME] = Outcome.DUPLICATE
            elif others.any():
                entry[OUTCOME], entry[OTHER] = Outcome.CLASS, true[near[others.argmax()], CLASS]
            elif (is_same & is_object).any():
                entry[OUTCOME] = Outcome.PLACE
    return entries


def unpack(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a padded row for each picture: each entry's picture, and the entries."""
    entries = rows.reshape(len(rows), rows.shape[1] // WIDTH, WIDTH)
    is_entry = entries[..., CLASS] >= 0
    return np.nonzero(is_entry)[0], entries[is_entry]


def is_sure(entries: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """Whether a predicted box is reported, or a labelled one is found by one that is."""
    scores = entries[:, SCORE]
    return (scores > 0) & (scores >= np.array(thresholds)[entries[:, CLASS].astype(int)])


def squared_errors(entries: np.ndarray) -> float:
    """Of the scores, which should be 1 for a hit and else 0. A box that none has found costs 1."""
    outcomes, scores = entries[:, OUTCOME], entries[:, SCORE].astype(np.float64)
    errors = 1 - scores[outcomes == Outcome.LABELLED], scores[outcomes >= Outcome.DUPLICATE]
    return float(sum(own @ own for own in errors))


class Matches(Judged):
    """`logits` are final boxes. They are matched on the host."""

    def __init__(self, logits: Tensor, labels: Tensor, target: Target | None = None) -> None:
        super().__init__(logits, labels)
        assert target
        self.classes = target.num_classes
        kinds = tf.float32, tf.float64, tf.float64
        self.rows, sums, self._counts = tf.numpy_function(self._match, [logits, labels], kinds)
        self._sums = tf.ensure_shape(sums, (None, 4))

    def _match(self, found: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
        matched = [*map(match, found, labels)]
        rows = np.full((len(found), WIDTH * max(map(len, matched), default=0)), np.nan, np.float32)
        sums, counts = np.zeros((len(found), 4)), np.zeros((len(found), 3, self.classes))
        for number, entries in enumerate(matched):
            rows[number, : entries.size], outcomes = entries.ravel(), entries[:, OUTCOME]
            is_true, sure = outcomes == Outcome.LABELLED, entries[:, SCORE] >= USUAL_THRESHOLD
            is_said = (outcomes == Outcome.HIT) | (outcomes >= Outcome.DUPLICATE)
            for kind, which in enumerate((is_true & sure, is_true, is_said & sure)):
                counts[number, kind] = np.bincount(
                    entries[which, CLASS].astype(int), None, self.classes
                )
            loss = squared_errors(entries) if np.isfinite(found[number]).all() else np.nan
            sums[number, :3] = loss, counts[number, 0].sum(), max(1, is_true.sum())
        return rows, sums, counts

    @property
    def decisions(self) -> Tensor:
        return self.logits

    @cached_property
    def counted(self) -> Tensor:
        """A picture without boxes counts as one."""
        return tf.cast(self._sums[:, 2:3], tf.float32)

    def losses(self) -> Tensor:
        return tf.cast(self._sums[:, :1], tf.float32)

    def of_examples(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._sums, self._counts, self.rows
