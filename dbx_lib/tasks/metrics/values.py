"""The metrics of regression, in the label's units. Of several numbers, each is their mean."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from dbx_lib.tasks.metrics.base import Mean, Metric, mean_of_numbers, share
from dbx_lib.tasks.tensors import Tensor, tf


def moments(details: np.ndarray) -> np.ndarray:
    """What `ByNumber.sums` adds up, for each example of `ExampleRecords.details`."""
    truth, said = np.split(details, 2, axis=1)
    counted = np.isfinite(truth)
    errors, centred = said - truth, truth - share(np.nansum(truth, axis=0), counted.sum(axis=0))
    return np.nan_to_num(np.stack([counted, np.abs(errors), errors**2, centred, centred**2], 1))


class ByNumber(Metric):
    """Where there are several numbers, it also gives each one's own, as in `mae_0`."""

    kinds = ("values",)
    lower_is_better = has_units = True
    limits: tuple[float, float] = (0, np.inf)

    def sums(self, scores: Any) -> Tensor:
        """By number: the count, and the sums of |error|, its square, the label and its square."""
        counted, errors = (tf.cast(x, tf.float64) for x in (scores.counted, scores.errors))
        # From the training mean, or the labels' squares would drown their spread.
        centred = tf.where(counted > 0, tf.cast(scores.labels, tf.float64) - scores.means, 0)
        parts = counted, tf.abs(errors), errors**2, centred, centred**2
        return tf.reduce_sum(tf.stack(parts), axis=1)

    @abstractmethod
    def of_numbers(self, *sums: np.ndarray) -> np.ndarray:
        """From the five sums. NaN for a number that has no such figure."""

    def values(self, sums: np.ndarray) -> dict[str, float]:
        own = self.of_numbers(*sums)
        pairs = zip(self.names(len(own)), [mean_of_numbers(own), *own], strict=False)
        return {name: float(value) for name, value in pairs if not np.isnan(value)}

    def names(self, classes: int) -> list[str]:
        return [self.name, *(f"{self.name}_{n}" for n in range(classes) if classes > 1)]

    def meanings(self, class_names: Sequence[str]) -> dict[str, str]:
        words = f"{self.meaning}; {'lower' if self.lower_is_better else 'higher'} is better"
        if len(class_names) == 1:
            return {self.name: words}
        own = {f"{self.name}_{n}": f"of {name}, {words}" for n, name in enumerate(class_names)}
        return {self.name: f"on average over the numbers, {words}"} | own

    def example_sums(self, totals: np.ndarray, details: np.ndarray) -> np.ndarray:
        return moments(details).reshape(len(details), -1)

    def by_number(self, sums: np.ndarray) -> np.ndarray:
        """For each row of added `example_sums`."""
        return self.of_numbers(*np.split(sums, 5, axis=1))

    def of_resamples(self, sums: np.ndarray) -> np.ndarray:
        return mean_of_numbers(self.by_number(sums))


class MAE(ByNumber, Mean):
    name = "mae"
    meaning = "the mean absolute error, in the label's units"

    def of_labels(self, scores: Any) -> Tensor:
        return tf.abs(scores.errors)

    def of_numbers(self, *sums: np.ndarray) -> np.ndarray:
        return share(sums[1], sums[0])


class RMSE(ByNumber):
    name = "rmse"
    meaning = "the root of the mean squared error, in the label's units"

    def of_numbers(self, *sums: np.ndarray) -> np.ndarray:
        return np.sqrt(share(sums[2], sums[0]))


class R2(ByNumber):
    name = "r2"
    meaning = "the share of the labels' variance that is explained, where their mean scores 0"
    lower_is_better = False
    limits = (-np.inf, 1)

    def of_numbers(self, *sums: np.ndarray) -> np.ndarray:
        count, _, squared_errors, labels, squares = sums
        spread = squares - share(labels**2, count)
        return 1 - share(squared_errors, spread * (spread > 1e-9 * squares))  # or it is rounding


class MedianError(Metric):
    name = "median_error"
    meaning = "the absolute error that half of the pictures stay within; lower is better"
    kinds = ("values",)
    lower_is_better = True
    gathers = True

    def sums(self, scores: Any) -> Tensor:
        return tf.cast(tf.where(scores.counted > 0, tf.abs(scores.errors), np.nan), tf.float64)

    def values(self, sums: np.ndarray) -> dict[str, float]:
        filled = sums[:, np.isfinite(sums).any(axis=0)]
        return {self.name: float(np.nanmedian(filled, axis=0).mean())} if filled.size else {}
