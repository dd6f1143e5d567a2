"""Turns stored label values into classes, and refuses those that are none."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np

from dbx_lib.data.labels.index import StoredLabel
from dbx_lib.errors import InputError
from dbx_lib.specs import IGNORED, TargetSpec


def list_values(values: Iterable[int]) -> str:
    ordered = sorted(values)
    shown = ordered if len(ordered) <= 12 else [*ordered[:8], "...", *ordered[-3:]]
    return ", ".join(map(str, shown))


@dataclass(frozen=True, kw_only=True)
class LabelCoding(TargetSpec):
    label_offset: int = 0
    label_map: dict[int, int] = field(default_factory=dict)

    def class_of(self, stored: int) -> int | None:
        """A class, `IGNORED`, or None for a value that is out of range."""
        label = self.label_map.get(stored, stored + self.label_offset)
        if label == self.ignore_label:
            return IGNORED
        if 0 <= label < self.num_classes:
            return label
        # An offset is meant for the classes, and must not turn 255 into an error.
        return IGNORED if stored == self.ignore_label and stored not in self.label_map else None

    def classes_of(self, stored: list[int], name: str) -> list[int]:
        """The class of each distinct value that the file `name` holds."""
        classes = [self.class_of(value) for value in stored]
        if None in classes:
            wrong = [value for value, label in zip(stored, classes, strict=True) if label is None]
            offset = f" after label_offset {self.label_offset}" if self.label_offset else ""
            raise InputError(
                f"{name} has the label values {list_values(stored)}, of which {list_values(wrong)} "
                f"cannot be among the classes 0 to {self.num_classes - 1}{offset}. Set "
                "task.num_classes, or shift the values with the source's label_offset, or "
                f"map them with its label_map, such as {{{wrong[0]}: {self.num_classes - 1}}}."
            )
        return [label for label in classes if label is not None]

    def code(self, stored: StoredLabel | np.ndarray, name: str) -> int | np.ndarray:
        """The label as a batch holds it."""
        if isinstance(stored, int):
            return self.classes_of([stored], name)[0]
        if isinstance(stored, tuple):
            return np.isin(np.arange(self.num_classes), self.classes_of(list(stored), name))
        return self.code_mask(stored, name)

    def code_mask(self, stored: np.ndarray, name: str) -> np.ndarray:
        """A mask's int32 classes."""
        if stored.dtype == np.uint8 and (mask := cv2.LUT(stored, self._table)).min() >= IGNORED:
            return mask
        values, _ = count_values(stored)
        classes = np.array(self.classes_of(values.tolist(), name), np.int32)
        return classes[np.searchsorted(values, stored)]

    @functools.cached_property
    def _table(self) -> np.ndarray:
        classes = map(self.class_of, range(256))
        return np.array([IGNORED - 1 if label is None else label for label in classes], np.int32)


def count_values(stored: StoredLabel | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a label or mask, and how often each occurs."""
    if isinstance(stored, np.ndarray) and stored.dtype == np.uint8:  # far quicker than sorting
        counts = np.bincount(stored.ravel())
        return np.flatnonzero(counts), counts[counts > 0]
    return np.unique(stored, return_counts=True)
