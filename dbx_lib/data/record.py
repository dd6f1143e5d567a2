"""One example as a source stores it, before any decoding, and which example it is."""

import hashlib
import re
import urllib.parse
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dbx_lib import storage
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.portable.stored import StoredPicture
from dbx_lib.specs import Size
from dbx_lib.targets.index import StoredLabel

MAX_RECORD_BYTES = 2**30

Shape = tuple[int, ...]
# Bytes of a file or of raw pixels, an array, a tile, the path of a file, or nothing for a null.
Cell = bytes | np.ndarray | StoredPicture | str | None


_TEXT = re.compile(
    r"(.*?)(?: \(((?:row|record) \d+ of .*?)\))?(?: \(the tile at x=(\d+), y=(\d+)\))?", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Identity:
    """Which example this is, as its source says."""

    name: str  # its file's path, its id, or for want of both its place
    place: str = ""  # beside a name, such as `row 3 of a.parquet, image_id 17`
    tile: tuple[int, int] | None = None  # x and y of its corner

    @classmethod
    def parse(cls, text: str) -> Self:
        """Only for `text` that comes from outside: from a user's list, or from packed data."""
        found = _TEXT.fullmatch(text)
        assert found
        return cls(found[1], found[2] or "", (int(found[3]), int(found[4])) if found[3] else None)

    @property
    def picture(self) -> str:
        """In words, without the tile. A path stays the very object, which may be pinned."""
        return f"{self.name} ({self.place})" if self.place else self.name

    @property
    def corner(self) -> str | None:
        return "x={}, y={}".format(*self.tile) if self.tile else None

    @property
    def text(self) -> str:
        """For messages and tables."""
        return f"{self.picture} (the tile at {self.corner})" if self.tile else self.picture


def too_large(name: str) -> str:
    return (
        f"{name} is over {MAX_RECORD_BYTES >> 20:,} MiB, the limit for one example. "
        "Scale it down or remove it."
    )


@dataclass(frozen=True, kw_only=True)
class Record:
    """A `problem` is raised on use, so that its neighbours survive."""

    image: Cell
    identity: Identity
    label: StoredLabel | Cell  # from the source's index, or a mask
    label_name: str  # for messages
    shape: Shape | None = None  # of the image, if it is raw
    tile_size: Size | None = None  # of a tile, which comes decoded, and at an edge is smaller
    problem: str | None = None

    @classmethod
    def damaged(cls, identity: Identity, problem: str) -> "Record":
        return cls(image=None, identity=identity, label=None, label_name="", problem=problem)

    @classmethod
    def unlabelled(cls, image: Cell, identity: Identity, shape: Shape | None = None) -> "Record":
        return cls(image=image, identity=identity, label=(), label_name="", shape=shape)

    @property
    def image_name(self) -> str:
        return self.identity.text

    def fetched(self) -> "Record":
        """With the files that it names read in."""
        if self.problem:
            raise UnreadableError(self.problem)
        for what, cell in (("picture", self.image), ("label", self.label)):
            if cell is None:
                raise UnreadableError(f"{self.image_name} has no {what}. Add one, or remove it.")
        if not isinstance(self.image, str) and not isinstance(self.label, str):
            return self
        return replace(self, image=fetch(self.image), label=fetch(self.label))

    def digest(self) -> bytes:
        """Of a fetched record. Stored fingerprints are made of these."""
        digest = hashlib.sha256()
        for cell in (self.image, self.label):
            cell = cell.array() if isinstance(cell, StoredPicture) else cell
            if isinstance(cell, int | tuple):
                digest.update(repr(cell).encode())
            elif isinstance(cell, bytes | np.ndarray):
                digest.update(cell if isinstance(cell, bytes) else cell.tobytes())
        return digest.digest()


def fetch(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        return storage.read_bytes(cell, limit=MAX_RECORD_BYTES)
    except OverflowError:
        raise UnreadableError(too_large(cell)) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        if isinstance(error, PermissionError) and storage.local_path(cell) is None:
            # Not one to skip: an expired credential would take every example with it.
            raise InputError(f"Cannot read {cell}: {error} Renew or grant access.") from None
        plain = urllib.parse.unquote(cell)  # Spark's input_file_name() escapes spaces
        if plain != cell and storage.exists(plain):
            return fetch(plain)
        raise UnreadableError(
            f"Cannot read {cell}: {error.strerror or 'it is missing'}. The data must "
            "be where every worker can read it, such as a Volume, and stay there during the run."
        ) from None
