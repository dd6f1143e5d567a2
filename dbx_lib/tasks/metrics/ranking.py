"""How well each class's scores rank its examples, from histograms that batches and ranks add up."""

from collections.abc import Sequence

import numpy as np

from dbx_lib.specs import LabelKind
from dbx_lib.tasks.metrics.base import Metric
from dbx_lib.tasks.metrics.confusion import MAX_CLASSES
from dbx_lib.tasks.scores import Scores, tally
from dbx_lib.tasks.tensors import Tensor, tf

_CELLS, _MOST_BINS = 2**19, 2**15
# Bins are even in asinh of the log-odds: fine near a guess, and still apart where a model is sure.
_END = float(np.arcsinh(100))


def is_ranked(histogram: np.ndarray) -> bool:
    """A class that all the examples have, or none, cannot be ranked wrongly."""
    return bool(histogram.any(axis=1).all())


class Ranking(Metric):
    """The area under the ROC curve and the average precision, each as a mean over the classes."""

    def sums(self, scores: Scores) -> Tensor:
        """By class, for examples without and with it, by bin from the least score."""
        classes = scores.classes
        bins = min(_MOST_BINS, _CELLS // classes)
        places = tf.floor((tf.asinh(scores.log_odds()) / _END + 1) / 2 * bins)
        places = tf.cast(tf.clip_by_value(places, 0, bins - 1), tf.int64)
        rows = 2 * tf.range(classes, dtype=tf.int64) + tf.cast(scores.by_class()[1], tf.int64)
        cells = rows * bins + places
        is_counted = scores.labels >= 0
        is_counted = is_counted if len(is_counted.shape) == 2 else is_counted[:, None]
        counts = tally(tf.where(is_counted, cells, -1), classes * 2 * bins)
        return tf.reshape(counts, (classes, 2, bins))

    def is_scored(self, histogram: np.ndarray) -> bool:
        return is_ranked(histogram)

    def values(self, sums: np.ndarray) -> dict[str, float]:
        areas, precisions = [], []
        for without, having in (own[:, ::-1] for own in sums if self.is_scored(own)):
            found, said = np.cumsum(having), np.cumsum(having + without)
            precisions.append(having @ (found / np.maximum(said, 1)) / found[-1])
            if without.any():
                areas.append(without @ (found - having / 2) / (found[-1] * without.sum()))
        return {n: float(np.mean(own)) for n, own in (("auc", areas), ("map", precisions)) if own}

    def names(self, classes: int) -> list[str]:
        return ["auc", "map"]

    def meanings(self, class_names: Sequence[str]) -> dict[str, str]:
        among = "of the classes that some pictures have and others lack"
        return {
            "auc": f"the mean area under the ROC curve {among}",
            "map": f"the mean average precision {among}",
        }

    def suits(self, kind: LabelKind, classes: int) -> bool:
        return kind != "mask" and classes <= MAX_CLASSES


def best_thresholds(sums: np.ndarray) -> list[tuple[float, float] | None]:
    """By class, the probability above which F1 is highest, and that F1. None without examples."""
    best: list[tuple[float, float] | None] = []
    for without, having in sums:
        filled = np.flatnonzero(without + having)[::-1]
        if not having.any():
            best.append(None)
            continue
        scores = (
            2 * np.cumsum(having[filled]) / (np.cumsum((without + having)[filled]) + having.sum())
        )
        last = int(scores.argmax())
        # Midway to the next lower score, so that rounding moves no example across it.
        below = filled[last + 1] + 1 if last + 1 < len(filled) else 0
        log_odds = np.sinh(((filled[last] + below) / len(having) - 1) * _END)
        best.append((float(1 / (1 + np.exp(-log_odds))), float(scores[last])))
    return best
