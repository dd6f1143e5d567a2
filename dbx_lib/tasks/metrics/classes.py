"""The metrics of tasks that decide between classes. A class with no example is in no mean."""

from collections.abc import Sequence

import numpy as np

from dbx_lib.tasks.metrics.base import ClassCounts, Mean, Metric
from dbx_lib.tasks.scores import Scores, Softmax, by_example, total
from dbx_lib.tasks.tensors import Tensor, tf


class Accuracy(Mean):
    name = "accuracy"
    meaning = "the share of the {labels} that are right"

    def of_labels(self, scores: Scores) -> Tensor:
        return scores.is_right

    def example_sums(self, totals: np.ndarray, details: np.ndarray) -> np.ndarray:
        return totals[:, 1:3]


class ExactMatch(Metric):
    name = "exact_match"
    meaning = "the share of the pictures with no class missed and none added"
    kinds = ("set",)

    def sums(self, scores: Scores) -> Tensor:
        counted, right = by_example(scores.counted), by_example(scores.is_right)
        return tf.stack([total((counted > 0) & (right == counted)), total(counted > 0)])

    def values(self, sums: np.ndarray) -> dict[str, float]:
        return {self.name: float(sums[0] / sums[1])}

    def example_sums(self, totals: np.ndarray, details: np.ndarray) -> np.ndarray:
        is_counted = totals[:, 2] > 0
        return np.column_stack([is_counted & (totals[:, 1] == totals[:, 2]), is_counted]) * 1.0


class Top5Accuracy(Mean):
    name = "top5_accuracy"
    meaning = "the share of the pictures whose class is among the five likeliest"
    kinds = ("class",)

    def suits(self, kind: str, classes: int) -> bool:
        """With fewer classes it could not fail."""
        return super().suits(kind, classes) and classes > 5

    def of_labels(self, scores: Scores) -> Tensor:
        """A tie goes to the lower class, as in `argmax`, not to all of them."""
        logits, labels = scores.logits, tf.maximum(scores.labels, 0)[:, None]
        own = tf.gather(logits, labels, batch_dims=1)
        is_lower = tf.range(scores.classes, dtype=tf.int64) < labels
        ahead = (logits > own) | ((logits == own) & is_lower)
        return scores.counted * tf.cast(tf.math.count_nonzero(ahead, axis=-1) < 5, tf.float32)


class F1(ClassCounts):
    name = "f1"
    meaning = "the mean F1 of the classes that have examples"
    kinds: tuple[str, ...] = ("class", "set")
    figure = "f1"

    def values(self, sums: np.ndarray) -> dict[str, float]:
        right, true, said = sums[:, self.scored(sums)]
        return {self.name: float(np.mean(2 * right / (true + said)))} if right.size else {}


class Dice(F1):
    """Over pixels, F1 goes by this name."""

    name = "dice"
    meaning = "the mean Dice score of the classes that have pixels"
    kinds = ("mask",)


class IoU(ClassCounts):
    figure = "iou"
    kinds = ("mask",)

    def values(self, sums: np.ndarray) -> dict[str, float]:
        right, union = sums[0], sums[1] + sums[2] - sums[0]
        ious = {f"iou_{c}": float(right[c] / union[c]) for c in self.scored(sums)}
        return {"miou": float(np.mean(list(ious.values())))} | ious

    def names(self, classes: int) -> list[str]:
        return ["miou", *(f"iou_{label}" for label in range(classes))]

    def meanings(self, class_names: Sequence[str]) -> dict[str, str]:
        own = {f"iou_{n}": f"the IoU of the class {name}" for n, name in enumerate(class_names)}
        return {"miou": "the mean IoU of the classes that have pixels"} | own


MAX_CLASSES = 1001  # of a classifier, which may have so many that their square fits nowhere
MAX_MASK_CLASSES = 16_384  # their square then takes 2 GiB


class Confusion(Metric):
    def sums(self, scores: Scores) -> Tensor:
        assert isinstance(scores, Softmax)
        return scores.confusion

    def suits(self, kind: str, classes: int) -> bool:
        return kind == "mask" or (kind == "class" and classes <= MAX_CLASSES)
