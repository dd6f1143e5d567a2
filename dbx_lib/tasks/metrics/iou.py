"""Intersection over union. A class with no pixel in the masks has none."""

from collections.abc import Sequence

import numpy as np

from dbx_lib.tasks.metrics.base import ClassCounts


class IoU(ClassCounts):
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
