"""How well each class's scores rank its examples, from histograms that batches and ranks add up."""

from collections.abc import Sequence

import numpy as np

from dbx_lib.tasks.metrics.base import Metric
from dbx_lib.tasks.metrics.classes import MAX_CLASSES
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

    def suits(self, kind: str, classes: int) -> bool:
        return kind in ("class", "set") and classes <= MAX_CLASSES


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


# The sums behind a report's curves. Only an evaluation for a report collects them.

MAX_CURVES = 16_384
_CURVE_CELLS, _CURVE_BINS, _LOG_ODDS_END, _VALUES_AT_ONCE = 2**21, 512, 16.0, 2**22
_CONFIDENCE_BINS = 20


class Curves(Metric):
    """Histograms laid out as those of `Ranking`, but coarser, and cheap enough for masks."""

    def sums(self, scores: Scores) -> Tensor:
        classes = scores.classes
        bins, step = min(_CURVE_BINS, _CURVE_CELLS // classes), _VALUES_AT_ONCE // classes
        logits = tf.reshape(scores.logits, (-1, classes))
        is_set = len(scores.labels.shape) == len(scores.logits.shape)
        labels = tf.reshape(scores.labels, (-1, classes) if is_set else (-1,))

        def add_part(start: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
            part = type(scores)(logits[start : start + step], labels[start : start + step])
            chances, truth = part.by_class()
            log_odds = tf.math.log(chances) - tf.math.log1p(-chances)
            places = tf.clip_by_value((log_odds / _LOG_ODDS_END + 1) / 2 * bins, 0, bins - 1)
            rows = 2 * tf.range(classes, dtype=tf.int64) + tf.cast(truth, tf.int64)
            cells = rows * bins + tf.cast(places, tf.int64)
            is_counted = part.labels >= 0 if is_set else part.labels[:, None] >= 0
            return start + step, counts + tally(tf.where(is_counted, cells, -1), classes * 2 * bins)

        # In parts, since each step takes several times the memory of its logits.
        _, counts = tf.while_loop(
            lambda start, _: start < tf.shape(logits)[0],
            add_part,
            (0, tf.zeros(classes * 2 * bins, tf.float64)),
            parallel_iterations=1,
        )
        return tf.reshape(counts, (classes, 2, bins))


class Calibration(Metric):
    def sums(self, scores: Scores) -> Tensor:
        """By bin of probability: how many claims there were, their sum, and how many held."""
        chances, held = scores.claims()
        places = tf.minimum(tf.cast(chances * _CONFIDENCE_BINS, tf.int64), _CONFIDENCE_BINS - 1)
        places = tf.where(scores.labels >= 0, places, -1)
        return tf.stack(
            [
                tf.math.unsorted_segment_sum(tf.cast(values, tf.float64), places, _CONFIDENCE_BINS)
                for values in (scores.counted, chances, held)
            ]
        )


def report_metrics(classes: int, *, has_ranking: bool) -> dict[str, Metric]:
    wants_curves = not has_ranking and classes <= MAX_CURVES
    return {"calibration": Calibration(), **({"curves": Curves()} if wants_curves else {})}


def precision_recall(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of one class that has examples, at each threshold from the highest down."""
    without, having = histogram[:, histogram.any(axis=0)][:, ::-1]
    found = np.cumsum(having)
    return found / np.cumsum(having + without), found / found[-1]
