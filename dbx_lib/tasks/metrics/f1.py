"""The mean of the classes' F1. A class with no example has none."""

import numpy as np

from dbx_lib.specs import LabelKind
from dbx_lib.tasks.metrics.base import ClassCounts


class F1(ClassCounts):
    name = "f1"
    meaning = "the mean F1 of the classes that have examples"
    kinds: tuple[LabelKind, ...] = ("class", "set")

    def values(self, sums: np.ndarray) -> dict[str, float]:
        right, true, said = sums[:, self.scored(sums)]
        return {self.name: float(np.mean(2 * right / (true + said)))} if right.size else {}


class Dice(F1):
    """Over pixels, F1 goes by this name."""

    name = "dice"
    meaning = "the mean Dice score of the classes that have pixels"
    kinds = ("mask",)
