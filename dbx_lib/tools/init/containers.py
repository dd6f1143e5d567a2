"""Proposes files that hold many examples: Parquet, Delta tables, TFRecords and arrays."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from dbx_lib import storage
from dbx_lib.data.decode.rasters import square_shape
from dbx_lib.data.formats import delta_log, npz, parquet, tfrecord
from dbx_lib.data.formats.names import container_named, find_split, has_picture_suffix
from dbx_lib.data.record import MAX_RECORD_BYTES
from dbx_lib.data.sources import delta_place, fields
from dbx_lib.data.stated import SPLIT_NAMES, TRAIN, split_named, words
from dbx_lib.errors import InputError
from dbx_lib.targets.box_index import holds_objects
from dbx_lib.tools.init.columns import LABELS
from dbx_lib.tools.init.quoting import flow
from dbx_lib.tools.init.readings import Evidence, Keys, Reading, Sources, in_order
from dbx_lib.tools.init.tree import MASKS, Folder, is_picture

_LEAST_PICTURE = 17  # bytes or numbers


def _first_row(kind: str, path: str) -> dict[str, Any]:
    """Empty for a file that cannot be read, which its source will explain."""
    size = storage.stat(path).size
    with contextlib.suppress(
        parquet.DamagedError,
        tfrecord.FramingError,
        StopIteration,
        IndexError,
        ValueError,
        OverflowError,
    ):
        if kind == "parquet":
            footer = parquet.read_footer(path, size)
            rows = parquet.read_rows(path, size, footer, 0, parquet.column_names(footer))
            return fields.partitions_of(path) | next(rows)
        is_compressed = bool(
            tfrecord.compression_of(storage.read_range(path, 0, tfrecord.HEADER_BYTES))
        )
        frames = tfrecord.read_frames(
            storage.open_reader(path, size), compressed=is_compressed, limit=MAX_RECORD_BYTES
        )
        features = tfrecord.Features(tfrecord.unframe(next(frames)) or b"")
        return {key: features.get(key) for key in features.by_key}
    return {}


def _size_of(cell: Any) -> int:
    if isinstance(cell, str):
        return _LEAST_PICTURE * has_picture_suffix(cell)
    return len(cell) if isinstance(cell, bytes) else getattr(cell, "size", 0)


def _field_choices(kind: str, path: str) -> list[Keys]:
    """The picture is the largest cell. For the label, a mask or the plainest title comes first."""
    row, suffix = _first_row(kind, path), "column" if kind == "parquet" else "key"
    large = [title for title in row if _size_of(row[title]) >= _LEAST_PICTURE]
    masks = [title for title in large if {*words(title)} & {*MASKS, "annotation"}]
    pictures = [title for title in large if title not in masks]
    objects = [title for title in row if title not in large and holds_objects(row[title])]
    if not pictures or {"image", "label"} <= row.keys() or "content" in row:
        image, labels = "image", ["label"] if "label" in row or not objects else objects
    else:
        image = "image" if "image" in row else max(pictures, key=lambda t: _size_of(row[t]))
        named = [t for t in row if t != image and not {*words(t)} & {"bbox", "object", "objects"}]
        ranks = [
            masks,
            objects,
            *(
                [t for t in named if {*words(t)[-1:]} & own]
                for own in ({"label", "labels"}, LABELS)
            ),
        ]
        labels = next(filter(None, ranks), ["label"])
    keys: Keys = {} if image == "image" else {f"image_{suffix}": image}
    is_flat = isinstance(cell := row.get(image), np.ndarray) and cell.ndim == 1
    if (
        is_flat
        and not fields.find_sides(None, row, path)
        and (shape := square_shape(_size_of(cell)))
    ):
        keys["shape"] = shape
    return [keys | ({} if label == "label" else {f"label_{suffix}": label}) for label in labels]


def _readings(kind: str, places: dict[str, str], first: str, share: float) -> Iterator[Reading]:
    for keys in _field_choices(kind, first):
        sources = in_order({s: {"type": kind, "path": place} | keys for s, place in places.items()})
        named = "".join(f", {key}: {flow(value)}" for key, value in keys.items())
        yield Reading(
            f"{places[TRAIN]} holds the examples ({kind}{named}).", Evidence.FOLDERS, share, sources
        )


def propose_file(path: str, share: float = 1) -> Iterator[Reading]:
    if not (start := storage.read_range(path, 0, 4)).startswith(b"PK"):
        yield from _readings(
            "parquet" if start == b"PAR1" else "tfrecord", {TRAIN: path}, path, share
        )
        return
    keys: Any = ()
    with contextlib.suppress(ValueError, InputError):
        keys = npz.Archive(path).keys
    source = {"type": "arrays", "path": path}
    found: Sources = {
        split: source | {"image_key": images, "label_key": labels}
        for split, names in SPLIT_NAMES.items()
        for n in names
        for images, labels in ((f"x_{n}", f"y_{n}"), (f"{n}_images", f"{n}_labels"))
        if images in keys and labels in keys
    }
    why = (
        "holds arrays."
        if keys
        else "is an archive, but not of arrays. Unpack it, and give the folder."
    )
    yield Reading(
        f"{path} {why}",
        Evidence.FOLDERS,
        share,
        (in_order(found) or {TRAIN: source}) if keys else {},
    )


def _delta_places(root: Folder) -> dict[str, str] | None:
    if (place := delta_place.find_by_path(root.path)) is None:
        return None
    with contextlib.suppress(delta_log.NotInPlaceError):  # opening it will say why
        splits = delta_place.find_splits(place.select(delta_log.read_newest(place.folder)))
        if TRAIN in splits:
            return {split: root.file(name) for split, name in splits.items()}
    return {TRAIN: root.path}


def propose(root: Folder) -> Iterator[Reading]:
    sizes = {f.file(n): size for f in root.walk(8) for n, size in f.files.items() if size}
    files = [
        path
        for path in sizes
        if container_named(path.rpartition("/")[2]) and "/_" not in path[len(root.path) :]
    ]
    total = sum(sizes[p] for p in sizes if is_picture(p.rpartition("/")[2])) + sum(
        map(sizes.__getitem__, files)
    )
    if files and (places := _delta_places(root)):
        yield from _readings("parquet", places, files[0], 1)
        return
    sets: dict[str, tuple[dict[str, str], list[str]]] = {}  # by what comes before a split's word
    for path in files:
        name = re.sub(
            r"(?i)(?<![^/])(?!split=|set=|subset=)([^/=]*=)[^/]*/",
            r"\1*/",
            path[len(root.path) + 1 :],
        )
        start = re.split(r"[-_./\d]", name)[0]
        split, start = find_split(name) or (split_named(start), start)
        places, own = sets.setdefault(re.sub("[A-Za-z]+$", "", start) if split else "*", ({}, []))
        places[split or TRAIN] = root.file(f"{start}*") if split else root.path
        own.append(path)
    for places, own in sets.values():
        kind, share = (
            container_named(own[0].rpartition("/")[2]) or "",
            sum(map(sizes.__getitem__, own)) / total,
        )
        if kind == "arrays":
            yield from propose_file(own[0], sizes[own[0]] / total)
        else:
            yield from _readings(
                kind, places if TRAIN in places else {TRAIN: root.path}, own[0], share
            )
