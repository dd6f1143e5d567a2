"""Turns stored label values into classes, and refuses those that are none."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from dbx_lib.data.decoding import Colors, decode_mask
from dbx_lib.errors import InputError

# What `ignore_label` and padding become once read, whatever number the user chose.
IGNORED = -1


def list_values(values: Iterable[int]) -> str:
    ordered = sorted(values)
    shown = ordered if len(ordered) <= 12 else [*ordered[:8], "...", *ordered[-3:]]
    return ", ".join(map(str, shown))


@dataclass(frozen=True, kw_only=True)
class LabelCoding:
    num_classes: int
    ignore_label: int | None = None
    label_offset: int = 0
    label_map: dict[int, int] = field(default_factory=dict)
    colors: Colors | None = None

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

    def read_mask(self, content: bytes, name: str) -> tuple[np.ndarray, list[int]]:
        """A mask's int32 classes, (height, width), and the distinct values that it stores."""
        stored = decode_mask(content, name, self.colors)
        if stored.dtype == np.uint8:  # the usual case, and far quicker than sorting
            values = np.flatnonzero(np.bincount(stored.ravel())).tolist()
            table = np.zeros(256, np.int32)
            table[values] = self.classes_of(values, name)
            return table[stored], values
        distinct = np.unique(stored)
        table = np.array(self.classes_of(distinct.tolist(), name), np.int32)
        return table[np.searchsorted(distinct, stored)], distinct.tolist()
