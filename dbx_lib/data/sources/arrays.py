"""NumPy arrays, in memory or in an `.npz` file. Ranks read their own rows, and get no copy."""

import contextlib
import functools
import hashlib
import math
import posixpath
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from dbx_lib import storage
from dbx_lib.config.schema import Location
from dbx_lib.data.formats import npz
from dbx_lib.data.record import MAX_RECORD_BYTES, Cell, Identity, Record, too_large
from dbx_lib.data.scratch.staging import Stage
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.base import ContainerSettings, Request, Source, object_is_gone
from dbx_lib.data.sources.fields import LabelColumn
from dbx_lib.data.sources.sharded import reading
from dbx_lib.errors import InputError
from dbx_lib.targets.sets import stack_names

BLOCK_BYTES = 2**20
_FILE = "arrays.npz"

Rows = np.ndarray | npz.Member


@dataclass(frozen=True, kw_only=True)
class Arrays(ContainerSettings):
    object_keys: ClassVar[tuple[str, ...]] = ("images", "labels")

    type: Literal["arrays"] = "arrays"  # NumPy arrays, in a file or in memory
    path: Location | None = None  # an `.npz` file
    image_key: str = "images"  # the file's array of pictures
    label_key: str = "labels"  # the file's array of labels
    images: object = None  # or else, in Python, the pictures
    labels: object = None  # and their labels

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        if isinstance(value, list | tuple) and len(value) == 2 and not isinstance(value[0], str):
            return cls(images=value[0], labels=value[1])
        return None

    def check(self) -> None:
        super().check()
        given = [value is not None for value in (self.path, self.images, self.labels)]
        if given not in ([True, False, False], [False, True, True]):
            raise InputError("Give the 'path' of an .npz file, or in Python 'images' and 'labels'.")
        if any(isinstance(side, str) for side in self.shape or ()):
            raise InputError("The 'shape' of arrays is numbers, such as [28, 28, 1].")

    def open(self, request: Request) -> Source:
        if self.path is not None:
            return self._open_file(self.path, self.image_key, self.label_key, request)
        workspace, origin = request.workspace, None
        arrays = {key: _as_array(value, key) for key, value in self.objects().items()}
        if len(arrays) == 2:
            source = self._index(arrays["images"], arrays["labels"], "the arrays", request)
            if not workspace.is_driver:
                return source
            origin = {"type": "arrays", "sha256": _digest(arrays)}
        if (folder := workspace.find_snapshot(request.snapshot, origin)) is None:
            if origin is None:
                raise object_is_gone("images")
            folder = workspace.take_snapshot(origin, functools.partial(_save, arrays))
        source = self._open_file(storage.join(folder, _FILE), "images", "labels", request)
        return replace(source, snapshot=posixpath.basename(folder))

    def _open_file(self, path: str, image_key: str, label_key: str, request: Request) -> Source:
        if not storage.exists(path) or storage.is_folder(path):
            raise InputError(f"'path' is {path}, which is not a file. Name an .npz file.")
        try:
            archive = npz.Archive(path)
            fields.require(image_key, "image_key", archive.keys, path)
            fields.require(label_key, "label_key", archive.keys, path)
            images = archive.member(image_key)
            labels = archive.member(label_key, "biufUS") if label_key else images
        except ValueError as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{path} cannot be read: {error}. Save arrays of numbers with numpy.savez."
            ) from None
        source = self._index(
            images, labels if label_key else np.zeros(images.shape[:1]), path, request
        )
        note = (
            f"{path} is compressed or in Fortran order and cannot seek, so each worker unpacks it "
            "onto its local disk. numpy.savez or `dbx-lib pack` avoids that."
        )

        def has_a_value_each(key: str) -> bool:
            with contextlib.suppress(ValueError):
                return archive.member(key, "biufUS").shape == (len(source),)
            return False

        stating = fields.stating_fields(archive.keys, (image_key, label_key))
        is_staged = not images.can_seek or not (source.labels or labels.can_seek)
        return replace(
            source,
            listing_digest=hashlib.sha256(repr((images.crc, labels.crc)).encode()).hexdigest(),
            places=(path,),
            columns=tuple(filter(has_a_value_each, stating)),
            is_staged=is_staged,
            notes=(note,) if is_staged else (),
        )

    def _index(self, images: Rows, labels: Rows, title: str, request: Request) -> Source:
        if len(images.shape) < 2 or images.shape[:1] != labels.shape[:1]:
            raise InputError(
                f"In {title}, the images have the shape {list(images.shape)} and the labels "
                f"{list(labels.shape)}. Give each the examples as its first axis."
            )
        count, stage = images.shape[0], Stage()
        example_bytes = sum(
            math.prod(rows.shape[1:]) * rows.dtype.itemsize for rows in (images, labels)
        )
        if example_bytes > MAX_RECORD_BYTES:
            raise InputError(too_large(f"Each example of {title}"))
        column, start = LabelColumn(request.label_kind, f"'labels' in {title}"), 0
        while start < count and not column.is_complete:
            stop = min(start + 4096, count) if start else 1  # the first may be a large mask
            for label in _take(labels, range(start, stop), stage):
                column.add(label)
            start = stop
        found = column.result()
        whole, rest = divmod(count, per_block := max(1, BLOCK_BYTES // max(1, example_bytes)))
        return _ArrayRows(
            block_sizes=np.array([per_block] * whole + [rest]),
            example_bytes=example_bytes,
            listing_digest="",
            labels=found and request.target.join([found], request.class_names, title),
            images=images,
            masks=None if found else labels,
            title=title,
            shape=self.shape,
        )


def _as_array(value: Any, key: str) -> np.ndarray:
    value = stack_names(value) if key == "labels" else value
    is_ragged = isinstance(value, list | tuple) and len(set(map(np.shape, value))) > 1
    array = np.zeros(0, object) if is_ragged else np.asarray(value)
    if key == "labels" and array.dtype.kind in "OU" and array.ndim == 1:
        cells = np.asarray(value, object).tolist() if array.size else []
        if any(isinstance(cell, str) for cell in cells):  # text as pandas holds it, with nulls
            array = np.array(["" if cell is None or cell != cell else str(cell) for cell in cells])
    if array.dtype.kind not in ("biufUS" if key == "labels" else "biuf"):
        raise InputError(
            f"'{key}' is not one array of numbers. Resize pictures of different sizes and stack "
            "them, or save them as files."
        )
    return array


def _digest(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(repr((array.shape, array.dtype.str)).encode())
        for chunk in npz.chunks(array):
            digest.update(chunk)
    return digest.hexdigest()


def _save(arrays: dict[str, np.ndarray], folder: str) -> list[str]:
    with tempfile.TemporaryFile() as file:
        npz.write(file, arrays)
        storage.write_file(storage.join(folder, _FILE), file)
    return [_FILE]


def _take(rows: Rows, positions: Sequence[int], stage: Stage) -> list[np.ndarray]:
    if isinstance(rows, np.ndarray):
        return [np.asarray(rows[position]) for position in positions]
    with reading(rows.path):
        if rows.can_seek:
            contents = rows.read_rows(positions)
        else:
            contents = stage.read(rows.name, rows.stream_rows, positions)
    return [np.frombuffer(content, rows.dtype).reshape(rows.shape[1:]) for content in contents]


@dataclass(frozen=True, kw_only=True, eq=False)
class _ArrayRows(Source):
    images: Rows
    masks: Rows | None
    title: str
    shape: Any
    stage: Stage = field(default_factory=Stage)

    def read(self, positions: Sequence[int]) -> list[Record]:
        labels: Iterable[Any] = map(self.labels.at, positions) if self.labels else ()
        if self.masks is not None:
            labels = _take(self.masks, positions, self.stage)
        names = [f"example {position} of {self.title}" for position in positions]
        images = _take(self.images, positions, self.stage)
        return [
            Record(
                image=image, identity=Identity(name), label=label, label_name=name, shape=self.shape
            )
            for image, label, name in zip(images, labels, names, strict=True)
        ]

    def cells(self, positions: Sequence[int]) -> Iterable[Cell]:
        if isinstance(self.images, np.ndarray) or not self.images.can_seek:
            return _take(self.images, positions, self.stage)
        with reading(self.images.path):
            return self.images.read_rows(positions)

    def texts(self, column: str | None) -> Iterable[str]:
        if isinstance(self.images, np.ndarray):
            return super().texts(column)
        archive = npz.Archive(self.images.path)
        key = fields.require_name(column, archive.keys, self.title)
        try:
            rows = archive.member(key, "biufUS")
        except ValueError as error:
            raise InputError(
                f"'{key}' of {self.title} cannot be read: {error}. Save it as text."
            ) from None
        if rows.shape != (len(self),):
            raise InputError(
                f"'{key}' of {self.title} has the shape {list(rows.shape)}. Give each example "
                "one value."
            )
        return map(fields.as_text, _take(rows, range(len(self)), self.stage))

    def release(self) -> None:
        self.stage.clear()
