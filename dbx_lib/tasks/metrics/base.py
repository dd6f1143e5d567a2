"""The Metric seam: sums that batches and ranks add up exactly, and values from the pooled sums."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dbx_lib.targets import Target
from dbx_lib.tasks.scores import Judged, Outputs, Scores, by_example, is_counted, total
from dbx_lib.tasks.tensors import Tensor, tf

CLASS_KINDS = ("class", "set", "mask")


class Metric(ABC):
    name = ""  # without `val_`; none if the sums are only for reports
    meaning = ""  # what it counts, where {labels} and {loss} stand for the task's words
    kinds: tuple[str, ...] | None = CLASS_KINDS  # of the targets that it suits; None is any
    lower_is_better = False
    has_units = False  # whether its sums are in the label's own, which may be tiny
    # Whether `sums` gives a row for each example. All are then joined in the order of the split,
    # with NaN after the shorter ones, and not added.
    gathers = False
    # For an interval, it names the figure of each class whose mean it is, or has `example_sums`.
    figure: str | None = None
    limits: tuple[float, float] | None = None  # of an interval; None for a share

    @abstractmethod
    def sums(self, scores: Any) -> Tensor:
        """Of the task's `Outputs`: float64, in a shape that does not depend on the batch."""

    def example_sums(self, totals: np.ndarray, details: np.ndarray) -> np.ndarray | None:
        """From `ExampleRecords`, a row for each example. A resample adds the rows up."""
        return None

    def weigher(self, details: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
        """Where no sums will do: from how often each example is drawn, its figure by class."""
        return None

    def of_resamples(self, sums: np.ndarray) -> np.ndarray:
        """Its value for each row of added `example_sums`."""
        return share(sums[:, 0], sums[:, 1])

    def values(self, sums: np.ndarray) -> dict[str, float]:
        return {}

    def names(self, classes: int) -> list[str]:
        """All that `values` may give."""
        return [self.name] if self.name else []

    def headlines(self, classes: int) -> dict[str, "Metric"]:
        """By name, those of its values that may have an interval."""
        return dict.fromkeys(self.names(classes)[:1], self)

    def meanings(self, class_names: Sequence[str]) -> dict[str, str]:
        """By each of `names`."""
        return dict.fromkeys(self.names(len(class_names)), self.meaning)

    def suits(self, kind: str, classes: int) -> bool:
        return self.kinds is None or kind in self.kinds

    def for_target(self, target: Target) -> "Metric":
        return self


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where there is no whole."""
    return part / np.where(whole > 0, whole, np.nan)


def mean_of_numbers(values: np.ndarray) -> np.ndarray:
    """Over the last axis, without those that have none."""
    return share(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


class Mean(Metric):
    """Of a value for each label that is not ignored."""

    @abstractmethod
    def of_labels(self, scores: Any) -> Tensor: ...

    def counts(self, labels: Tensor) -> Tensor:
        """For each example of a training step."""
        return by_example(is_counted(labels))

    def sums(self, scores: Outputs) -> Tensor:
        return tf.stack([total(self.of_labels(scores)), total(scores.counted)])

    def values(self, sums: np.ndarray) -> dict[str, float]:
        return {self.name: float(sums[0] / sums[1])}


class MeanLoss(Mean):
    """The task's plain loss, whatever the training loss is, so that any runs can be compared."""

    name = "loss"
    meaning = "the mean {loss} of the {labels}; lower is better"
    kinds = None
    lower_is_better = True
    limits = (0, np.inf)

    def of_labels(self, scores: Judged) -> Tensor:
        return scores.losses()

    def example_sums(self, totals: np.ndarray, details: np.ndarray) -> np.ndarray:
        return totals[:, [0, 2]]


class ClassCounts(Metric):
    """Predicting the ignored label is a miss for the true class, but that label is no class."""

    def __init__(self, ignore_label: int | None = None) -> None:
        self._ignore_label = ignore_label

    def for_target(self, target: Target) -> Metric:
        return type(self)(target.ignore_label)

    def sums(self, scores: Scores) -> Tensor:
        return scores.class_counts() * np.float64(np.arange(scores.classes) != self._ignore_label)

    def scored(self, sums: np.ndarray) -> np.ndarray:
        """The classes that have examples. To predict another is a miss for the true class."""
        return np.flatnonzero(sums[1])
