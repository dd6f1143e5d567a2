"""Intersection over union. A class that is in neither truth nor prediction has none."""

import numpy as np

from dbx_lib.tasks.metrics.base import ClassCounts


class IoU(ClassCounts):
    kinds = ("mask",)

    def values(self, sums: np.ndarray) -> dict[str, float]:
        right, union = sums[0], sums[1] + sums[2] - sums[0]
        ious = {f"iou_{c}": float(right[c] / union[c]) for c in np.flatnonzero(union)}
        return {"miou": float(np.mean(list(ious.values())))} | ious

    def names(self, classes: int) -> list[str]:
        return ["miou", *(f"iou_{label}" for label in range(classes))]
