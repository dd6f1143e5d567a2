"""The share of labels that are predicted, or that are among the five likeliest classes."""

import numpy as np

from dbx_lib.specs import LabelKind
from dbx_lib.tasks.metrics.base import Mean, Metric
from dbx_lib.tasks.scores import Scores, by_example, total
from dbx_lib.tasks.tensors import Tensor, tf


class Accuracy(Mean):
    name = "accuracy"
    meaning = "the share of the {labels} that are right"

    def of_labels(self, scores: Scores) -> Tensor:
        return scores.is_right


class ExactMatch(Metric):
    name = "exact_match"
    meaning = "the share of the pictures with no class missed and none added"
    kinds = ("set",)

    def sums(self, scores: Scores) -> Tensor:
        counted, right = by_example(scores.counted), by_example(scores.is_right)
        return tf.stack([total((counted > 0) & (right == counted)), total(counted > 0)])

    def values(self, sums: np.ndarray) -> dict[str, float]:
        return {self.name: float(sums[0] / sums[1])}


class Top5Accuracy(Mean):
    name = "top5_accuracy"
    meaning = "the share of the pictures whose class is among the five likeliest"
    kinds = ("class",)

    def suits(self, kind: LabelKind, classes: int) -> bool:
        """With fewer classes it could not fail."""
        return kind in self.kinds and classes > 5

    def of_labels(self, scores: Scores) -> Tensor:
        """A tie goes to the lower class, as in `argmax`, not to all of them."""
        logits, labels = scores.logits, tf.maximum(scores.labels, 0)[:, None]
        own = tf.gather(logits, labels, batch_dims=1)
        is_lower = tf.range(scores.classes, dtype=tf.int64) < labels
        ahead = (logits > own) | ((logits == own) & is_lower)
        return scores.counted * tf.cast(tf.math.count_nonzero(ahead, axis=-1) < 5, tf.float32)
