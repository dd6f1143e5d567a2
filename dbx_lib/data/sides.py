"""Which pictures a run trains on and which it is scored on, as the run folder keeps it.

With this record a run goes on without looking for copies again. It also tells what the model has
learned from, when the data has long since changed.
"""

import contextlib
import hashlib
import io
import zipfile
from dataclasses import dataclass
from typing import Self

import numpy as np

from dbx_lib import storage
from dbx_lib.data.digests import Digests
from dbx_lib.errors import refuse_newer_format

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Sides:
    """The first four have an entry for each picture of `train_data`."""

    is_held: np.ndarray  # by `validation_fraction`
    is_listed: np.ndarray  # by `leave_out`, and not held out
    is_copy: np.ndarray  # of a picture in validation_data or test_data, and so on neither side
    digests: Digests  # empty in edition 1
    earlier: Digests  # of what the first weights had learned from
    unscored: np.ndarray  # positions in `validation_data` that those have seen, or test_data has

    @property
    def trained(self) -> np.ndarray:
        return np.flatnonzero(~(self.is_held | self.is_listed | self.is_copy))

    @property
    def held(self) -> np.ndarray:
        return np.flatnonzero(self.is_held & ~self.is_copy)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "format_version": np.array(FORMAT_VERSION, "<i8"),
            "flags": np.stack([self.is_held, self.is_listed, self.is_copy]),
            "digests": np.stack([self.digests.quick, self.digests.exact]),
            "earlier": np.stack([self.earlier.quick, self.earlier.exact]),
            "unscored": self.unscored.astype("<i8"),
        }

    @property
    def file_name(self) -> str:
        """It is a checksum too."""
        digest = hashlib.sha256()
        for array in self._arrays().values():
            digest.update(repr(array.shape).encode() + array.tobytes())
        return f"split-{digest.hexdigest()[:16]}.npz"

    def write(self, run_dir: str) -> None:
        if self.read(run_dir, name := self.file_name) is None:
            np.savez(buffer := io.BytesIO(), **self._arrays())
            with storage.writing_to(f"the run folder {run_dir}"):
                storage.remove(path := storage.join(run_dir, name))
                storage.write_bytes(path, buffer.getvalue())

    @classmethod
    def read(cls, run_dir: str, name: str) -> Self | None:
        """None if the file is missing or damaged."""
        path, arrays = storage.join(run_dir, name), None
        damage = FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile
        with contextlib.suppress(*damage), np.load(io.BytesIO(storage.read_bytes(path))) as file:
            arrays = dict(file)
        if not arrays:
            return None
        refuse_newer_format(path, int(arrays["format_version"]), FORMAT_VERSION)
        is_held, is_listed, is_copy = arrays["flags"]
        sides = cls(
            is_held=is_held,
            is_listed=is_listed,
            is_copy=is_copy,
            digests=Digests(*arrays["digests"]),
            earlier=Digests(*arrays["earlier"]),
            unscored=arrays["unscored"],
        )
        return sides if sides.file_name == name else None
