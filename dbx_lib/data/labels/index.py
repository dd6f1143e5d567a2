"""Every example's stored label, which a source knows without reading a picture."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

# Among the values, an example whose label is null or unreadable.
NO_LABEL = -(2**63)

StoredLabel = int | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Labels:
    values: np.ndarray
    names: tuple[str, ...] | None = None  # with these, each value is a place in this list
    ends: np.ndarray | None = None  # of each example's values, where it may have any number
    width: int | None = None  # how many classes there are, where the format says so

    def at(self, position: int) -> StoredLabel | None:
        if self.ends is None:
            return None if (value := int(self.values[position])) == NO_LABEL else value
        values = self.values[self.ends[position - 1] if position else 0 : self.ends[position]]
        return None if NO_LABEL in values else tuple(values.tolist())

    def take(self, positions: np.ndarray) -> "Labels":
        """`positions` ascend."""
        if self.ends is None:
            return replace(self, values=self.values[positions])
        is_kept = np.isin(self.owners(), positions)
        ends = np.cumsum(np.diff(self.ends, prepend=0)[positions])
        return replace(self, values=self.values[is_kept], ends=ends)

    def owners(self) -> np.ndarray:
        """For each value, the position of its example."""
        places = np.arange(len(self.values))
        return places if self.ends is None else np.searchsorted(self.ends, places, side="right")

    def add_to(self, digest: Any) -> None:
        for numbers in (self.values, *([] if self.ends is None else [self.ends])):
            digest.update(numbers.astype("<i8").tobytes())

    def distinct(self) -> set[int]:
        return set(np.unique(self.values).tolist()) - {NO_LABEL}
