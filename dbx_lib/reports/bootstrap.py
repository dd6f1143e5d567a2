"""How far a score would move on other examples of the same kind, found by resampling them.

A unit is an example, or a group of examples that are not independent. The draws have a fixed seed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, SupportsFloat

import numpy as np
from scipy import special

from dbx_lib.inference.records import ExampleRecords, summing
from dbx_lib.tasks.metrics.base import Metric, share

LEVEL = 0.95
# Fewer would all fall to one side by chance in more than one case out of twenty.
LEAST_DIFFERING = 6
_MOST_DRAWS, _LEAST_DRAWS, _MOST_VALUES = 1000, 100, 2**22
_MOST_WEIGHED = 100_000  # examples in all draws, where each draw has to rank them anew
_Z = float(special.ndtri((1 + LEVEL) / 2))


class Estimate(NamedTuple):
    """NaN where the data says nothing. For a figure by class, each is an array."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Difference(NamedTuple):
    value: float
    low: float  # NaN if too few units differ
    high: float
    differing: int  # the units on which the two runs do not score alike

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def plain(values: Iterable[SupportsFloat]) -> list[float | None]:
    """For JSON and CSV, which have no NaN."""
    return [None if math.isnan(value) else float(value) for value in values]


def class_figure(name: str, right: np.ndarray, true: np.ndarray, said: np.ndarray) -> np.ndarray:
    """NaN for a class with no example, even where it is predicted."""
    if name in ("precision", "recall"):
        whole = said if name == "precision" else true
    else:
        whole = (true + said) / 2 if name == "f1" else true + said - right
    return share(right, whole * (true > 0))


def _student(count: np.ndarray | int, level: float) -> np.ndarray:
    """How many of the draws' deviations an interval needs: more, the fewer units there are."""
    freedom = np.where(np.asarray(count) > 1, np.subtract(count, 1), np.nan)
    return special.stdtrit(freedom, (1 + level) / 2) * np.sqrt(count / freedom)


def _quantiles(draws: np.ndarray) -> np.ndarray:
    """Both ends, of the draws that are not NaN. `np.nanquantile` would loop over the classes."""
    last = np.maximum(np.isfinite(draws).sum(axis=0) - 1, 0)
    places = np.rint(np.multiply.outer([(1 - LEVEL) / 2, (1 + LEVEL) / 2], last)).astype(int)
    return np.take_along_axis(np.sort(draws, axis=0), places, axis=0)


def _as_shares(value: np.ndarray, ends: np.ndarray, count: np.ndarray | int) -> Estimate:
    """No draw of all right, or all wrong, is any different. Wilson's interval then stands in."""
    low, high = np.clip(ends, 0, 1)
    doubt = _Z**2 / (count + _Z**2)
    low, high = np.where(value == 1, 1 - doubt, low), np.where(value == 0, doubt, high)
    low, high = np.where(value == 0, 0, low), np.where(value == 1, 1, high)
    ends = np.where(
        np.asarray(count) > 1, [np.minimum(low, value), np.maximum(high, value)], np.nan
    )
    return Estimate(value, *ends)


