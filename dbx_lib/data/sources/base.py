"""The Source seam: a length and a look-up. A source neither shuffles nor shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Protocol

import numpy as np

from dbx_lib.config.schema import Must, Settings

Channel = Annotated[int, Must("between 0 and 255", lambda value: 0 <= value <= 255)]


@dataclass(frozen=True, kw_only=True)
class Record:
    """One example as it is stored. The names are for messages."""

    image: bytes
    image_name: str
    label: int | bytes  # a class, or an encoded mask
    label_name: str


class Source(Protocol):
    """An index of examples. It is built once on the driver, pickled, and read by many threads."""

    @property
    def block_sizes(self) -> np.ndarray:
        """Lengths of the runs of consecutive positions that are cheap to read together."""

    @property
    def example_bytes(self) -> int:
        """The mean stored size of an example."""

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """What the stored labels mean, where the format says."""

    @property
    def stored_labels(self) -> np.ndarray | None:
        """Every example's class, where the index alone tells."""

    @property
    def listing_digest(self) -> str:
        """A digest of relative names and sizes: the same wherever the data is moved."""

    def read(self, positions: Sequence[int]) -> list[Record]:
        """Fetch the examples at ascending `positions`, which all lie in one block."""


def count_examples(source: Source) -> int:
    return int(source.block_sizes.sum())


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Settings):
    has_masks: ClassVar[bool]

    label_offset: int = 0
    label_map: dict[int, int] = field(default_factory=dict)

    def open(self, class_names: tuple[str, ...] | None = None) -> Source:
        """Index the data. `class_names` are the training data's, when this is another split."""
        raise TypeError(f"{type(self).__name__} does not define open().")


@dataclass(frozen=True)
class Subset:
    """Some positions of another source, in ascending order, with its blocks kept apart."""

    whole: Source
    positions: np.ndarray

    @property
    def block_sizes(self) -> np.ndarray:
        ends = np.searchsorted(self.positions, np.cumsum(self.whole.block_sizes))
        return np.diff(ends, prepend=0)

    @property
    def example_bytes(self) -> int:
        return self.whole.example_bytes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.whole.class_names

    @property
    def stored_labels(self) -> np.ndarray | None:
        labels = self.whole.stored_labels
        return None if labels is None else labels[self.positions]

    @property
    def listing_digest(self) -> str:
        return self.whole.listing_digest

    def read(self, positions: Sequence[int]) -> list[Record]:
        return self.whole.read(self.positions[list(positions)].tolist())
