"""Notices masks whose numbers mean other colours from one file to the next."""

from typing import NamedTuple

from dbx_lib.data.decode.masks import Colour, MaskReader, StoredMask, unlike_palettes
from dbx_lib.errors import InputError


class Shown(NamedTuple):
    """How one mask looks."""

    name: str
    used: dict[int, Colour]  # by value
    table: bytes  # all of its palette, or its greys
    is_indexed: bool

    @classmethod
    def of(cls, name: str, mask: StoredMask | None, values: list[int]) -> "Shown":
        if not mask or (table := mask.colours) is None:
            return cls(name, {}, b"", False)
        used = {value: tuple(table[value].tolist()) for value in values if 0 <= value < len(table)}
        return cls(name, used, table.tobytes(), mask.is_indexed)


class Palettes:
    """What the masks so far have shown. A value that `label_map` lists is meant as a number."""

    def __init__(self, reader: MaskReader) -> None:
        self._reader = reader
        self._by_index: dict[int, Shown] = {}
        self._by_colour: dict[Colour, tuple[int, Shown]] = {}
        self._finding: str | None = None

    def add(self, mask: Shown) -> None:
        for value, colour in mask.used.items():
            number, other = self._by_colour.setdefault(colour, (value, mask))
            first = self._by_index.setdefault(value, mask) if mask.is_indexed else mask
            if first.used[value] != colour and value not in self._reader.listed:
                self._finding = self._finding or (
                    f"The palettes of {first.name} and {mask.name} give the label {value} "
                    "different colours"
                )
            is_moved = number != value and other.table != mask.table
            if is_moved and not {number, value} <= {*self._reader.listed}:
                self._finding = self._finding or (
                    f"{other.name} stores the colour {list(colour)} as {number}, and {mask.name} "
                    f"as {value}"
                )

    def conflict(self) -> InputError | None:
        if self._reader.is_literal or not self._finding:
            return None
        return unlike_palettes(self._finding, list(self._by_colour))

    def settled(self) -> dict[int, Colour]:
        """For the reader, which holds every other mask to it."""
        own = {index: mask.used[index] for index, mask in self._by_index.items()}
        return own | dict(self._reader.palette)