class Resampled:
    """Sums of the units, first as they are and then for each draw.

    Any two with the same number of units and classes have the same draws, and so are paired.
    """

    def __init__(self, records: ExampleRecords, metrics: Mapping[str, Metric]) -> None:
        """`metrics` are by name. Those that records cannot give are left out."""
        self.units = units = records if records.groups is None else records.pooled(records.groups)
        owners = np.arange(len(records)) if records.groups is None else records.groups
        found = {n: one.example_sums(records.totals, records.details) for n, one in metrics.items()}
        self.sums = {n: summing(owners) @ own for n, own in found.items() if own is not None}
        self.metrics = {n: one for n, one in metrics.items() if one.figure or n in self.sums}
        classes, count = units.classes, len(units)
        self._present = np.unique(units.counts.indices % classes)
        counts = units.counts[:, np.add.outer(np.arange(3) * classes, self._present).ravel()]
        draws = int(np.clip(_MOST_VALUES // classes, _LEAST_DRAWS, _MOST_DRAWS))
        made = {name: one.weigher(records.details) for name, one in metrics.items()}
        self._weighers = {name: weigher for name, weigher in made.items() if weigher}
        if self._weighers:
            draws = int(np.clip(_MOST_WEIGHED // len(records), _LEAST_DRAWS, draws))
        places = np.unique(owners, return_inverse=True)[1]
        random, by_column = np.random.RandomState(0), counts.T.tocsr()
        self._drawn = {name: np.empty((draws + 1, own.shape[1])) for name, own in self.sums.items()}
        self._drawn |= {name: np.empty((draws + 1, classes)) for name in self._weighers}
        self._counts = np.empty((3, draws + 1, len(self._present)))
        weights = np.ones(count, np.int64)
        for draw in range(draws + 1):
            for name, own in self.sums.items():
                weigher = self._weighers.get(name)
                self._drawn[name][draw] = weigher(weights[places]) if weigher else weights @ own
            self._counts[:, draw] = (by_column @ weights).reshape(3, len(self._present))
            weights = np.bincount(random.randint(count, size=count), minlength=count)

    def draws(self, metric: str) -> np.ndarray:
        """Of one of `metrics`. The first is its value."""
        if figure := self.metrics[metric].figure:
            by_class = class_figure(figure, *self._counts)
            return share(np.nansum(by_class, axis=1), np.isfinite(by_class).sum(axis=1))
        return self.metrics[metric].of_resamples(self._drawn[metric])

    def estimate(
        self, metric: str, of_sums: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Estimate:
        """`of_sums` stands in for the metric's `of_resamples`, and may give several figures."""
        draws = of_sums(self._drawn[metric]) if of_sums else self.draws(metric)
        count, others = len(self.units), draws[1:]
        # Around their own mean, since draws that miss rare classes shift a mean over the classes.
        offsets = _quantiles(others) - share(np.nansum(others, 0), np.isfinite(others).sum(0))
        ends = draws[0] + offsets * _student(count, LEVEL) / _Z
        if limits := self.metrics[metric].limits:
            return Estimate(draws[0], *np.clip(ends, *limits))
        return _as_shares(draws[0], ends, count)

    def by_class(self, figure: str) -> Estimate:
        """Of precision, recall, f1, iou, or a metric that has a `weigher`."""
        _, true, said = self.units.class_counts()
        drawn = self._drawn[f"val_{figure}"] if f"val_{figure}" in self._weighers else None
        among = {"precision": said, "f1": true + said, "iou": true + said}.get(figure, true)
        count = np.asarray((among > 0).sum(axis=0))[0, self._present]
        draws = class_figure(figure, *self._counts) if drawn is None else drawn[:, self._present]
        ends = draws[0] + (_quantiles(draws[1:]) - draws[0]) * _student(count, LEVEL) / _Z
        found = np.full((3, self.units.classes), np.nan)
        found[:, self._present] = _as_shares(draws[0], ends, count)
        return Estimate(*found)


def difference(one: Resampled, other: Resampled, metric: str, runs: int = 2) -> Difference:
    """`one` less `other`, which hold the same units in the same order.

    With more `runs` it is wider, so that a false alarm among all their pairs stays as rare.
    """
    if one.metrics[metric].figure:
        differing = np.count_nonzero((one.units.counts != other.units.counts).getnnz(axis=1))
    else:
        rounding = 1e-5 if one.metrics[metric].limits else 0  # shares are of whole numbers
        own, others = one.sums[metric], other.sums[metric]
        unit = np.abs(own).mean(axis=0) if one.metrics[metric].has_units else 1
        is_alike = np.abs(own - others) <= rounding * (unit + np.abs(others))
        differing = np.count_nonzero(~is_alike.all(axis=1))
    draws, count = one.draws(metric) - other.draws(metric), len(one.units)
    reach = math.nan
    if differing >= LEAST_DIFFERING:
        student = special.stdtrit(differing - 1, 1 - (1 - LEVEL) / 2 / math.comb(runs, 2))
        reach = float(student * np.nanstd(draws[1:]) * math.sqrt(count / (count - 1)))
    value = float(draws[0])
    return Difference(value, value - reach, value + reach, int(differing))
