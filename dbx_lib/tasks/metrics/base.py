"""The Metric seam: sums that batches and ranks add up exactly, and values from the pooled sums."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import get_args

import numpy as np

from dbx_lib.specs import LabelKind, TargetSpec
from dbx_lib.tasks.scores import Scores, total
from dbx_lib.tasks.tensors import Tensor, tf


class Metric(ABC):
    name = ""  # without `val_`; none if the sums are only for reports
    meaning = ""  # what it counts, where {labels} stands for pictures, pixels or answers
    kinds: tuple[LabelKind, ...] = get_args(LabelKind)  # of the tasks that measure it

    @abstractmethod
    def sums(self, scores: Scores) -> Tensor:
        """float64, in a shape that depends on the number of classes alone."""

    def values(self, sums: np.ndarray) -> dict[str, float]:
        return {}

    def names(self, classes: int) -> list[str]:
        """All that `values` may give."""
        return [self.name] if self.name else []

    def meanings(self, class_names: Sequence[str]) -> dict[str, str]:
        """By each of `names`."""
        return dict.fromkeys(self.names(len(class_names)), self.meaning)

    def suits(self, kind: LabelKind, classes: int) -> bool:
        return kind in self.kinds

    def for_target(self, target: TargetSpec) -> "Metric":
        return self


class Mean(Metric):
    """Of a value for each label that is not ignored."""

    @abstractmethod
    def of_labels(self, scores: Scores) -> Tensor: ...

    def sums(self, scores: Scores) -> Tensor:
        return tf.stack([total(self.of_labels(scores)), total(scores.counted)])

    def values(self, sums: np.ndarray) -> dict[str, float]:
        return {self.name: float(sums[0] / sums[1])}


class ClassCounts(Metric):
    """Predicting the ignored label is a miss for the true class, but that label is no class."""

    def __init__(self, ignore_label: int | None = None) -> None:
        self._ignore_label = ignore_label

    def for_target(self, target: TargetSpec) -> Metric:
        return type(self)(target.ignore_label)

    def sums(self, scores: Scores) -> Tensor:
        return scores.class_counts() * np.float64(np.arange(scores.classes) != self._ignore_label)

    def scored(self, sums: np.ndarray) -> np.ndarray:
        """The classes that have examples. To predict another is a miss for the true class."""
        return np.flatnonzero(sums[1])
