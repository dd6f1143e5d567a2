"""A source of one file per picture, which both folder formats produce."""

import hashlib
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dbx_lib import storage
from dbx_lib.data.sources.base import Record
from dbx_lib.errors import InputError

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "_success"}
# Only as files: a folder called `license` may well be a class.
_SIDECAR_NAMES = {"readme", "license"}
# What data sets keep beside their pictures. Any other file is judged by its content.
_SIDECAR_SUFFIXES = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".html", ".pdf", ".log"),
    *(".mat", ".npy", ".npz", ".crc", ".db", ".ini", ".py", ".ipynb", ".zip", ".tar", ".gz"),
}


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "_started_", "_committed_")) or name.lower() in _CLUTTER


def _is_sidecar(path: str) -> bool:
    name = posixpath.basename(path).lower()
    return name in _SIDECAR_NAMES or posixpath.splitext(name)[1] in _SIDECAR_SUFFIXES


def list_pictures(folder: str, key: str) -> dict[str, int]:
    """Sizes by relative path. `key` is the setting that named the folder."""
    if not storage.is_folder(folder):
        raise InputError(f"'{key}' is {folder}, which is not a folder. Check the path.")
    try:
        files = storage.list_files(folder, skip=_is_clutter)
    except PermissionError as error:
        raise InputError(f"Cannot list '{key}', {folder}: {error}. Grant read access.") from None
    sizes = {name: size for name, size in files.items() if not _is_sidecar(name)}
    if not sizes:
        raise InputError(f"'{key}' is {folder}, which holds no pictures. Check the path.")
    return sizes


@dataclass(frozen=True, kw_only=True)
class FileList:
    folder: str
    sizes: dict[str, int]
    names: Sequence[str]

    def read(self, position: int) -> tuple[bytes, str]:
        path = storage.join(self.folder, self.names[position])
        try:
            return storage.read_bytes(path), path
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror or 'it is missing'}. The data must be where "
                "every worker can read it, such as a Volume, and stay there during the run."
            ) from None


class FileSource:
    """Each file is its own block, since any one is as cheap to reach as the next."""

    def __init__(
        self,
        images: FileList,
        labels: FileList | np.ndarray,
        class_names: tuple[str, ...] | None = None,
    ) -> None:
        self._images, self._labels = images, labels
        self.class_names = class_names
        self.stored_labels = labels if isinstance(labels, np.ndarray) else None
        lists = [files for files in (images, labels) if isinstance(files, FileList)]
        listing = [(name, files.sizes[name]) for files in lists for name in files.names]
        self.example_bytes = sum(size for _, size in listing) // len(images.names)
        text = "".join(f"{name}\0{size}\0" for name, size in listing)
        self.listing_digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()

    @property
    def block_sizes(self) -> np.ndarray:
        return np.ones(len(self._images.names), np.int64)

    def read(self, positions: Sequence[int]) -> list[Record]:
        return [self._read_one(position) for position in positions]

    def _read_one(self, position: int) -> Record:
        image, image_name = self._images.read(position)
        label: int | bytes
        if isinstance(self._labels, FileList):
            label, label_name = self._labels.read(position)
        else:
            label, label_name = int(self._labels[position]), image_name
        return Record(image=image, image_name=image_name, label=label, label_name=label_name)
