"""Where a split's examples come from, through any subsets and tiles around their source."""

from typing import NamedTuple

import numpy as np

from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.data.sources.files import FileSource
from dbx_lib.data.sources.tiles import Tiles


class Origins(NamedTuple):
    """The arrays have an entry for each example."""

    whole: Source  # of the stored pictures
    pictures: np.ndarray  # positions in `whole`
    groups: np.ndarray | None  # of `validation_groups`, or else the pictures that tiles are from

    def file(self, position: int) -> str | None:
        """As in the table of `predict`, where each picture is a file."""
        if not isinstance(self.whole, FileSource):
            return None
        return self.whole.images[int(self.pictures[position])][0]


def find_origins(source: Source) -> Origins:
    if not isinstance(source, Subset | Tiles):
        return Origins(source, np.arange(len(source)), source.groups)
    whole, pictures, groups = find_origins(source.whole)
    if isinstance(source, Tiles):
        groups = pictures if groups is None else groups
        return Origins(whole, pictures[source.owners], groups[source.owners])
    groups = source.groups if groups is None else groups[source.positions]
    return Origins(whole, pictures[source.positions], groups)
