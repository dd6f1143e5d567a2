"""The metrics of detection: COCO's average precision, from every picture's matched boxes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dbx_lib.targets.boxes import CLASS, SCORE
from dbx_lib.tasks.cells import Cells, count_boxes
from dbx_lib.tasks.metrics.base import Mean, Metric, mean_of_numbers
from dbx_lib.tasks.metrics.matching import EXCUSES, HITS, IOUS, OUTCOME, Matches, Outcome, unpack
from dbx_lib.tasks.tensors import Tensor

_RECALLS = np.linspace(0, 1, 101)
_LEVELS = {"ap": range(len(IOUS)), "ap50": range(1), "ap75": range(5, 6)}  # among `IOUS`
THRESHOLD = "threshold_"  # and a class's number, among the metrics


class Ranked(NamedTuple):
    """One class's predicted boxes, the surest first, with a row for each IoU."""

    number: int
    holders: np.ndarray  # the picture of each labelled box
    pictures: np.ndarray
    scores: np.ndarray
    is_hit: np.ndarray
    is_counted: np.ndarray

    def curves(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Precisions and recalls, were each picture there so many times."""
        own = weights[self.pictures]
        hits, said = (np.cumsum(rows * own, axis=1) for rows in (self.is_hit, self.is_counted))
        return hits / np.maximum(said, 1), hits / max(1, weights[self.holders].sum())

    def average_precision(self, weights: np.ndarray) -> float:
        if not weights[self.holders].any():
            return np.nan
        precisions, recalls = self.curves(weights)
        best = np.maximum.accumulate(np.pad(precisions, [(0, 0), (0, 1)])[:, ::-1], axis=1)[:, ::-1]
        rows = zip(best, recalls, strict=True)
        return float(np.mean([own[np.searchsorted(recall, _RECALLS)] for own, recall in rows]))

    def best_threshold(self) -> tuple[float, float] | None:
        """The score from which F1 is highest at the first IoU, and that F1. None without a hit."""
        if not self.is_hit[0].any():
            return None
        f1 = 2 * self.is_hit[0].cumsum() / (self.is_counted[0].cumsum() + len(self.holders))
        below = np.append(self.scores[1:], 0)
        last = int(np.argmax(f1 * (self.scores > below)))
        # Midway to the next lower score, so that rounding moves no box across it.
        return float((self.scores[last] + below[last]) / 2), float(f1[last])


def rank(rows: np.ndarray, levels: range = _LEVELS["ap"]) -> Iterator[Ranked]:
    """For each class that has labelled boxes. Equal scores stay in the order of their pictures."""
    pictures, entries = unpack(rows)
    order = np.lexsort((-entries[:, SCORE], entries[:, CLASS]))
    numbers, starts = np.unique(entries[order, CLASS], return_index=True)
    bits = 2 ** np.array(levels)[:, None]
    for number, own in zip(numbers, np.split(order, starts[1:]), strict=False):
        outcomes = entries[own, OUTCOME]
        true, said = own[outcomes == Outcome.LABELLED], own[outcomes >= Outcome.HIT]
        hits, excuses = (entries[said, column].astype(int) & bits > 0 for column in (HITS, EXCUSES))
        # What follows the last hit changes nothing, and is most of the boxes.
        end = np.flatnonzero(hits.any(axis=0)).max(initial=-1) + 2
        if len(true):
            kept = pictures[said[:end]], entries[said[:end], SCORE].astype(np.float64)
            yield Ranked(int(number), pictures[true], *kept, hits[:, :end], ~excuses[:, :end])


def best_box_thresholds(rows: np.ndarray) -> list[tuple[float, float] | None]:
    found = {one.number: one.best_threshold() for one in rank(rows, _LEVELS["ap50"])}
    return list(map(found.get, range(max(found, default=-1) + 1)))


class AveragePrecision(Metric):
    """It also gives each class's threshold, so that a checkpoint has those of its validation."""

    kinds = ("boxes",)
    gathers = True

    def __init__(self, name: str = "ap", classes: int = 0) -> None:
        self.name, self._classes = name, classes

    def headlines(self, classes: int) -> dict[str, Metric]:
        return {name: AveragePrecision(name, classes) for name in _LEVELS}

    def sums(self, scores: Matches) -> Tensor:
        return scores.rows

    def values(self, sums: np.ndarray) -> dict[str, float]:
        once = np.ones(len(sums), np.int64)
        by_class = {
            name: {one.number: one.average_precision(once) for one in rank(sums, levels)}
            for name, levels in _LEVELS.items()
        }
        values = {name: float(np.mean([*own.values()])) for name, own in by_class.items() if own}
        values |= {f"ap_{number}": value for number, value in by_class["ap"].items()}
        best = enumerate(best_box_thresholds(sums))
        return values | {f"{THRESHOLD}{number}": own[0] for number, own in best if own}

    def names(self, classes: int) -> list[str]:
        return [*_LEVELS, *(f"ap_{number}" for number in range(classes))]

    def meanings(self, class_names: Sequence[str]) -> dict[str, str]:
        words = "the mean average precision of the classes that have boxes, at "
        return {
            "ap": f"{words}IoUs from 0.5 to 0.95, as in COCO",
            "ap50": f"{words}an IoU of 0.5",
            "ap75": f"{words}an IoU of 0.75",
        } | {f"ap_{n}": f"the AP of the class {name}" for n, name in enumerate(class_names)}

    def example_sums(self, totals: np.ndarray, details: np.ndarray) -> np.ndarray:
        """These only tell on which pictures two runs differ."""
        return totals[:, :1].round(4)

    def weigher(self, details: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        classes = [*rank(details, _LEVELS[self.name])]

        def by_class(weights: np.ndarray) -> np.ndarray:
            found = np.full(self._classes, np.nan)
            for one in classes:
                found[one.number] = one.average_precision(weights)
            return found

        return by_class

    def of_resamples(self, sums: np.ndarray) -> np.ndarray:
        return mean_of_numbers(sums)


class BoxIoU(Mean):
    """How well the cells that should find a box outline it. Only training has cells to ask."""

    name = "box_iou"
    kinds = ()

    def of_labels(self, scores: Cells) -> Tensor:
        return scores.overlaps[0] * scores.assigned.shares

    def counts(self, labels: Any) -> Tensor:
        return count_boxes(labels)
