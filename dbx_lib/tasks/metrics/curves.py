"""The sums behind a report's curves. Only an evaluation for a report collects them."""

import numpy as np

from dbx_lib.tasks.metrics.base import Metric
from dbx_lib.tasks.scores import Scores, tally
from dbx_lib.tasks.tensors import Tensor, tf

MAX_CURVES = 16_384
_CELLS, _MOST_BINS, _LOG_ODDS_END, _VALUES_AT_ONCE = 2**21, 512, 16.0, 2**22
_CONFIDENCE_BINS = 20


class Curves(Metric):
    """Histograms laid out as those of `Ranking`, but coarser, and cheap enough for masks."""

    def sums(self, scores: Scores) -> Tensor:
        classes = scores.classes
        bins, step = min(_MOST_BINS, _CELLS // classes), _VALUES_AT_ONCE // classes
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
