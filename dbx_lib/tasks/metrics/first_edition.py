"""The metrics that a run of edition 1 is validated with, since they choose its best checkpoint."""

import numpy as np

from dbx_lib.tasks.metrics.base import ClassCounts, Metric
from dbx_lib.tasks.metrics.classes import F1, Dice, IoU, Top5Accuracy
from dbx_lib.tasks.metrics.ranking import Ranking


class _WithPredictedClasses(ClassCounts):
    def scored(self, sums: np.ndarray) -> np.ndarray:
        return np.flatnonzero(sums[1] + sums[2])


class _F1(_WithPredictedClasses, F1):
    def values(self, sums: np.ndarray) -> dict[str, float]:
        return super().values(sums) or {self.name: 0.0}


class _Dice(_WithPredictedClasses, Dice):
    pass


class _IoU(_WithPredictedClasses, IoU):
    pass


class _Ranking(Ranking):
    def is_scored(self, histogram: np.ndarray) -> bool:
        return bool(histogram[1].any())


class _Top5Accuracy(Top5Accuracy):
    def suits(self, kind: str, classes: int) -> bool:
        return kind == "class"


FIRST_EDITION: dict[str, Metric] = {
    "top5_accuracy": _Top5Accuracy(),
    "iou": _IoU(),
    "dice": _Dice(),
    "f1": _F1(),
    "ranking": _Ranking(),
}
